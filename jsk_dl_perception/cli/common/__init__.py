"""Flags and outputs that the commands share."""
