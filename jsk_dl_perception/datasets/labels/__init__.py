"""Ground truth: one reader for each label format, and the common form that they all return."""
