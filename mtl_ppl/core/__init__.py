"""A model bound to its tasks, and what every engine computes from it."""
