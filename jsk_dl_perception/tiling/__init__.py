"""Making one object of what several tiles and the whole frame have seen."""
