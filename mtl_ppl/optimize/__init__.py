"""Numerical optimisers. They know nothing of any model."""
