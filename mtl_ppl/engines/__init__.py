"""The ways to fit a model: EM, MAP, SVI and NUTS."""
