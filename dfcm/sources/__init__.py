"""Convert inputs to blocks of rows in three steps: describe, select features, read."""
