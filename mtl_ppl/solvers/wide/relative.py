"""Updates of ρ: the variances of the normal stand-ins for Laplace entries, over their own."""

from typing import NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.wide.form import over

# With less information than this, a Laplace prior acts like a normal one, and its formulas lose
# precision.
_MIN_INFORMATION = 1e-5


class LocalStats(NamedTuple):
    """The two statistics in MacKay's update of a variance, per entry or summed over entries.

    The signal is the squared posterior mean over the prior variance. The information is the
    signal's expected value under the prior, which is 1 - posterior variance / prior variance. The
    derivative of the log evidence in the log variance is (signal - information) / 2.
    """

    signal: Floats
    information: Floats

    @classmethod
    def of(cls, means: Floats, variances: Floats, curvature: Floats) -> "LocalStats":
        """Return a layer's statistics from its posterior means, prior variances and curvature."""
        return cls(means * over(means, variances), variances * curvature)

    def select(self, terms: Mask | slice, rows: slice = slice(None)) -> "LocalStats":
        return LocalStats(self.signal[rows, terms], self.information[rows, terms])


class VarianceUpdate(NamedTuple):
    """New relative variances, and the corrections that a Laplace prior makes to a normal one."""

    logs: Floats  # of ρ
    local_stats: LocalStats  # for the update of the layer's scale
    log_evidence: float  # under the Laplace prior, less that under the current normal one
    freedom: float  # the effective degrees of freedom, as the same difference


def laplace(logs: Floats, local_stats: LocalStats) -> VarianceUpdate:
    """Give each entry the variance that shrinks it as a Laplace prior of unit variance would.

    The usual scale-mixture bound would fit each ρ as a parameter, and so overfit. This is an
    expectation propagation update instead: the Laplace density is integrated against the entry's
    cavity distribution, exp(qθ - ½ pθ²).
    """
    rho = np.exp(logs)
    information = local_stats.information.clip(0, 1 - 1e-12)
    informed = information > _MIN_INFORMATION * rho
    variance_ratio = 1 - information[informed]
    rate = np.sqrt(2)
    p = information[informed] / variance_ratio / rho[informed]
    q = (
        np.sqrt(local_stats.signal[informed] / rho[informed] + 1e-8 * p * variance_ratio**2)
        / variance_ratio
    )
    # The posterior is a mixture of two truncated normals, one on each side of zero.
    t = np.stack([q - rate, -q - rate]) / np.sqrt(p)
    log_mills = np.where(
        t < 0, np.log(special.erfcx(-t.clip(max=0) / rate) / 2), t**2 / 2 + special.log_ndtr(t)
    )
    log_mills += np.log(2 * np.pi) / 2
    half_probabilities = special.softmax(log_mills, axis=0)
    half_means = (t + np.exp(-log_mills)) / np.sqrt(p)
    mean = half_probabilities[0] * half_means[0] - half_probabilities[1] * half_means[1]
    mean_sign = half_probabilities[0] - half_probabilities[1]
    mean_abs = (half_probabilities * half_means).sum(axis=0)
    log_z = special.logsumexp(log_mills, axis=0) + np.log(rate / 2 / np.sqrt(p))
    normal_log_z = (np.log(variance_ratio) + rho[informed] * variance_ratio * q**2) / 2
    freedom = 1 + (q - p * mean) * mean - rate * mean_abs  # p times the posterior variance

    new_logs = np.zeros_like(logs)
    signal = local_stats.signal / rho
    new_logs[informed] = np.log(mean / (rate * mean_sign))
    scale_information = information / rho
    scale_information[informed] = information[informed]
    signal[informed] = information[informed] + rate * mean_abs - 1
    extra_freedom = (freedom - information[informed]).sum()
    return VarianceUpdate(
        new_logs, LocalStats(signal, scale_information), (log_z - normal_log_z).sum(), extra_freedom
    )
