"""Numerical routines on arrays, which know nothing of models. Tasks are the first axis."""
