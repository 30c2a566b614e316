"""The client side of the worker: connections, retries and the fallback to a lower back end."""
