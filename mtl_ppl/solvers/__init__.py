"""The wide and penalised solvers, which work on the rows and hold no terms-by-terms matrix."""
