"""AP, precision and recall, and their confidence intervals, computed on arrays alone."""
