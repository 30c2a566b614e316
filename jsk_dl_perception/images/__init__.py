"""Pixels: encodings, resize geometry, files and drawing."""
