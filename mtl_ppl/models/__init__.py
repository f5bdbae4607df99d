"""The zoo: one prior per file, with its NumPyro function beside its M-step."""
