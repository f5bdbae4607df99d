"""The engines. They know priors and likelihoods only through `Joint`."""
