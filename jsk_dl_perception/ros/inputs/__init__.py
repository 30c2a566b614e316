"""Input topics: subscriptions that adapt to their publishers, and the time line of their stamps."""
