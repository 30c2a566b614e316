"""One reader for each format of label files, and what those share."""
