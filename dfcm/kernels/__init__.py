"""The computations on one block of rows. Uses numpy and numba, never dask or storage."""
