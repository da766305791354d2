"""Whole operations on an input: fitting, updating, evaluating and predicting."""
