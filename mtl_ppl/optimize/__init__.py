"""Numerical optimisers, which know nothing of any model.

`fixed_point` runs EM and its relatives, sped up by `acceleration`. `quasi_newton` is BFGS for a
few variables with costly evaluations, and starts from `curvature`. `owlqn` is limited-memory BFGS
for very many variables. `lasso` solves the Newton steps that have an l1 penalty.
"""
