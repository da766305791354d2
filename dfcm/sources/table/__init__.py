"""Tabular inputs: format readers, column selection and feature encoding."""
