"""A fitted model as data: its parameters, preprocessing, file format and SQL form."""
