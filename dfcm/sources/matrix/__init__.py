"""Sparse matrices and AnnData: tables with one feature matrix and optional metadata columns."""
