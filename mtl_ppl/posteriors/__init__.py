"""What an engine leaves behind: EM's Gaussian posterior, MAP's mode, or draws from SVI and NUTS."""
