"""What SVI and NUTS work on: the exact posterior, in coordinates where it is nearly N(0, I).

- The shared sites are centred on EM's mode and whitened by the curvature there.
- A mixture's labels are summed out, unless it has a Dirichlet process and the sampler is NUTS.
- Under an exact likelihood, whatever is Gaussian is integrated out too, and drawn afterwards.
- What remains of each task is whitened by its approximate posterior, which is the prior at the
  current shared sites times the Gaussian sites that EM fitted to the task's rows.

The Gaussian sites only choose the coordinates. The density is the model's own, never a bound.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse, flatten, size_of, unflatten
from mtl_ppl.core.draws import Sample, assemble, densities, density_width, draw_each, pick, widths
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState, potential_of
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.effects import BlockMap
from mtl_ppl.engines.sampling.mean_scales import ScaledSlopes, moved
from mtl_ppl.engines.sampling.partition import Labels, draw_sticks, processes_of, without_sticks
from mtl_ppl.engines.sampling.rotations import RotationJacobian
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import Draw, EStepInputs
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.potential import Gram, Potential
from mtl_ppl.kernels.reallocation import memberships
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.sampled.posterior import SharedDraw
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

# Compiled code handles this many draws per call, so that one compilation serves any number.
DRAWS_PER_CALL = 25


class Density(Protocol):
    """What NUTS and SVI's default guide need: a pytree with a nearly standard normal density.

    A position is a vector of `num_shared` values, then `width` values for each task, and last
    `num_further` values that belong to no task, but are too many to count as shared.
    """

    @property
    def num_shared(self) -> int: ...

    @property
    def num_tasks(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def num_further(self) -> int: ...

    @property
    def size(self) -> int:
        """The length of a position."""

    @property
    def is_coupled(self) -> bool:
        """Whether a task's term depends on other tasks' values."""

    def log_density(self, position: Array) -> Array: ...

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]:
        """Return the term of the log density that belongs to no task, and each task's term.

        `shared` has the shared values and then the further ones.
        """

    def draw(self, position: Array, key: Array) -> PyTree:
        """Return the model's unknowns at this position."""


def split_position(density: Density, position: Array) -> tuple[Array, Array]:
    """Return the arguments of `Density.terms`."""
    start, shape = density.num_shared, (density.num_tasks, density.width)
    end = start + shape[0] * shape[1]
    shared = position[:start]
    if density.num_further:
        shared = jnp.concatenate([shared, position[end:]])
    return shared, position[start:end].reshape(shape)


class AverageTask(NamedTuple):
    """The average task of each component at EM's mode, and how many tasks the component holds."""

    gram: Gram
    num_tasks: Float[AnyArray, " components"]

    @classmethod
    def of(cls, gram: Gram, responsibilities: AnyArray | None) -> "AverageTask":
        """Average one component's Gram form, in NumPy or in traced code."""
        shares: AnyArray = np.ones(gram.tasks.square.shape[:2])
        if responsibilities is not None:
            shares = responsibilities.clip(0)
        count = shares.sum(axis=1)
        weights = shares / (count[:, None] + 1e-300)

        def average(x: AnyArray) -> AnyArray:
            return (weights @ x.reshape(x.shape[1], -1)).reshape(len(weights), 1, *x.shape[2:])

        return cls(gram._replace(tasks=jax.tree.map(average, gram.tasks)), count)


class Adjustment(NamedTuple):
    """An affine map of the unconstrained shared sites, which is applied to the draws alone.

    A task's sampling weight is a power of its marginal likelihood, which a sampler cannot take. So
    the tasks are sampled with equal weights, and the draws are moved to the centre and the sandwich
    covariance that EM finds with the weights.
    """

    offset: Float[AnyArray, " sites"]
    matrix: Float[AnyArray, "sites sites"]


class ModelAtPosition(NamedTuple):
    """The model at one value of the shared coordinates."""

    evaluation: Evaluation
    e_step_inputs: list[EStepInputs]
    log_prior: Array  # of the shared coordinates, Jacobians included


class Target(NamedTuple):
    """The `Density` of a multi-task model.

    The unconstrained shared sites are `origin + root @ shared`, where `shared` is the first
    `num_shared` values of a position, once any `scaled_slopes` have moved them.
    """

    joint: Joint
    observed: ObservedData
    state: VariationalState
    origin: AnyArray
    root: AnyArray
    log_det_root: Array | float
    rotation_jacobian: RotationJacobian | None = None  # if any rotation is fixed
    average_task: AverageTask | None = None  # if the prior has atoms, which it helps to whiten
    labels: Labels | None = None  # or else the density is given these; see `partition`
    adjustment: Adjustment | None = None  # if the rows have sampling weights
    scaled_slopes: tuple[ScaledSlopes, ...] = ()  # one for each mean that has a learned scale
    block_map: BlockMap | None = None  # if the prior has random effects

    @property
    def tasks(self) -> "Target":
        return self

    def with_tasks(self, tasks: "Target") -> "Target":
        return tasks

    def tasks_at(self, position: Array) -> "Target":
        return self

    @property
    def holds_labels(self) -> bool:
        return self.labels is not None

    @property
    def num_shared(self) -> int:
        return self.root.shape[1]

    @property
    def num_normal(self) -> int:
        """How many of the last shared coordinates are exactly normal, whatever the others are."""
        analysis = analyse(self.joint)
        if self.observed.rows is not None:
            return 0
        if self.holds_labels:
            return size_of(analysis.sites("integrated"))
        is_normal = analysis.exact and analysis.components == 1 and not analysis.sites("kinked")
        size = size_of(analysis.sites("solvable"))
        # NUTS needs something to move.
        return size if self.block_map is not None and is_normal and size < self.num_shared else 0

    def with_fresh_normals(self, shared: Array, key: Array) -> Array:
        """Draw those coordinates, which are standard normal once their origin is added."""
        first = self.num_shared - self.num_normal
        noise = jax.random.normal(key, (self.num_normal,))
        return shared.at[first:].set(noise - jnp.dot(self.origin, self.root[:, first:]))

    @property
    def num_tasks(self) -> int:
        return self.joint.num_tasks

    @property
    def width(self) -> int:
        """The number of coordinates per task."""
        return _zeros_of_width.eval_shape(self).shape[0]

    @property
    def num_further(self) -> int:
        return 0

    @property
    def is_coupled(self) -> bool:
        return analyse(self.joint).coupled

    @property
    def size(self) -> int:
        """The length of a position. With nothing to sample it is 1, since a sampler needs one."""
        return max(1, self.num_shared + self.num_tasks * self.width)

    def unwhitened(self) -> "Target":
        """Return the same density around zero in unconstrained space, with axes of unit length."""
        axes = np.linalg.qr(self.root).Q
        origin = np.asarray(self.origin)
        return self._replace(
            origin=origin - axes @ (origin @ axes), root=axes, log_det_root=np.float64(0)
        )

    def sites_along(self, change: Floats) -> list[str]:
        """Name the sites that this change of the shared coordinates moves most, in their sds.

        Where there is no gradient to give a change, name those whose origin is most extreme.
        """
        root = np.asarray(self.root)
        sizes = np.abs(root @ change) / (np.linalg.norm(root, axis=1) + 1e-300)
        if not sizes.sum() > 0:
            sizes = np.abs(self.origin)
        by_site = unflatten(sizes, analyse(self.joint).free)
        return [name for name, own in by_site.items() if 2 * own.max(initial=0) > sizes.max()]

    def _split(self, position: Array) -> tuple[Array, Array, Array]:
        """Return the shared coordinates, those of the tasks, and the unused one if there is one."""
        width = self.width
        edges = [self.num_shared, self.num_shared + self.num_tasks * width]
        shared, standard_normal, unused = jnp.split(position, edges)
        return shared, standard_normal.reshape(self.num_tasks, width), unused

    def log_density(self, position: Array) -> Array:
        shared, standard_normal, unused = self._split(position)
        shared_term, task_terms = self.terms(shared, standard_normal)
        return shared_term + task_terms.sum() + standard_log_density(unused)

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]:
        """Return the term of the log density that belongs to no task, and each task's term."""
        model = self.model_at(shared)
        shared_term = model.log_prior
        if self.observed.rows is None:
            potential = component(model.e_step_inputs[0].potential)
            shared_term += potential.log_at_zero(model.evaluation.shared.common)
        return shared_term, self.task_terms(model, standard_normal)

    def task_terms(self, model: ModelAtPosition, standard_normal: Array) -> Array:
        log_odds, _, _ = self.task_densities(model, standard_normal)
        if self.labels is not None:
            return pick(memberships(jnp.asarray(self.labels), len(log_odds)), log_odds)
        return jax.nn.logsumexp(log_odds, axis=0) if len(log_odds) > 1 else log_odds[0]

    def draw(self, position: Array, key: Array) -> tuple[Sample, SharedDraw]:
        """Return every unknown at this position. Those that were integrated out are drawn."""
        shared, standard_normal, _ = self._split(position)
        normal_key, label_key, likelihood_key, sticks_key = jax.random.split(key, 4)
        model = self.model_at(shared, self.adjustment, sticks_key)
        mixture = model.evaluation.shared.mixture
        log_odds, local_stats, drawn = self.task_densities(model, standard_normal)
        if drawn is None:
            stack_widths = widths(mixture, model.e_step_inputs)
            widest = max(total for total, _ in stack_widths)
            fresh = jax.random.normal(normal_key, (self.num_tasks, widest))
            completed = [
                jnp.hstack([standard_normal[:, :non_gaussian], fresh[:, non_gaussian:]])
                for _, non_gaussian in stack_widths
            ]
            drawn = draw_each(mixture, model.e_step_inputs, completed)
        if mixture.size == 1:
            # There is no label to choose, and this lets the compiler drop the densities.
            log_odds = jnp.zeros_like(log_odds)
        uniform = jax.random.uniform(label_key, (self.num_tasks,))
        sample = assemble(
            self.joint, model.evaluation, drawn, log_odds, local_stats, uniform, likelihood_key
        )
        return sample, SharedDraw.of(self.joint, model.evaluation, sample)

    def model_at(
        self, shared: Array, adjustment: Adjustment | None = None, sticks_key: Array | None = None
    ) -> ModelAtPosition:
        """Return the model. With labels its sticks are integrated out, or drawn if given a key."""
        vector, of_slopes = moved(self.scaled_slopes, jnp.dot(self.root, shared) + self.origin)
        free, of_block = analyse(self.joint).free, jnp.zeros(())
        if self.block_map is not None:
            point = unflatten(vector, free)
            block, of_block = self.block_map.unwhiten(self.joint, self.observed, self.state, point)
            vector = flatten(point | block, free)
        if adjustment is not None:
            vector = jnp.dot(adjustment.matrix, vector) + adjustment.offset
        unconstrained = unflatten(vector, free)
        if self.labels is None:
            atoms, log_jacobian = self._unwhiten_atoms(unconstrained)
        else:
            atoms, log_jacobian = self._given_labels(self.labels, unconstrained, sticks_key)
        if self.rotation_jacobian is not None:
            log_jacobian += self.rotation_jacobian.log_jacobian(vector)
        evaluation = self.joint.evaluate({}, unconstrained | atoms)
        if self.labels is not None and sticks_key is None:
            evaluation = without_sticks(self.joint, evaluation, self.labels)
        log_prior = evaluation.log_prior() + self.log_det_root + of_slopes + of_block + log_jacobian
        return ModelAtPosition(evaluation, self._e_step_inputs(evaluation), log_prior)

    def _e_step_inputs(self, evaluation: Evaluation) -> list[EStepInputs]:
        shared = evaluation.shared
        pending = Factorisation.pending(self.joint, shared, self.observed, self.state)
        return pending.e_step_inputs(shared)

    def _given_labels(
        self, labels: Labels, unconstrained: Values, sticks_key: Array | None
    ) -> tuple[Values, Array]:
        """Return the atoms, the sticks if there is a key to draw them, and the log Jacobian."""
        evaluation = self.joint.evaluate({}, unconstrained)
        mixture, inputs = evaluation.shared.mixture, self._e_step_inputs(evaluation)
        values, log_jacobian = {}, jnp.zeros(())
        for process in processes_of(self.joint, mixture):
            pooled = process.potentials(mixture, inputs).pooled(process.members(labels))
            values[process.atoms], each = unwhiten_gaussian(*pooled, unconstrained[process.atoms])
            log_jacobian += each.sum()
        if sticks_key is not None:
            values |= draw_sticks(self.joint, evaluation, labels, sticks_key)
        return values, log_jacobian

    def _unwhiten_atoms(self, unconstrained: Values) -> tuple[Values, Array | float]:
        """Return the atoms that their whitened coordinates stand for, and the log Jacobian.

        The data determine mean + factor · atom closely, so the posterior is a thin curved ridge
        that no fixed `root` can follow. The atoms are instead whitened given the other sites.
        """
        if self.average_task is None:
            return {}, 0.0
        shared = self.joint.shared_at({}, unconstrained)

        def unwhiten(
            family: Structure, potential: Potential, count: Array, standard_normal: Array
        ) -> tuple[Array, Array]:
            A, h = family.source_potential(EStepInputs(potential, shared.common))
            precision = jnp.eye(len(standard_normal)) + count * A
            return unwhiten_gaussian(precision, count * h, standard_normal[None])

        potential = potential_of(self.joint, self.average_task.gram, shared.params)
        average_tasks = shared.mixture.split((potential, self.average_task.num_tasks))
        stacks = [
            (family, average_task)
            for family, average_task in zip(shared.mixture.families, average_tasks, strict=True)
            if has_atoms(family)
        ]
        atoms = {}
        log_jacobian = jnp.zeros(())
        names = analyse(self.joint).names("integrated")
        for name, (family, (potential, count)) in zip(names, stacks, strict=True):
            values, log_jacobians = over(unwhiten, family, potential, count, unconstrained[name])
            atoms[name] = values[:, 0]
            log_jacobian += log_jacobians.sum()
        return atoms, log_jacobian

    def task_densities(
        self, model: ModelAtPosition, standard_normal: Array
    ) -> tuple[Array, Array, list[Draw] | None]:
        shared = model.evaluation.shared
        return densities(
            self.joint, shared, model.e_step_inputs, self.observed.rows, standard_normal
        )


@jit
def _zeros_of_width(target: Target) -> Array:
    """Return a vector of length `target.width`. It is only traced, for its shape, and never run."""
    plain = target._replace(average_task=None, labels=None, block_map=None)
    model = plain.model_at(jnp.zeros(target.num_shared))
    mixture = model.evaluation.shared.mixture
    return jnp.zeros(density_width(mixture, model.e_step_inputs, target.observed.rows))


@jit
def draws_at(target: Density, positions: Array, keys: Array) -> PyTree:
    """Return `target.draw` at each position, stacked along a first axis."""
    return jax.lax.map(lambda position_and_key: target.draw(*position_and_key), (positions, keys))


def draw_all(target: Density, positions: Floats, rng: np.random.Generator) -> PyTree:
    """Return `draws_at` as NumPy arrays, for any multiple of `DRAWS_PER_CALL` positions."""
    pieces = [
        in_double(draws_at, target, piece, random_keys(rng, DRAWS_PER_CALL))
        for piece in positions.reshape(-1, DRAWS_PER_CALL, target.size)
    ]
    return joined(pieces)


def joined(pieces: list[PyTree]) -> PyTree:
    """Concatenate trees of NumPy arrays along their first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
