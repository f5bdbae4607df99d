"""The search over the zoo that `select` runs."""
