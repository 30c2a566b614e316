"""Running a model over recordings, locally or on Dask."""
