"""Likelihoods: each turns a task's rows into a Gaussian potential on its coefficients."""
