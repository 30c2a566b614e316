"""The `jsk-dl` command: one file for each of its commands."""
