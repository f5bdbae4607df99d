"""Priors over tasks: what a prior is told, the parts it is made of, and the zoo."""
