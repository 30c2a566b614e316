"""Ground truth in its several formats."""
