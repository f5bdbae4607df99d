"""Checks and comparisons that run whole models."""
