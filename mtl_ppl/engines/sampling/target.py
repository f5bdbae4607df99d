"""The posterior as SVI and NUTS see it: exact, and in coordinates where it is nearly N(0, I).

The shared sites are centred on EM's mode and whitened by the curvature there. A mixture's labels
are summed out. Under an exact likelihood, whatever is Gaussian is integrated out too, and drawn
back afterwards. The rest is whitened by absorbing EM's sites into the current prior. Those sites
only choose the coordinates: the density is the model's own, never a bound.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import analyse, unflatten
from mtl_ppl.core.draws import Sample, assemble, densities, density_width, draw_each, widths
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState, potential_of
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.gauge import Gauge
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import Draw, EStepInputs
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.potential import Gram, Potential
from mtl_ppl.kernels.sticks import unordered_log_density
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.sampled.posterior import SharedDraw
from mtl_ppl.priors.base import Values

# Positions are turned into draws so many at a time, so that one compilation serves any number.
CHUNK = 25


class Density(Protocol):
    """What NUTS and SVI's default guide need: a pytree whose positions are nearly N(0, I).

    A position is `num_shared` values, and then `width` for each task.
    """

    @property
    def num_shared(self) -> int: ...

    @property
    def num_tasks(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def size(self) -> int: ...

    def log_density(self, position: Array) -> Array: ...

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]: ...

    def draw(self, position: Array, key: Array) -> Any: ...


class Typical(NamedTuple):
    """Each component's average task at EM's mode, and how many tasks it stands for."""

    gram: Gram
    count: Float[Any, " components"]


class _Place(NamedTuple):
    """The model at one position."""

    evaluation: Evaluation
    e_step_inputs: list[EStepInputs]
    log_prior: Array  # of the whitened shared sites


class Target(NamedTuple):
    """A position is the whitened shared sites, then any whitened values per task."""

    joint: Joint
    observed: ObservedData
    state: VariationalState
    origin: Array | Floats
    root: Array | Floats
    log_det_root: Any
    gauge: Gauge | None = None  # if a rotation is held
    typical: Typical | None = None  # if there are atoms
    unordered: Any = False  # whether the sticks' prior is averaged over the atoms' orders

    @property
    def num_shared(self) -> int:
        return self.root.shape[1]

    @property
    def num_tasks(self) -> int:
        return self.joint.num_tasks

    @property
    def width(self) -> int:
        """The number of whitened values per task."""
        return _width.eval_shape(self).shape[0]

    @property
    def size(self) -> int:
        """The length of a position. If every site is fixed, one idle coordinate remains."""
        return max(1, self.num_shared + self.joint.num_tasks * self.width)

    def split(self, position: Array) -> tuple[Array, Array, Array]:
        """Return the shared values, those per task, and any idle one."""
        start, shape = self.num_shared, (self.joint.num_tasks, self.width)
        shared, standard_normal, idle = jnp.split(position, [start, start + shape[0] * shape[1]])
        return shared, standard_normal.reshape(shape), idle

    def log_density(self, position: Array) -> Array:
        shared, standard_normal, idle = self.split(position)
        once, per_task = self.terms(shared, standard_normal)
        return once + per_task.sum() + standard_log_density(idle)

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]:
        """Return the part of the log density that belongs to no task, and each task's part."""
        place = self._place(shared)
        once = place.log_prior
        if self.observed.rows is None:
            potential = component(place.e_step_inputs[0].potential)
            once += potential.log_at_zero(place.evaluation.shared.common)
        log_odds = self._log_odds(place, standard_normal)[0]
        return once, jax.nn.logsumexp(log_odds, axis=0) if len(log_odds) > 1 else log_odds[0]

    def draw(self, position: Array, key: Array) -> tuple[Sample, SharedDraw]:
        """Return everything at this position, with what was integrated out drawn back."""
        (shared, standard_normal, _), keys = self.split(position), jax.random.split(key, 3)
        place = self._place(shared)
        mixture, num_tasks = place.evaluation.shared.mixture, self.joint.num_tasks
        log_odds, local_stats, drawn = self._log_odds(place, standard_normal)
        if drawn is None:
            needed = widths(mixture, place.e_step_inputs)
            fresh = jax.random.normal(keys[0], (num_tasks, max(needed)[0]))
            whole = [jnp.hstack([standard_normal[:, :some], fresh[:, some:]]) for _, some in needed]
            drawn = draw_each(mixture, place.e_step_inputs, whole)
        if mixture.size == 1:
            log_odds = jnp.zeros_like(log_odds)  # so that they are never computed
        uniform = jax.random.uniform(keys[1], (num_tasks,))
        sample = assemble(
            self.joint, place.evaluation, drawn, log_odds, local_stats, uniform, keys[2]
        )
        return sample, SharedDraw.of(self.joint, place.evaluation, sample)

    def _place(self, shared: Array) -> _Place:
        vector = self.origin + self.root @ shared
        point = unflatten(vector, analyse(self.joint).free)
        atoms, log_jacobian = self._atoms(point)
        if self.gauge is not None:
            log_jacobian += self.gauge.log_jacobian(vector)
        evaluation = self.joint.evaluate({}, point | atoms)
        factorisation = Factorisation.pending(
            self.joint, evaluation.shared, self.observed, self.state
        )
        log_prior = self._log_prior(evaluation) + self.log_det_root + log_jacobian
        return _Place(evaluation, factorisation.e_step_inputs(evaluation.shared), log_prior)

    def _log_prior(self, evaluation: Evaluation) -> Array:
        sticks = analyse(self.joint).names("sticks")
        if not sticks:
            return evaluation.log_prior()
        averaged = evaluation.log_prior(without=sticks)
        for name in sticks:
            concentration = core_of(evaluation.distributions[name]).concentration0
            averaged += unordered_log_density(evaluation.unconstrained[name], concentration)
        return jnp.where(self.unordered, averaged, evaluation.log_prior())

    def _atoms(self, point: Values) -> tuple[Values, Any]:
        """Whiten the atoms given the other sites, and return them with the log Jacobian.

        The tasks pin down mean + factor · atom, a thin curved ridge that no fixed root follows.
        """
        if self.typical is None:
            return {}, 0.0
        mixture, common, params = self.joint.shared_at({}, point)

        def unwhiten(
            family: Structure, potential: Potential, count: Array, standard_normal: Array
        ) -> Any:
            A, h = family.source_potential(EStepInputs(potential, common))
            return unwhiten_gaussian(
                jnp.eye(len(standard_normal)) + count * A, count * h, standard_normal[None]
            )

        pooled = potential_of(self.joint, self.typical.gram, params), self.typical.count
        blocks = zip(mixture.families, mixture.split(pooled), strict=True)
        blocks_with_atoms = [(family, *own) for family, own in blocks if has_atoms(family)]
        atoms, log_jacobian = {}, jnp.zeros(())
        names = analyse(self.joint).names("integrated")
        for name, block in zip(names, blocks_with_atoms, strict=True):
            values, terms = over(unwhiten, *block, point[name])
            atoms[name], log_jacobian = values[:, 0], log_jacobian + terms.sum()
        return atoms, log_jacobian

    def _log_odds(
        self, place: _Place, standard_normal: Array
    ) -> tuple[Array, Array, list[Draw] | None]:
        shared, rows = place.evaluation.shared, self.observed.rows
        return densities(self.joint, shared, place.e_step_inputs, rows, standard_normal)


@jax.jit
def _width(target: Target) -> Array:
    place = target._replace(typical=None)._place(jnp.zeros(target.num_shared))
    mixture = place.evaluation.shared.mixture
    return jnp.zeros(density_width(mixture, place.e_step_inputs, target.observed.rows))


@jax.jit
def draws_at(target: Density, positions: Array, keys: Array) -> Any:
    return jax.lax.map(lambda given: target.draw(*given), (positions, keys))


def draw_all(target: Density, positions: Floats, rng: np.random.Generator) -> Any:
    """Return `draws_at` for a whole number of chunks, as NumPy arrays."""
    chunks = positions.reshape(-1, CHUNK, target.size)
    pieces = [in_double(draws_at, target, own, random_keys(rng, CHUNK)) for own in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
