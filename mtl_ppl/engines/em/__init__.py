"""Empirical Bayes by EM, on a Gram matrix for each task."""
