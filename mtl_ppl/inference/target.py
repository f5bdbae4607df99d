"""The posterior as SVI and NUTS see it: exact, and in coordinates where it is nearly N(0, I).

The shared sites are centred on EM's mode and whitened by the curvature there. Under an exact
likelihood the coefficients are integrated out, and drawn back afterwards. Otherwise they are
whitened by absorbing EM's sites into the current prior. Those sites only choose the
coordinates: the density is the model's own, never a bound.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import Rows
from mtl_ppl.inference import flat
from mtl_ppl.inference.em import EM, find_mode
from mtl_ppl.inference.engine import Problem
from mtl_ppl.joint import Evaluation, Joint, Shared
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.kernels.rows import predictor
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.sampled import SampledPosterior
from mtl_ppl.prior import Values


class Target(NamedTuple):
    """A position is the whitened shared sites, then any whitened coefficients."""

    joint: Joint
    gram: Gram
    rows: Rows | None
    origin: Array | Floats
    root: Array | Floats
    log_det_root: Array

    @classmethod
    def around_mode(cls, problem: Problem, progress: bool | None) -> "Target":
        # The mode only sets coordinates, so it need not be polished.
        settings = EM(max_steps=200, tolerance=1e-8)
        values, gram, _ = find_mode(settings, problem, progress and None)
        sites = problem.joint.outline().free
        joint, gram = jax.device_put((problem.joint, gram))
        origin = np.asarray(flat.to_point(sites, joint, values))
        gradient = partial(flat.collapsed_gradient, sites, True, joint, {}, gram)
        root = flat.curvature_root(gradient, origin)
        return jax.device_put(
            cls(joint, gram, problem.rows, origin, root, np.linalg.slogdet(root)[1])
        )

    @property
    def size(self) -> int:
        """The length of a position. If every site is fixed, one idle coordinate remains."""
        per_task = 0 if self.rows is None else self.joint.outline().rank
        return max(1, len(self.origin) + self.joint.num_tasks * per_task)

    def log_density(self, position: Array) -> Array:
        evaluation, rest = self._split(position)
        (family, common, params), likelihood = evaluation.shared, self.joint.likelihood
        potential = likelihood.potential(self.gram, params)
        total = evaluation.log_prior + self.log_det_root
        if self.rows is None:
            return total + family.log_normaliser(potential, common) + _standard(rest)
        white, idle = jnp.split(rest, [self.joint.num_tasks * family.rank])
        coef, log_prior = family.unwhiten(
            potential, common, white.reshape(self._shape(family.rank))
        )
        law = likelihood.distribution(predictor(self.rows, coef, common), params)
        log_likelihood = (self.rows.weights * law.log_prob(self.rows.y)).sum()
        return total + log_prior + log_likelihood + _standard(idle)

    def posterior(self, positions: Floats, key: Array, seed: int) -> SampledPosterior:
        """Turn positions, chains by draws, into a posterior."""
        shared, reported, coef = in_double(_draws, self, positions.reshape(-1, self.size), key)
        units = jax.tree.map(np.asarray, self.joint.units)
        coef = np.ascontiguousarray(coef.swapaxes(0, 1))
        return SampledPosterior(
            self.joint.likelihood, units, shared, reported, coef, len(positions), seed
        )

    def _shape(self, rank: int) -> tuple[int, int]:
        return self.joint.num_tasks, rank

    def _split(self, position: Array) -> tuple[Evaluation, Array]:
        shared, rest = jnp.split(position, [len(self.origin)])
        sites = self.joint.outline().free
        return self.joint.evaluate(
            {}, flat.unflatten(self.origin + self.root @ shared, sites)
        ), rest


def _standard(values: Array) -> Array:
    return dist.Normal().log_prob(values).sum()


@jax.jit
def _draws(target: Target, positions: Array, key: Array) -> tuple[Shared, Values, Array]:
    def draw(given: tuple[Array, Array]) -> tuple[Shared, Values, Array]:
        evaluation, rest = target._split(given[0])
        family, common, params = evaluation.shared
        shape = target._shape(family.rank)
        if target.rows is None:
            white = jax.random.normal(given[1], shape)
        else:
            white = rest[: shape[0] * shape[1]].reshape(shape)
        potential = target.joint.likelihood.potential(target.gram, params)
        return evaluation.shared, evaluation.reported, family.unwhiten(potential, common, white)[0]

    return jax.lax.map(draw, (positions, jax.random.split(key, len(positions))))
