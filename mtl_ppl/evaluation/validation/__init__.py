"""Scores on held-out rows and tasks."""
