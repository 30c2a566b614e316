"""The worker process, its supervisor, and the client side of both."""
