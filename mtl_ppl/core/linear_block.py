"""The linear block: the shared sites φ that move only the tasks' means and the common terms.

With the variational parameters held, the objective is quadratic in φ once the coefficients are
integrated out. EM solves for φ, and its curvature gives the uncertainty of every estimate.

Each component is handled in coordinates for its means, and in the common coefficients. If its tasks
have one mean, the coordinates are that mean, which is short however many clusters there are. If
each task has its own, they are φ itself. There may be thousands of common coefficients, so no
matrix of them by themselves is made for a task or for a component, but only for the sum of all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import FreeSite, analyse, unflatten
from mtl_ppl.core.e_step import Factorisation
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.traced import Shared
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import component
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.kernels.linalg import covariance_root, multiply, transform
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.support.types import Values

_LEAST_WIDTH = 1e-9


class Sensitivity(NamedTuple):
    """The derivatives of each task's posterior mean."""

    to_coordinates: Float[Array, "tasks features coordinates"]
    to_common: Float[Array, "tasks features common"]


class Directions(NamedTuple):
    """How a component's means follow its coordinates."""

    mean: Float[Array, "tasks features coordinates"] | None  # None if they are the one mean
    jacobian: Float[Array, "coordinates linear"]  # of the coordinates in φ

    @classmethod
    def of(cls, of_mean: Array) -> "Directions":
        """Choose the coordinates, given the Jacobian of the means in φ."""
        if of_mean.ndim == 3:
            return cls(of_mean, jnp.eye(of_mean.shape[-1]))
        return cls(None, of_mean)

    def columns(self, inputs: EStepInputs) -> Float[Array, "tasks features coordinates"]:
        """Return how much each task's slope falls along each coordinate, but for its scale."""
        square = inputs.potential.gram.tasks.square
        return square if self.mean is None else multiply(square, self.mean)

    def total(self, component_state: ComponentState, per_task: Array) -> Array:
        """Carry derivatives in each task's mean (second axis) to the coordinates, and add up."""
        if self.mean is None:
            return component_state.total(per_task)
        return over_all(jnp.tensordot(self.mean, component_state.weigh(per_task), ((0, 1), (0, 1))))

    def sensitivity(self, family: Family, absorbed: PyTree, inputs: EStepInputs) -> Sensitivity:
        """Return how each task's posterior mean follows the coordinates and the common terms."""
        columns = self.columns(inputs)
        _, num_features, size = columns.shape
        both = jnp.concatenate([columns, _cross(inputs)], axis=2)
        falls = inputs.potential.scale * family.covary(absorbed, inputs, both)
        moved = jnp.eye(num_features) if self.mean is None else self.mean
        to_coordinates, to_common = moved - falls[:, :, :size], -falls[:, :, size:]
        if (through_atom := family.atom_sensitivity(absorbed, inputs)) is not None:
            to_common -= through_atom[:, :, num_features:]
            if self.mean is None:
                to_coordinates -= through_atom[:, :, :num_features]
        return Sensitivity(to_coordinates, to_common)


class Linearised(NamedTuple):
    """The model around one value of φ."""

    shared: Shared
    of_means: list[Array]  # per stack of components, the Jacobian of its means
    of_common: Array
    slope: Array  # of the log prior
    hessian: Array

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        sites: tuple[FreeSite, ...],
        point: Array,
        widths: Values | None,
    ) -> "Linearised":
        """Linearise at φ = `point`. `widths` is as in `log_prior_bound`.

        If it is None, only random effects have a prior, as under maximum likelihood.
        """

        def log_prior(point: Array) -> tuple[Array, tuple[list[Array], Array]]:
            if widths is None and not analyse(joint).sites("effect"):
                total, shared = jnp.zeros(()), joint.shared_at(values, unflatten(point, sites))
            else:
                evaluation = joint.evaluate(values, unflatten(point, sites))
                total, shared = log_prior_bound(joint, evaluation, widths), evaluation.shared
            return total, ([family.mean for family in shared.mixture.families], shared.common)

        first_order = jax.grad(log_prior, has_aux=True)
        (hessian, (of_means, of_common)), (slope, _) = jax.jacfwd(
            lambda point: (first_order(point),) * 2, has_aux=True
        )(point)
        shared = joint.shared_at(values, unflatten(point, sites))
        return cls(shared, of_means, of_common, slope, hessian)

    def map(
        self,
        factorisation: Factorisation,
        function: Callable[..., PyTree],
        *per_stack: Sequence[PyTree],
    ) -> list[PyTree]:
        """Call `function(directions, family, absorbed, inputs, ...)` for each component."""

        def call(
            family: Family, absorbed: PyTree, inputs: EStepInputs, of_mean: Array, *more: PyTree
        ) -> PyTree:
            return function(Directions.of(of_mean), family, absorbed, inputs, *more)

        return factorisation.map(self.shared, call, self.of_means, *per_stack)

    def solve(self, factorisation: Factorisation) -> Array:
        """Return the step to the best φ."""
        gradient, precision = self.quadratic(factorisation)
        root = covariance_root(precision)
        return root @ (root.T @ gradient)

    def curvature_in_means(self, factorisation: Factorisation, weights: Array) -> Array:
        """Return the curvature that tasks of these weights, per component, give the means alone.

        Components with atoms are left out, since their tasks do not count one by one.
        """
        mixture, total = self.shared.mixture, jnp.zeros_like(self.hessian)
        pairs = zip(factorisation.component_states, mixture.split(weights), strict=True)
        states = [state._replace(responsibilities=own) for state, own in pairs]
        stacks = self.map(factorisation._replace(component_states=states), _component_terms)
        for family, stack in zip(mixture.families, stacks, strict=True):
            if not has_atoms(family):
                total += _carried(stack.curvature @ stack.jacobian, stack.jacobian)
        return total

    def quadratic(self, factorisation: Factorisation) -> tuple[Array, Array]:
        """Return the objective's gradient and curvature in φ."""
        stacks = self.map(factorisation, _component_terms)
        gradient, precision = self.slope, -self.hessian
        for stack in stacks:
            gradient += jnp.tensordot(stack.gradient, stack.jacobian, 2)
            precision += _carried(stack.curvature @ stack.jacobian, stack.jacobian)
        if not len(common := self.shared.common):
            return gradient, precision

        # What the rows say of the common coefficients alone is kept only in total.
        potential, E = component(factorisation.potential), self.of_common
        rest = potential.gram.total[-len(common) - 1 : -1, -len(common) - 1 :]
        slope, curvature, mixed = -rest @ jnp.append(common, -1.0), rest[:, :-1], jnp.zeros(())
        for stack, inputs in zip(stacks, factorisation.e_step_inputs(self.shared), strict=True):
            slope += stack.common.gradient.sum(axis=0)
            mixed += _carried(stack.common.curvature, stack.jacobian)
            curvature -= _contract(_cross(inputs), stack.common.falls)
        # The mixed derivatives count once on each side of the diagonal.
        of_common = potential.scale * E.T @ (curvature @ E + 2 * mixed)
        return gradient + potential.scale * slope @ E, precision + (of_common + of_common.T) / 2


class _CommonTerms(NamedTuple):
    """A component's terms that involve the common coefficients, over the potential's scale."""

    gradient: Float[Array, " common"]
    curvature: Float[Array, "coordinates common"]
    # How much each task's posterior mean falls along each of them, times the task's weight.
    falls: Float[Array, "tasks features common"]


class _ComponentTerms(NamedTuple):
    """A component's terms of the gradient and the curvature."""

    gradient: Float[Array, " coordinates"]
    curvature: Float[Array, "coordinates coordinates"]
    jacobian: Float[Array, "coordinates linear"]
    common: _CommonTerms | None  # None if there are no common coefficients


def _component_terms(
    directions: Directions, family: Family, absorbed: PyTree, inputs: EStepInputs
) -> _ComponentTerms:
    state, scale = inputs.component_state, inputs.potential.scale
    columns, cross = directions.columns(inputs), _cross(inputs)
    total = partial(directions.total, state)
    mean = family.posterior_mean(absorbed, inputs)
    common = None
    if cross.size:
        falls = scale * family.covary(absorbed, inputs, cross)
        common = _CommonTerms(
            gradient=-state.total(transform(cross.mT, mean)),
            curvature=total(cross) - state.contract(columns, falls),
            falls=state.weigh(falls),
        )
    if directions.mean is None:
        curvature = total(columns) - scale * family.explained(absorbed, inputs, columns)
    else:  # There may be hundreds of coordinates, so this takes one product over all the tasks.
        curvature = total(_remaining(directions.mean, family, absorbed, inputs))
    return _ComponentTerms(
        gradient=total(inputs.potential.slope(mean, inputs.common)),
        curvature=scale * curvature,
        jacobian=directions.jacobian,
        common=common,
    )


def _remaining(
    of_mean: Array, family: Family, absorbed: PyTree, inputs: EStepInputs
) -> Float[Array, "tasks features coordinates"]:
    """Return `Directions.columns`, less what the tasks' coefficients make up for."""
    square, scale = inputs.potential.gram.tasks.square, inputs.potential.scale

    def remaining(columns: Array) -> Array:
        return columns - scale * multiply(square, family.covary(absorbed, inputs, columns))

    if family.traits.coupled:
        return remaining(multiply(square, of_mean))
    return multiply(remaining(square), of_mean)


def _carried(
    values: Float[Array, "components coordinates n"],
    jacobian: Float[Array, "components coordinates linear"],
) -> Float[Array, "n linear"]:
    """Carry derivatives in the components' coordinates to φ, and add up."""
    return jnp.tensordot(values, jacobian, ((0, 1), (0, 1)))


def _cross(inputs: EStepInputs) -> Float[Array, "*components tasks features common"]:
    return inputs.potential.gram.tasks.cross[..., :-1]


def _contract(
    left: Float[Array, "#components tasks features common"],
    right: Float[Array, "components tasks features common"],
) -> Float[Array, "common common"]:
    """Return the sum of leftᵀ right over the components and all the tasks, as one product."""
    if len(left) == 1:
        return over_all(jnp.einsum("kfa,kfb->ab", left[0], right.sum(axis=0)))
    return over_all(jnp.einsum("ckfa,ckfb->ab", left, right))


def log_prior_bound(joint: Joint, evaluation: Evaluation, widths: Values | None) -> Array:
    """Return the log prior, with each Laplace site's replaced by a parabola below it.

    The two touch at `widths` scales from the kink. Under a normal posterior, the bound is highest
    when each width is the root mean square of that distance (Girolami 2001). With None for
    `widths`, only random effects count.
    """
    if widths is None:
        return sum(
            (evaluation.log_priors[x] for x in analyse(joint).names("effect")), jnp.zeros(())
        )
    total = evaluation.log_prior(analyse(joint).names("integrated") + tuple(widths))
    for name, width in widths.items():
        scale, width = core_of(evaluation.distributions[name]).scale, jnp.abs(width) + _LEAST_WIDTH
        total -= (jnp.log(2 * scale) + (width + offset(evaluation, name) ** 2 / width) / 2).sum()
    return total


def offset(evaluation: Evaluation, name: str) -> Array:
    """Return how many scales above its kink a Laplace site lies."""
    distribution = core_of(evaluation.distributions[name])
    return (evaluation.values[name] - distribution.loc) / distribution.scale


def widths_at(evaluation: Evaluation, names: tuple[str, ...]) -> Values:
    """Return how many scales from its kink each of these Laplace sites lies."""
    return {name: jnp.abs(offset(evaluation, name)) for name in names}
