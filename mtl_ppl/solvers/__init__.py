"""Solvers that work on the rows themselves, with no matrix of features by features."""
