"""Validating, comparing and checking models: the functions that run or examine whole fits."""
