"""A fit as a few lines of text."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

_MOST_TERMS = 20
_MOST_CORRELATED = 6
_MOST_WEIGHTS = 12


def summarise(heading: list[str], population: pd.DataFrame, shared: xr.Dataset) -> str:
    """Return the heading, a table of the terms, and the scalar shared quantities."""
    table = population.map(_number)
    if "covariance" in shared and shared["covariance"].dims == ("feature", "feature_2"):
        features, covariance = list(shared["feature"].values), shared["covariance"].values
        sd = np.sqrt(np.diagonal(covariance))
        table["between-task sd"] = pd.Series(sd, index=features).map(_number)
        if len(sd) <= _MOST_CORRELATED:
            # A correlation means nothing once either variance has vanished.
            visible = sd > 1e-3 * population["sd"].loc[features].to_numpy()
            for j in range(len(sd) - 1):
                below = {
                    features[i]: f"{covariance[i, j] / sd[i] / sd[j]:.2f}"
                    for i in range(j + 1, len(sd))
                    if visible[i] and visible[j] and covariance[i, j] != 0
                }
                if below:
                    table[f"corr. with {features[j]}"] = pd.Series(below)
    lines = table.head(_MOST_TERMS).fillna("").rename_axis(None).to_string().splitlines()
    if table.empty:
        lines = []
    if len(table) > _MOST_TERMS:
        lines.append(f"... and {len(table) - _MOST_TERMS:,} more terms in .population")
    scalars = [f"{name}: {_number(float(x))}" for name, x in shared.items() if x.ndim == 0]
    if "weights" in shared and shared["weights"].ndim == 1:
        scalars.insert(0, f"weights: {_weights(shared['weights'].values)}")
    if "lengthscale" in shared and shared["lengthscale"].dims == ("input",):
        lengths = shared["lengthscale"].to_series()
        shown = [f"{name} {_number(x)}" for name, x in lengths.head(_MOST_WEIGHTS).items()]
        scalars.append(f"lengthscale: {', '.join(shown + ['...'] * (len(lengths) > len(shown)))}")
    if "cutpoints" in shared and shared["cutpoints"].ndim == 1:
        scalars.append(f"cutpoints: {_weights(shared['cutpoints'].values)}")
    return "\n\n".join(
        "\n".join(map(str.rstrip, part)) for part in (heading, lines, scalars) if part
    )


def diagnostics_line(diagnostics: Mapping[str, float]) -> str:
    """Return an engine's diagnostics, with counts and large values as whole numbers."""
    shown = (
        f"{name} {value:,.0f}" if abs(value) >= 100 else f"{name} {round(value, 3):g}"
        for name, value in diagnostics.items()
    )
    return f"Diagnostics: {'; '.join(shown)}"


def _weights(values: np.ndarray) -> str:
    shown = " ".join(f"{value:.3f}" for value in values[:_MOST_WEIGHTS])
    return shown + (" ..." if len(values) > _MOST_WEIGHTS else "")


def _number(value: float) -> str:
    return f"{value:.4g}"
