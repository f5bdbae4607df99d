"""Full Bayes by SVI and NUTS."""
