"""Families of task distributions, and how each absorbs a likelihood's potential."""
