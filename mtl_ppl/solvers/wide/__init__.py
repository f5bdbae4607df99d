"""Wide data: priors and posteriors that never hold a matrix of features by features."""
