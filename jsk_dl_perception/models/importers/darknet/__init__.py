"""Darknet's .cfg and .weights."""
