"""The joint mode of the coefficients."""
