"""Baselines for a stream: logistic regressions, refitted at each block, that forget old rows."""

import numpy as np
import pandas as pd
from baselines import PENALTIES, POOLED, design, fit_logistic, log_loss
from scipy import special

# The share of its weight that a row keeps with each block that passes.
MEMORIES = (0.0, 0.25, 0.5, 0.7, 0.85, 0.95, 0.98, 1.0)
BASELINES = {"Last block alone, tuned": (0.0,), POOLED: (1.0,), "Forgetting, tuned": MEMORIES}
_VALIDATION_BLOCKS = 25


def forecasts(window: pd.DataFrame, features: list[str], origin: int) -> dict[str, np.ndarray]:
    """Return probabilities for the rows from block `origin` on, each from earlier blocks only.

    Penalties and memory are tuned on the same kind of forecast, of the blocks before `origin`.
    """
    block, y = window["block"].to_numpy(), window["y"].to_numpy(dtype=float)
    x = design(window.loc[block < origin, features], window[features])
    level = special.logit(y[block < origin].mean())

    def log_odds(blocks: range, memory: float, penalties: np.ndarray) -> np.ndarray:
        coef, parts = None, []
        for now in blocks:
            weights = np.where(block < now, memory ** (now - 1 - block).clip(0), 0)
            used = weights > 1e-4
            coef = fit_logistic(x[used], y[used], weights[used], level, coef, penalties)
            parts.append(level + coef @ x[block == now].T)
        return np.hstack(parts)

    past, future = range(origin - _VALIDATION_BLOCKS, origin), range(origin, block.max() + 1)
    seen = y[np.isin(block, past)]
    losses = {m: log_loss(seen, log_odds(past, m, PENALTIES)).sum(axis=1) for m in MEMORIES}
    predictions = {}
    for name, memories in BASELINES.items():
        memory = min(memories, key=lambda memory: losses[memory].min())
        penalties = PENALTIES[[losses[memory].argmin()]]
        predictions[name] = special.expit(log_odds(future, memory, penalties)[0])
    return predictions
