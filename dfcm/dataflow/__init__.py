"""Blocks of rows as dask tasks, and map-reduce over them. Independent of the maths and formats."""
