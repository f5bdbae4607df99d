"""Comparing two posteriors of one model."""
