"""The worker process, its supervisor, and the client side of both. The modules here are what those three share."""
