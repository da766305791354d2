"""Literal paths and URLs, and the records, checkpoints and temporary files stored at them."""
