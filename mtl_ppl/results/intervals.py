"""The columns that `Fit.summary` and `Fit.contrast` share."""

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.engines.sampling.diagnostics import is_constant, mixing_of_each

Columns = dict[str, Floats]


def tails_of(level: float) -> Floats:
    """Return the probabilities at the ends of a central interval."""
    return np.array([1 - level, 1 + level]) / 2


def columns_of(
    estimate: Floats,
    draws: Float[np.ndarray, "draws values"] | None,
    level: float,
    chains: int | None,
) -> Columns:
    """Return the estimates, with the spread of their draws.

    Args:
        estimate: One for each value.
        draws: None if the values were not drawn, and so have no known spread.
        level: The probability in the interval.
        chains: If the draws are a Markov chain sampler's, in order, the number of its chains.
    """
    names = ["sd", "lower", "upper"] + ["ess_bulk", "r_hat"] * bool(chains)
    columns = {"mean": estimate} | {name: np.full(len(estimate), np.nan) for name in names}
    if draws is None:
        return columns
    columns["sd"] = draws.std(axis=0)
    with np.errstate(invalid="ignore"):  # between two infinite draws
        columns["lower"], columns["upper"] = np.quantile(draws, tails_of(level), axis=0)
    if chains and (varies := ~is_constant(draws)).any():
        by_chain = draws[:, varies].reshape(chains, -1, varies.sum())
        columns["r_hat"][varies], columns["ess_bulk"][varies] = mixing_of_each(by_chain)
    return columns


def without_spread(columns: Columns, held: Mask | bool) -> Columns:
    """Blank the spread of values that the engine holds at an estimate. Theirs is not zero."""
    return {name: x if name == "mean" else np.where(held, np.nan, x) for name, x in columns.items()}
