"""What an engine leaves behind: a Gaussian posterior from EM, or draws from SVI and NUTS."""
