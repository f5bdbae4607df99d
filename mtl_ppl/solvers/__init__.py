"""The wide, penalised and grouped solvers, which work on the rows themselves."""
