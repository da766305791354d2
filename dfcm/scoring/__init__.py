"""Per-row results from a fitted model: one scorer, one loop over blocks, and the containers."""
