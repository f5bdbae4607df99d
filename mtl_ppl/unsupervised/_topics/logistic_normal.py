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
from typing import ClassVar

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
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.types import Values
from mtl_ppl.unsupervised._topics.inverse_wishart import InverseWishartCholesky
from mtl_ppl.unsupervised._topics.proportions import (
    Coordinates,
    Proportions,
    ProportionsUpdate,
    Unwhitened,
)

_MEAN_SD = 2.0
# How far a log proportion may rise in one step.
_LONGEST_STEP = 2.0
# So many entries of the documents' covariances are held at once.
_ENTRIES_AT_ONCE = 2**15


class LogisticNormalProportions(Proportions):
    """proportions = softmax(η), η ~ N(mean, covariance).

    A document's state is m, and the tilt t that gives a = softmax(m + t).
    """

    dims: ClassVar[Mapping[str, Dims]] = {"mean": ("topic",), "covariance": ("topic", "topic_2")}

    @property
    def _basis(self) -> Floats:
        return helmert(self.size).T

    @property
    def _degrees_of_freedom(self) -> float:
        """The inverse Wishart's ν, at which its mean is the identity."""
        return self.size + 1.0

    def _hyperpriors(self) -> tuple[dist.Distribution, dist.Distribution]:
        width = self.size - 1
        of_mean = dist.Normal(0, _MEAN_SD).expand([width]).to_event(1)
        return of_mean, InverseWishartCholesky(self._degrees_of_freedom, 1.0, width)

    def __call__(self, documents: numpyro.plate) -> Array:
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

    def initial_local(self, assigned: Floats) -> Floats:
        logs = np.log(assigned + 0.5)
        return np.stack([logs - logs.mean(axis=1, keepdims=True), 0.5 / (assigned + 1)], axis=1)

    def log_weights(self, shared: Values, local: Floats) -> Floats:
        return local[:, 0]

    def _precision(self, shared: Values) -> Floats:
        """Return the prior precision of η, completed by 1 along the shift so that it inverts."""
        root = np.linalg.solve(shared["factor"], self._basis.T)
        return root.T @ root + 1 / self.size

    def _blocks(self, num_documents: int) -> list[slice]:
        step = max(1, _ENTRIES_AT_ONCE // self.size**2)
        return [slice(start, start + step) for start in range(0, num_documents, step)]

    def update(
        self, shared: Values, local: Floats, log_weights: Floats, assigned: Floats
    ) -> ProportionsUpdate:
        precision = self._precision(shared)
        mean = self._basis @ shared["mean"]
        bound = np.empty(len(local))
        moved = np.empty_like(local)
        scatter = np.zeros_like(precision)
        for block in self._blocks(len(local)):
            update = _newton(precision, mean, local[block], assigned[block])
            assert update.scatter is not None
            bound[block] = update.bound
            moved[block] = update.local
            scatter += update.scatter
        return ProportionsUpdate(bound, moved, scatter)

    def m_step(self, shared: Values, update: ProportionsUpdate) -> Values:
        assert update.scatter is not None
        basis = self._basis
        identity = np.eye(self.size - 1)
        contrasts = update.local[:, 0] @ basis
        covariance = shared["factor"] @ shared["factor"].T
        count = len(contrasts)
        mean = np.linalg.solve(count * identity + covariance / _MEAN_SD**2, contrasts.sum(axis=0))
        scatter = identity + (contrasts - mean).T @ (contrasts - mean)
        scatter += basis.T @ update.scatter @ basis
        return {
            "mean": mean,
            "factor": np.linalg.cholesky(scatter / (count + self._degrees_of_freedom)),
        }

    def log_prior(self, shared: Values) -> float:
        root = np.linalg.inv(shared["factor"])
        squares = (root**2).sum() + ((shared["mean"] / _MEAN_SD) ** 2).sum()
        return float(self._degrees_of_freedom * np.linalg.slogdet(root).logabsdet - squares / 2)

    def mean(self, shared: Values, local: Floats) -> Floats:
        return softmax(local.sum(axis=1), axis=1)

    def _roots(self, shared: Values, local: Floats, lengths: Floats) -> Floats:
        """Return the Cholesky factor of each document's posterior covariance of the contrasts."""
        require_memory(
            2 * len(local) * self.size**2, "Drawing these proportions", "Fit fewer documents."
        )
        precision = self._precision(shared)
        proportions = self.mean(shared, local)
        basis = self._basis
        roots = []
        for block in self._blocks(len(local)):
            covariances = np.linalg.inv(_curvature(precision, proportions[block], lengths[block]))
            roots.append(np.linalg.cholesky(basis.T @ covariances @ basis))
        return np.vstack(roots)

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

    def coordinates(self, shared: Values, local: Floats, lengths: Floats) -> Coordinates:
        width = self.size - 1
        origin = {
            # The round trip gives the factor a positive diagonal.
            **self.from_report(self.report(shared)),
            "contrasts": local[:, 0] @ self._basis,
            "roots": self._roots(shared, local, lengths),
        }
        return Coordinates(origin, num_shared=width * (width + 3) // 2, width=width)

    def unwhiten(self, origin: Values, shared: Array, standard_normal: Array) -> Unwhitened:
        of_mean, of_factor = self._hyperpriors()
        width = self.size - 1
        scale = (1 + len(standard_normal) / 2) ** -0.5
        bijection = biject_to(of_factor.support)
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
        roots = origin["roots"]
        contrasts = origin["contrasts"] + (roots * standard_normal[:, None]).sum(axis=-1)
        log_densities = dist.MultivariateNormal(mean, scale_tril=factor).log_prob(contrasts)
        log_densities += jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        log_proportions = jax.nn.log_softmax(contrasts @ self._basis.T)
        sites = self.report({"mean": mean, "factor": factor})
        return Unwhitened(sites, log_proportions, log_prior, log_densities)


def _curvature(precision: Floats, proportions: Floats, lengths: Floats) -> Floats:
    """Return each document's posterior precision, C⁻¹."""
    expected = lengths[:, None] * proportions
    diagonal = np.arange(len(precision))
    result = precision - expected[:, :, None] * proportions[:, None]
    result[:, diagonal, diagonal] += expected
    return result


def _newton(precision: Floats, mean: Floats, local: Floats, assigned: Floats) -> ProportionsUpdate:
    """Return the bound, a step, and the sum of C, for some documents.

    The step is Newton's for the two conditions at the optimum, taken together:
    assigned - N a = precision · (m - mean), and log a = m + v / 2 up to a shift. On real text v
    reaches the hundreds, and steps that take them in turn oscillate or lower the bound.
    """
    m, tilt = local[:, 0], local[:, 1]
    lengths = assigned.sum(axis=1)
    a = softmax(m + tilt, axis=1)
    prior_gradient = (m - mean) @ precision
    curvature = _curvature(precision, a, lengths)
    C = np.linalg.inv(curvature)
    scatter = C.sum(axis=0)
    # These two lines turn C into the covariance of η - a·η.
    C -= C @ a[:, :, None]
    C -= a[:, None] @ C
    v = np.diagonal(C, axis1=1, axis2=2)
    divergence = np.vecdot(m - mean, prior_gradient) - lengths * np.vecdot(a, v)
    divergence += _log_determinant(curvature) - _log_determinant(precision)
    bound = -lengths * logsumexp(m + v / 2, axis=1) - divergence / 2

    # This is -∂(v / 2) / ∂a, which the next two lines turn into the derivative by log a.
    feedback = C * (1 + lengths[:, None, None] / 2 * C)
    feedback -= feedback @ a[:, :, None]
    feedback *= a[:, None]
    lag = v / 2 - tilt
    slope = assigned - lengths[:, None] * a - prior_gradient + lag @ precision
    rise = np.linalg.solve(curvature + precision @ feedback, slope[..., None])
    tilt_step = lag - (feedback @ rise)[..., 0]
    rise = rise[..., 0]
    excess = np.maximum(1, (rise.max(axis=1) - np.vecdot(rise, a)) / _LONGEST_STEP)
    step = np.stack([rise - tilt_step, tilt_step], axis=1) / excess[:, None, None]
    return ProportionsUpdate(bound, local + step, scatter)


def _log_determinant(matrices: Floats) -> Floats:
    return 2 * np.log(np.diagonal(np.linalg.cholesky(matrices), axis1=-2, axis2=-1)).sum(axis=-1)
