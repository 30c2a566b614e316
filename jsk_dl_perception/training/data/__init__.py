"""From a data set on disk to checked examples, and from those to augmented batches."""
