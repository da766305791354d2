"""Fitting over many blocks: statistics pass, initialization and solvers. Format-independent."""
