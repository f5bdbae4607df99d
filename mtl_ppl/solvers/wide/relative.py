"""The laws of a layer's relative variances ρ, and their updates."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats

# With less information than this, a Laplace law is as good as a normal one, and rounds worse.
_FAINT = 1e-5
_LONGEST_STEP = 3.0


class LocalStats(NamedTuple):
    """Twice the log evidence's slope in a log variance is the signal less the information.

    The signal is the squared posterior means over their prior variances, and the information is
    what the prior expects of it.
    """

    signal: Any
    information: Any


class VarianceUpdate(NamedTuple):
    logs: Floats  # of ρ
    local_stats: LocalStats  # for the layer's scale
    log_evidence: float  # under the law, less that under the present variances
    freedom: float  # the degrees of freedom that the law fits beyond those variances'


def varied(logs: Floats, local_stats: LocalStats, df: float) -> Floats:
    """Step toward the mode of ρ, which is drawn toward 1 as if by `df` more tasks."""
    ratio = (local_stats.signal + df * np.exp(-logs)) / (local_stats.information.clip(0) + df)
    return logs + np.log(ratio).clip(-_LONGEST_STEP, _LONGEST_STEP)


def laplace(logs: Floats, local_stats: LocalStats) -> VarianceUpdate:
    """Give each entry the variance that shrinks it as a Laplace law of unit variance would.

    The scale-mixture bound would fit each ρ as a parameter, and so overfit: it takes noise for
    signal. Here the entry is integrated against what all else says of it, exp(qθ - ½ pθ²).
    """
    rho, information = np.exp(logs), local_stats.information.clip(0, 1 - 1e-12)
    informed = information > _FAINT * rho
    left, rate = 1 - information[informed], np.sqrt(2)
    p = information[informed] / left / rho[informed]
    q = np.sqrt(local_stats.signal[informed] / rho[informed] + 1e-8 * p * left**2) / left
    # The two halves of the line each hold a truncated normal.
    t = np.stack([q - rate, -q - rate]) / np.sqrt(p)
    log_mills = np.where(
        t < 0, np.log(special.erfcx(-t.clip(max=0) / rate) / 2), t**2 / 2 + special.log_ndtr(t)
    )
    log_mills += np.log(2 * np.pi) / 2
    shares, sizes = special.softmax(log_mills, axis=0), (t + np.exp(-log_mills)) / np.sqrt(p)
    mean, sign = shares[0] * sizes[0] - shares[1] * sizes[1], shares[0] - shares[1]
    size = (shares * sizes).sum(axis=0)
    log_z = special.logsumexp(log_mills, axis=0) + np.log(rate / 2 / np.sqrt(p))
    normal = (np.log(left) + rho[informed] * left * q**2) / 2
    freedom = 1 + (q - p * mean) * mean - rate * size  # p times the posterior variance

    new, signal = np.zeros_like(logs), local_stats.signal / rho
    new[informed] = np.log(mean / (rate * sign))
    scaled = information / rho
    scaled[informed] = information[informed]
    signal[informed] = information[informed] + rate * size - 1
    extra = (freedom - information[informed]).sum()
    return VarianceUpdate(new, LocalStats(signal, scaled), (log_z - normal).sum(), extra)
