"""The built-in priors, one for each scenario of the thesis."""
