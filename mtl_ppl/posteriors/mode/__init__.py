"""MAP's posterior, and Newton's method for each task's mode."""
