"""The columns that `Fit.summary` and `Fit.contrast` share."""

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.engines.sampling.diagnostics import is_constant, mixing_of_each
from mtl_ppl.kernels.mixtures import NormalMixture

Columns = dict[str, Floats]

# Draws of so few distinct values are taken to be normal, and those of so many need no smoothing.
_FEW_VALUES, _MANY_VALUES = 32, 250
_POWERS = 0.0, 0.25, 0.5, 0.75, 1.0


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


def columns_of_mixture(each: NormalMixture, level: float) -> Columns:
    """Return the same columns for values whose distributions are known."""
    mean = each.average(each.mean)
    lower, upper = map(each.quantile, tails_of(level))
    sd = np.sqrt(each.average(each.variance + (each.mean - mean) ** 2))
    return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}


def smoothed_ends(draws: Float[np.ndarray, "draws values"], level: float) -> Floats:
    """Return the lower and upper ends from EM's draws, which may take only a few distinct values.

    Those few have the right mean and spread, but the ends would be single ones of them. So part of
    their variance is replaced by normal noise: all of it if they are very few. A positive value is
    first raised to the power that leaves it most nearly symmetric.
    """
    count = 1 + np.count_nonzero(np.diff(np.sort(draws, axis=0), axis=0), axis=0)
    ends = np.quantile(draws, tails_of(level), axis=0)
    scores = special.ndtri((np.random.default_rng(0).permutation(len(draws)) + 0.5) / len(draws))
    is_rough = (count > 1) & (count < min(_MANY_VALUES, len(draws))) & np.isfinite(ends).all(axis=0)
    for place in np.flatnonzero(is_rough):
        values, share = draws[:, place], min(_FEW_VALUES / count[place], 1.0)
        power = None
        if (values > 0).all():
            power = min(_POWERS, key=lambda own: abs(_skewness(special.boxcox(values, own))))
            values = special.boxcox(values, power)
        centre = values.mean()
        values = (
            centre + (1 - share) ** 0.5 * (values - centre) + share**0.5 * values.std() * scores
        )
        own = np.quantile(values, tails_of(level))
        # The inverse is undefined below the image of zero.
        ends[:, place] = own if power is None else np.nan_to_num(special.inv_boxcox(own, power))
    return ends


def _skewness(values: Floats) -> float:
    deviations = values - values.mean()
    return float((deviations**3).mean() / max((deviations**2).mean() ** 1.5, np.finfo(float).tiny))


def without_spread(columns: Columns, held: Mask | bool) -> Columns:
    """Blank the spread of values that the engine holds at an estimate. Theirs is not zero."""
    return {name: x if name == "mean" else np.where(held, np.nan, x) for name, x in columns.items()}
