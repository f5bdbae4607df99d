"""The M-step for the basis Λ in θ = Λ s + μ + e, under a normal or a Laplace prior.

With the sources' posterior held and the noise integrated out, Λ is a regression. A linear change
of the sources, which the data cannot see, then moves it further at no cost (PX-EM).
"""

from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.expansion import ComponentPosterior
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import multiply, outer, transform
from mtl_ppl.runtime.marks import over_all

_RIDGE = 1e-9
_SWEEPS = 10


class Regression(NamedTuple):
    """The flattened basis λ adds to the objective λ·target - ½ λᵀ curvature λ."""

    target: Float[Array, " entries"]
    curvature: Float[Array, "entries entries"]
    score_moment: Float[Array, "sources sources"]
    num_tasks: Array  # expected, in the component
    prior_curvature: Float[Array, " sources"]  # the total curvature of -log p(s), or 0 for a normal

    @classmethod
    def of(cls, one: ComponentPosterior) -> "Regression":
        family, sources = one.family, one.posterior.sources
        potential, common = one.inputs.potential, one.inputs.common
        assert sources is not None
        s, cov, prior_curvature = sources.mean, sources.marginal_cov, sources.prior_curvature
        J, b = potential.scale * potential.gram.tasks.square, potential.slope(family.mean, common)
        absorbed = multiply(J, family.collapse(potential).cov)
        J, b = J - multiply(absorbed, J), b - transform(absorbed, b)
        curvature = over_all(jnp.einsum("kfg,krs->frgs", J, one.weigh(cov + outer(s, s))))
        target = one.inputs.component_state.moment(b, s)
        if (block := one.inputs.component_state.block) is not None:
            falls = potential.scale * block.columns(potential.gram.tasks)
            target -= one.with_sources(falls - multiply(absorbed, falls))
        target = target.ravel()
        prior_curvature = (
            jnp.zeros(s.shape[1]) if prior_curvature is None else one.total(prior_curvature)
        )
        score_moment, count = one.score_moment()
        return cls(target, curvature.reshape(len(target), -1), score_moment, count, prior_curvature)

    def best(self, basis: Array, distribution: dist.Distribution | None) -> Array:
        """Return a better basis, under a zero-mean prior for its entries or none."""
        current, H = basis.ravel(), self.curvature
        # The ridge acts on the change alone. It holds the basis still along duplicated columns.
        ridge = _RIDGE * jnp.diagonal(H) + 1e-12
        H, target = H + jnp.diag(ridge), self.target + ridge * current
        if isinstance(distribution, dist.Laplace):
            return _soft_threshold(H, target, current, 1 / distribution.scale).reshape(basis.shape)
        H += 0 if distribution is None else jnp.eye(len(H)) / distribution.scale**2
        return lapack.solve_definite(H, target[:, None]).reshape(basis.shape)

    def rescale(self, basis: Array, distribution: dist.Distribution | None) -> Array:
        """Take a bounded natural-gradient step in a linear change of the sources."""
        identity, count = jnp.eye(basis.shape[1]), self.num_tasks + 1e-12
        pull = 0 * identity
        if distribution is not None:
            pull = (
                -basis.T @ jax.grad(lambda basis: distribution.log_prob(basis).sum())(basis) / count
            )
        gradient = (self.score_moment - self.num_tasks * identity) / count - pull
        if isinstance(distribution, dist.Laplace):
            gradient *= identity  # anything else would fill in the zeros
        gradient /= (
            1 + jnp.maximum(self.prior_curvature.max() / count, 1.0) + 4 * jnp.linalg.norm(pull)
        )
        return basis @ (identity + gradient / jnp.maximum(1.0, 2 * jnp.linalg.norm(gradient)))


def _soft_threshold(H: Array, target: Array, start: Array, rate: float) -> Array:
    """Sweep the lasso's coordinates (the thesis's Algorithm 2, with its zero case corrected)."""

    def update(step: Array, point: Array) -> Array:
        i = step % len(point)
        pull = target[i] - H[i] @ point + H[i, i] * point[i]
        return point.at[i].set(jnp.sign(pull) * jnp.maximum(jnp.abs(pull) - rate, 0.0) / H[i, i])

    return jax.lax.fori_loop(0, _SWEEPS * len(start), update, start)


def sparsest_rotation(basis: Array) -> Array:
    """Rotate each pair of columns to its least absolute sum. Normal sources are unchanged by it.

    Between the angles that zero an entry, that sum is concave, so only those need be tried.
    """

    def turn(basis: Array, pair: Array) -> tuple[Array, None]:
        points = basis[:, pair[0]] + 1j * basis[:, pair[1]]
        angles = jnp.append(0.0, (jnp.angle(points) + np.pi / 4) % (np.pi / 2) - np.pi / 4)
        turned = jnp.exp(-1j * angles)[:, None] * points
        costs = (jnp.abs(turned.real) + jnp.abs(turned.imag)).sum(axis=1)
        best = turned[jnp.argmin(costs.at[0].multiply(1 - 1e-12))]
        return basis.at[:, pair].set(jnp.stack([best.real, best.imag], axis=1)), None

    pairs = np.array(list(combinations(range(basis.shape[1]), 2)), dtype=int).reshape(-1, 2)
    return jax.lax.scan(turn, basis, jnp.asarray(pairs))[0]
