"""Reading recordings (bags, videos, images) and label formats."""
