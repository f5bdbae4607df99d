"""Posterior means under a known prior, in NumPy: the error that no method beats on average.

Throughout, `x` is tasks × rows × features, `y` is tasks × rows, and the noise has variance 1.
"""

from typing import NamedTuple

import numpy as np
from scipy import special


class Potential(NamedTuple):
    """What each task's rows say of its sources s: exp(shiftᵀ s − ½ sᵀ precision s)."""

    precision: np.ndarray
    shift: np.ndarray


class Factors(NamedTuple):
    """Coefficients θ = mean + basis s + e, where e ~ Normal(0, spread² I)."""

    mean: np.ndarray
    basis: np.ndarray
    spread: float

    def potential(self, x: np.ndarray, y: np.ndarray) -> Potential:
        """Return the likelihood of the sources, with e integrated out."""
        loading = x @ self.basis
        weighted = np.linalg.solve(self.spread**2 * x @ x.mT + np.eye(y.shape[1]), loading).mT
        return Potential(weighted @ loading, _times(weighted, y - x @ self.mean))

    def posterior_mean(self, x: np.ndarray, y: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Return E[θ | y] from E[s | y], which is enough because E[θ | s, y] is linear in s."""
        centre = self.mean + sources @ self.basis.T
        return gaussian(x, y, centre, self.spread**2 * np.eye(len(self.mean)))[0]


def gaussian(
    x: np.ndarray, y: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each task's posterior mean and log evidence. The covariance may be singular."""
    marginal = x @ covariance @ x.mT + np.eye(y.shape[1])
    residual = y - _times(x, mean)
    dual = _solve(marginal, residual)
    log_evidence = -((residual * dual).sum(axis=1) + np.linalg.slogdet(2 * np.pi * marginal)[1]) / 2
    return mean + _times(x.mT, dual) @ covariance, log_evidence


def mixture(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> np.ndarray:
    """Return the exact posterior means under a mixture of Gaussians."""
    parts = [gaussian(x, y, *component) for component in zip(means, covariances, strict=True)]
    coef, log_evidence = map(np.array, zip(*parts, strict=True))
    membership = special.softmax(log_evidence + np.log(weights)[:, None], axis=0)
    return np.einsum("ck,ckf->kf", membership, coef)


def normal(potential: Potential) -> np.ndarray:
    """Return the exact posterior means of standard normal sources."""
    return _solve(potential.precision + np.eye(potential.shift.shape[1]), potential.shift)


def laplace(potential: Potential, rng: np.random.Generator, sweeps: int = 400) -> np.ndarray:
    """Return the posterior means of Laplace sources of variance 1, by Gibbs sampling.

    A source is Normal(0, v) with v ~ Exponential(1), so 1 / v given s is inverse Gaussian.
    Averaging conditional means, not draws, leaves little Monte Carlo error.
    """
    precision, shift = potential
    inverse_variance, means = np.ones_like(shift), []
    for _ in range(sweeps):
        prior = inverse_variance[..., None] * np.eye(shift.shape[1])
        mean, draw = _mean_and_draw(Potential(precision + prior, shift), rng)
        inverse_variance = rng.wald(np.sqrt(2) / np.abs(draw), 2)
        means.append(mean)
    return np.mean(means[sweeps // 10 :], axis=0)


def dirichlet_process(
    potential: Potential,
    concentration: float,
    labels: np.ndarray,
    rng: np.random.Generator,
    sweeps: int = 400,
) -> np.ndarray:
    """Return the posterior means of sources from a Dirichlet process on Normal(0, I).

    The atoms are unknown. The Gibbs sampler starts at `labels`, numbered from 0; the true ones
    are a draw from the posterior, so they need no burn-in. Slow mixing flatters this oracle.
    """
    precision, shift = potential
    (num_tasks, size), flat = shift.shape, precision.reshape(len(shift), -1)
    total = np.zeros_like(shift)
    for _ in range(sweeps):
        _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
        # Given the labels, the process is the seen atoms plus a share of a fresh process.
        shares = rng.dirichlet([*counts, concentration])
        sticks = rng.beta(1, concentration, 30)
        fresh = sticks * np.cumprod(np.r_[1, 1 - sticks[:-1]])
        weights = np.r_[shares[:-1], shares[-1] * fresh]

        members = np.eye(len(weights))[labels].T
        pooled = (members @ flat).reshape(-1, size, size) + np.eye(size)
        means, atoms = _mean_and_draw(Potential(pooled, members @ shift), rng)
        total += means[labels]

        squares = (atoms[:, :, None] * atoms[:, None]).reshape(len(atoms), -1)
        scores = np.log(weights) + shift @ atoms.T - flat @ squares.T / 2
        labels = (scores + rng.gumbel(size=(num_tasks, len(weights)))).argmax(axis=1)
    return total / sweeps


def random_walk(potential: Potential, times: np.ndarray, drift: np.ndarray) -> np.ndarray:
    """Return the exact smoothed means of a walk that starts at Normal(0, I)."""
    precision, shift = potential
    steps = np.diff(times, prepend=times[0])[:, None, None] * drift
    means, covariances = np.empty_like(shift), np.empty_like(precision)
    mean, covariance = np.zeros(len(drift)), np.eye(len(drift))
    for k, step in enumerate(steps):
        covariance = np.linalg.inv(np.linalg.inv(covariance + step) + precision[k])
        mean = mean + covariance @ (shift[k] - precision[k] @ mean)
        means[k], covariances[k] = mean, covariance
    for k in reversed(range(len(times) - 1)):
        surprise = np.linalg.solve(covariances[k] + steps[k + 1], means[k + 1] - means[k])
        means[k] += covariances[k] @ surprise
    return means


def _mean_and_draw(density: Potential, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    precision, shift = density
    noise = _times(np.linalg.cholesky(precision), rng.normal(size=shift.shape))
    both = np.linalg.solve(precision, np.stack([shift, shift + noise], axis=-1))
    return both[..., 0], both[..., 1]


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _solve(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
