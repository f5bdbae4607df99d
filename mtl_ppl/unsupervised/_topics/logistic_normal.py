"""Logistic-normal proportions, as in the correlated topic model (Blei and Lafferty 2005).

Symbols: η are a document's centred log proportions, N its length, and B an orthonormal basis of
the vectors that sum to zero, so η = B · contrasts. A shift of η would change nothing, and leaving
it out identifies the covariance.

The posterior of η is N(m, C), with C⁻¹ = prior precision + N (diag a - a aᵀ). For any a that sums
to 1, E log Σ exp η ≤ log Σ exp(m + v / 2), with vₖ the variance of ηₖ - a·η (Knowles and Minka
2011), and the bound is tightest at a = softmax(m + v / 2). Blei and Lafferty's has a = 0 and a
diagonal C, and is loose when one topic dominates a document.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to
from scipy.linalg import helmert
from scipy.special import logsumexp, softmax

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.parts.covariance_shape import ShapeCholesky
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.limits import require_memory
from mtl_ppl.unsupervised._topics.proportions import Proportions, ProportionsUpdate, Unwhitened

_MEAN_SD = 2.0
# How far a log share may rise in one step.
_LONGEST_STEP = 2.0
# The cells of the documents' covariances that are held at once.
_BLOCK = 2**15


class LogisticNormalProportions(Proportions):
    """proportions = softmax(η), η ~ N(mean, covariance).

    A document's state is m, and the tilt t that gives a = softmax(m + t).
    """

    dims: ClassVar[Mapping[str, Dims]] = {"mean": ("topic",), "covariance": ("topic", "topic_2")}

    @property
    def _basis(self) -> Floats:
        return helmert(self.size).T

    @property
    def _freedom(self) -> float:
        """The inverse Wishart's ν, at which its mean is the identity."""
        return self.size + 1.0

    def _hyperpriors(self) -> tuple[dist.Distribution, dist.Distribution]:
        width = self.size - 1
        of_mean = dist.Normal(0, _MEAN_SD).expand([width]).to_event(1)
        return of_mean, ShapeCholesky(self._freedom, 1.0, width)

    def __call__(self, documents: Any) -> Array:
        of_mean, of_factor = self._hyperpriors()
        mean = numpyro.sample("contrast_mean", of_mean)
        factor = numpyro.sample("contrast_factor", of_factor)
        for name, value in self.report({"mean": mean, "factor": factor}).items():
            numpyro.deterministic(name, value)
        with documents:
            distribution = dist.MultivariateNormal(mean, scale_tril=factor)
            centred = numpyro.sample("contrasts", distribution) @ self._basis.T
            return numpyro.deterministic("proportions", jax.nn.softmax(centred))

    def initial_shared(self, assigned: Floats) -> Values:
        contrasts = np.log(assigned + 0.5) @ self._basis
        gaps = contrasts - contrasts.mean(axis=0)
        covariance = gaps.T @ gaps / len(gaps) + np.eye(self.size - 1)
        return {"mean": contrasts.mean(axis=0), "factor": np.linalg.cholesky(covariance)}

    def initial_local(self, shared: Values, assigned: Floats) -> Floats:
        logs = np.log(assigned + 0.5)
        return np.stack([logs - logs.mean(axis=1, keepdims=True), 0.5 / (assigned + 1)], axis=1)

    def log_weights(self, shared: Values, local: Floats) -> Floats:
        return local[:, 0]

    def _precision(self, shared: Values) -> Floats:
        """Return the prior precision of η, completed by 1 along the shift so that it inverts."""
        root = np.linalg.solve(shared["factor"], self._basis.T)
        return root.T @ root + 1 / self.size

    def _blocks(self, num_documents: int) -> list[slice]:
        step = max(1, _BLOCK // self.size**2)
        return [slice(start, start + step) for start in range(0, num_documents, step)]

    def update(
        self, shared: Values, local: Floats, log_weights: Floats, assigned: Floats
    ) -> ProportionsUpdate:
        precision, mean = self._precision(shared), self._basis @ shared["mean"]
        bound, moved, scatter = np.empty(len(local)), np.empty_like(local), np.zeros_like(precision)
        for part in self._blocks(len(local)):
            bound[part], moved[part], own = _newton(precision, mean, local[part], assigned[part])
            scatter += own
        return ProportionsUpdate(bound, moved, scatter)

    def m_step(self, shared: Values, update: ProportionsUpdate) -> Values:
        basis, identity = self._basis, np.eye(self.size - 1)
        contrasts, covariance = update.local[:, 0] @ basis, shared["factor"] @ shared["factor"].T
        count = len(contrasts)
        mean = np.linalg.solve(count * identity + covariance / _MEAN_SD**2, contrasts.sum(axis=0))
        scatter = identity + (contrasts - mean).T @ (contrasts - mean)
        scatter += basis.T @ update.extras @ basis
        return {"mean": mean, "factor": np.linalg.cholesky(scatter / (count + self._freedom))}

    def log_prior(self, shared: Values) -> float:
        root = np.linalg.inv(shared["factor"])
        squares = (root**2).sum() + ((shared["mean"] / _MEAN_SD) ** 2).sum()
        return float(self._freedom * np.linalg.slogdet(root).logabsdet - squares / 2)

    def mean(self, shared: Values, local: Floats) -> Floats:
        return softmax(local.sum(axis=1), axis=1)

    def _roots(self, shared: Values, local: Floats, lengths: Floats) -> Floats:
        """Return the Cholesky factor of each document's posterior covariance of the contrasts."""
        require_memory(
            2 * len(local) * self.size**2, "Drawing these proportions", "Fit fewer documents."
        )
        precision, shares, basis = self._precision(shared), self.mean(shared, local), self._basis
        blocks = (_curvature(precision, shares[p], lengths[p]) for p in self._blocks(len(local)))
        return np.vstack([np.linalg.cholesky(basis.T @ np.linalg.inv(x) @ basis) for x in blocks])

    def draw(
        self, shared: Values, local: Floats, lengths: Floats, number: int, rng: np.random.Generator
    ) -> Floats:
        noise = rng.standard_normal((len(local), self.size - 1, number))
        gaps = self._basis @ (self._roots(shared, local, lengths) @ noise)
        return softmax(local[:, 0] + np.moveaxis(gaps, -1, 0), axis=-1)

    def report(self, shared: Values) -> Values:
        root = self._basis @ shared["factor"]
        return {"mean": self._basis @ shared["mean"], "covariance": root @ root.T}

    def from_report(self, reported: Values) -> Values:
        covariance = self._basis.T @ reported["covariance"] @ self._basis
        return {"mean": reported["mean"] @ self._basis, "factor": np.linalg.cholesky(covariance)}

    def log_covariance(self, reported: Values) -> Floats:
        return reported["covariance"]

    def coordinates(self, shared: Values, local: Floats, lengths: Floats) -> tuple[Any, int, int]:
        width, roots = self.size - 1, self._roots(shared, local, lengths)
        origin = self.from_report(self.report(shared))  # whose factor has a positive diagonal
        return (origin, local[:, 0] @ self._basis, roots), width * (width + 3) // 2, width

    def unwhiten(self, coordinates: Any, shared: Array, standard_normal: Array) -> Unwhitened:
        origin, centres, roots = coordinates
        (of_mean, of_factor), width = self._hyperpriors(), self.size - 1
        scale, bijection = (1 + len(standard_normal) / 2) ** -0.5, biject_to(of_factor.support)
        mean = origin["mean"] + scale * origin["factor"] @ shared[:width]
        free = bijection.inv(origin["factor"]) + scale * shared[width:]
        factor = bijection(free)
        log_prior = (
            of_mean.log_prob(mean)
            + of_factor.log_prob(factor)
            + bijection.log_abs_det_jacobian(free, factor)
            + jnp.log(jnp.diagonal(origin["factor"])).sum()
            + len(shared) * jnp.log(scale)
        )
        contrasts = centres + (roots * standard_normal[:, None]).sum(axis=-1)
        log_densities = dist.MultivariateNormal(mean, scale_tril=factor).log_prob(contrasts)
        log_densities += jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        log_proportions = jax.nn.log_softmax(contrasts @ self._basis.T)
        sites = self.report({"mean": mean, "factor": factor})
        return Unwhitened(sites, log_proportions, log_prior, log_densities)


def _curvature(precision: Floats, shares: Floats, lengths: Floats) -> Floats:
    expected, diagonal = lengths[:, None] * shares, np.arange(len(precision))
    result = precision - expected[:, :, None] * shares[:, None]
    result[:, diagonal, diagonal] += expected
    return result


def _newton(precision: Floats, mean: Floats, local: Floats, assigned: Floats) -> ProportionsUpdate:
    """Return the bound, a step, and the sum of C, for some documents.

    The step is Newton's for the two conditions at the optimum, taken together:
    assigned - N a = precision · (m - mean), and log a = m + v / 2 up to a shift. On real text v
    reaches the hundreds, and steps that take them in turn oscillate or go downhill.
    """
    m, tilt, lengths = local[:, 0], local[:, 1], assigned.sum(axis=1)
    a, pull = softmax(m + tilt, axis=1), (m - mean) @ precision
    curvature = _curvature(precision, a, lengths)
    C = np.linalg.inv(curvature)
    scatter = C.sum(axis=0)
    C -= C @ a[:, :, None]  # and so on to the covariance of η - a·η
    C -= a[:, None] @ C
    v = np.diagonal(C, axis1=1, axis2=2)
    divergence = np.vecdot(m - mean, pull) - lengths * np.vecdot(a, v)
    divergence += _log_determinant(curvature) - _log_determinant(precision)
    bound = -lengths * logsumexp(m + v / 2, axis=1) - divergence / 2

    feedback = C * (1 + lengths[:, None, None] / 2 * C)  # -∂(v / 2) / ∂a, and then by log a
    feedback -= feedback @ a[:, :, None]
    feedback *= a[:, None]
    lag = v / 2 - tilt
    slope = assigned - lengths[:, None] * a - pull + lag @ precision
    rise = np.linalg.solve(curvature + precision @ feedback, slope[..., None])
    turn, rise = lag - (feedback @ rise)[..., 0], rise[..., 0]
    excess = np.maximum(1, (rise.max(axis=1) - np.vecdot(rise, a)) / _LONGEST_STEP)
    step = np.stack([rise - turn, turn], axis=1) / excess[:, None, None]
    return ProportionsUpdate(bound, local + step, scatter)


def _log_determinant(matrices: Floats) -> Floats:
    return 2 * np.log(np.diagonal(np.linalg.cholesky(matrices), axis1=-2, axis2=-1)).sum(axis=-1)
