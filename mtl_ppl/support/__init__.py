"""Helpers that know nothing of models: messages, size limits and lazy imports."""
