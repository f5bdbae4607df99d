"""The wide solver: EM and MAP for many terms, under a prior with independent entries."""
