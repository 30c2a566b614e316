"""The worker process, which loads models and runs frames."""
