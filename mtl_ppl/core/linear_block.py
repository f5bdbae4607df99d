"""The linear block: the shared sites φ that move only the tasks' means and the common terms.

With the variational parameters held, the objective is quadratic in φ once the coefficients are
integrated out. EM solves for φ, and its curvature gives the uncertainty of every estimate.

A component whose tasks have one mean is handled in γ = [mean, common], which is short however
many clusters there are. A component with a mean per task is handled in φ itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import FreeSite, analyse, unflatten
from mtl_ppl.core.e_step import Factorisation
from mtl_ppl.core.joint import Evaluation, Joint, Shared
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.kernels.linalg import covariance_root, multiply, transform
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.support.types import Values

_LEAST_WIDTH = 1e-9


class Directions(NamedTuple):
    """How a component's means and the common coefficients follow its coordinates."""

    mean: Float[Array, "tasks features coordinates"] | None  # None if these are γ
    common: Float[Array, "common coordinates"]
    jacobian: Float[Array, "coordinates linear"]  # of the coordinates in φ

    @classmethod
    def of(cls, of_mean: Array, of_common: Array) -> "Directions":
        """Choose the coordinates, given the Jacobians in φ."""
        if of_mean.ndim == 3:
            return cls(of_mean, of_common, jnp.eye(of_mean.shape[-1]))
        jacobian = jnp.vstack([of_mean, of_common])
        return cls(None, jnp.eye(len(of_common), len(jacobian), len(of_mean)), jacobian)

    def columns(self, inputs: EStepInputs) -> Float[Array, "tasks features coordinates"]:
        """Return how much each task's slope falls along each coordinate, but for its scale."""
        square, cross = inputs.potential.gram.tasks.square, inputs.potential.gram.tasks.cross
        if self.mean is None:
            return jnp.concatenate([square, cross[:, :, :-1]], axis=2)
        return multiply(square, self.mean) + cross[:, :, :-1] @ self.common

    def total(self, component_state: ComponentState, per_task: Array) -> Array:
        """Carry derivatives in each task's mean (second axis) to the coordinates, and add up."""
        if self.mean is not None:
            return over_all(
                jnp.tensordot(self.mean, component_state.weigh(per_task), ((0, 1), (0, 1)))
            )
        padding = [(0, len(self.common))] + [(0, 0)] * (per_task.ndim - 2)
        return jnp.pad(component_state.total(per_task), padding)

    def sensitivity(self, family: Family, absorbed: PyTree, inputs: EStepInputs) -> Array:
        """Return the derivative of each task's posterior mean in the coordinates."""
        columns = self.columns(inputs)
        moved = jnp.eye(columns.shape[1], columns.shape[2]) if self.mean is None else self.mean
        moved -= inputs.potential.scale * family.covary(absorbed, inputs, columns)
        if (atom_sensitivity := family.atom_sensitivity(absorbed, inputs)) is not None:
            moved -= (
                atom_sensitivity
                if self.mean is None
                else atom_sensitivity[:, :, columns.shape[1] :] @ self.common
            )
        return moved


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
        """Linearise at φ = `point`. `widths` is None under maximum likelihood; see `_smooth`."""

        def log_prior(point: Array) -> tuple[Array, tuple[list[Array], Array]]:
            if widths is None:
                total, shared = jnp.zeros(()), joint.shared_at(values, unflatten(point, sites))
            else:
                evaluation = joint.evaluate(values, unflatten(point, sites))
                total, shared = _smooth(joint, evaluation, widths), evaluation.shared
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
            return function(Directions.of(of_mean, self.of_common), family, absorbed, inputs, *more)

        return factorisation.map(self.shared, call, self.of_means, *per_stack)

    def solve(self, factorisation: Factorisation) -> tuple[Array, Array]:
        """Return the step to the best φ, and a root of its covariance."""
        gradient, precision = self.quadratic(factorisation)
        root = covariance_root(precision)
        return root @ (root.T @ gradient), root

    def quadratic(self, factorisation: Factorisation) -> tuple[Array, Array]:
        """Return the objective's gradient and curvature in φ."""
        mixture, common = self.shared.mixture, self.shared.common
        gradient, precision = mixture.join(self.map(factorisation, _quadratic))
        # What the rows say of the common coefficients alone is kept only in total.
        total, scale = factorisation.potential.gram.total, factorisation.potential.scale
        rest = scale[0] * total.sum(axis=0)[-len(common) - 1 : -1, -len(common) - 1 :]
        gradient = gradient.sum(axis=0) - self.of_common.T @ rest @ jnp.append(common, -1.0)
        precision = precision.sum(axis=0) + self.of_common.T @ rest[:, :-1] @ self.of_common
        return gradient + self.slope, precision - self.hessian


def _quadratic(
    directions: Directions, family: Family, absorbed: PyTree, inputs: EStepInputs
) -> tuple[Array, Array]:
    """Return a component's contribution to the gradient and the curvature in φ."""
    gram, scale = inputs.potential.gram, inputs.potential.scale
    E, jacobian = directions.common, directions.jacobian
    total = partial(directions.total, inputs.component_state)
    cross, columns = gram.tasks.cross[:, :, :-1], directions.columns(inputs)
    mean = family.posterior_mean(absorbed, inputs)
    gradient = total(inputs.potential.slope(mean, inputs.common))
    gradient -= scale * inputs.component_state.total(transform(cross.mT, mean)) @ E
    curvature = total(columns) + E.T @ total(cross).T
    explained = family.explained(absorbed, inputs, columns)
    return gradient @ jacobian, scale * jacobian.T @ (curvature - scale * explained) @ jacobian


def _smooth(joint: Joint, evaluation: Evaluation, widths: Values) -> Array:
    """Return the log prior, with each Laplace site's replaced by a normal one below it.

    The two touch at `widths` scales from the kink, so solving, and then moving the widths to the
    solution, never lowers the objective. This is iteratively reweighted least squares.
    """
    total = evaluation.log_prior(analyse(joint).names("integrated") + tuple(widths))
    for name, width in widths.items():
        distribution = core_of(evaluation.distributions[name])
        sd = distribution.scale * jnp.sqrt(jnp.abs(width) + _LEAST_WIDTH)
        total += dist.Normal(distribution.loc, sd).log_prob(evaluation.values[name]).sum()
    return total


def widths_at(evaluation: Evaluation, names: tuple[str, ...]) -> Values:
    """Return how many scales from its kink each of these Laplace sites lies."""
    distributions = {name: core_of(evaluation.distributions[name]) for name in names}
    return {
        n: jnp.abs(evaluation.values[n] - distribution.loc) / distribution.scale
        for n, distribution in distributions.items()
    }
