"""TEMPORARY: until test_metrics.py imports evaluation.evaluate."""

# TEMPORARY
from jsk_dl_perception.evaluation.evaluate import Plan as Plan
