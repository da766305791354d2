"""Inputs whose rows lie on a grid: dense matrices, rasters and volumes."""
