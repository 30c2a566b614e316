"""The supervisor process, which starts the worker and replaces it after a fault."""
