"""Ground truth: finding and reading labels of any format, and the common form that the readers return."""
