"""Joint feature selection: the l1∘lp penalty, its solver and the choice of its strength."""
