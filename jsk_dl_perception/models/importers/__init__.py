"""The importers. Each reads one file format and yields a Model."""
