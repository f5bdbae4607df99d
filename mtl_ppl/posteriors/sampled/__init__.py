"""The posterior of SVI and NUTS, and the alignment of its draws."""
