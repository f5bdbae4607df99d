"""The fallback family: a Gaussian structure given some values per task, z, that have any density.

z holds a prior's local sites in unconstrained space, or the coefficients themselves if their
distribution is of no recognised kind. Each task has a variational posterior q, under which
z = m + R ε with a standard normal ε. Given z, the coefficients are integrated out exactly.

Expectations over ε use one fixed set of points. The bound is therefore a smooth function that EM
can maximise, and it does not depend on a seed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.base import Draw, EStepInputs, Family, FamilyTraits, TaskPosterior, Widths
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import invert, multiply, outer, transform
from mtl_ppl.kernels.points import even_points
from mtl_ppl.kernels.potential import Moments, Potential

_FEWEST_POINTS = 32
_SHORTER_STEPS = 0.02, 0.5
# A floor on the curvature in ε, so that one step cannot widen q without limit.
_LEAST_CURVATURE = 0.1
# Up to this size of z, each step also scans points of this sd for one that is so many nats higher.
_MOST_SCANNED, _SCAN_SD, _WORTH_A_JUMP = 2, 1.2, 1.0


class Conditioned(NamedTuple):
    """The prior at one value of z."""

    structure: Structure
    log_density: Float[Array, " tasks"]  # of z
    local: dict[str, Array]  # the values of the local sites


class LocalGaussian(NamedTuple):
    """Each task's variational posterior q of z."""

    mean: Float[Array, "tasks size"]  # m
    root: Float[Array, "tasks size size"]  # R


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conditional(Family):
    """A prior that is Gaussian given z. `at_value` returns that Gaussian and the density of z."""

    # The mean at z = 0. It serves only to show how the linear block moves the coefficients.
    mean: Float[Array, "*tasks features"]
    at_value: Callable[[Array], Conditioned] = field(metadata={"static": True})
    size: int = field(metadata={"static": True})  # of z, per task
    inner_width: int = field(metadata={"static": True})  # `Widths.total` of the Gaussian
    coupled: bool = field(metadata={"static": True})

    @property
    def traits(self) -> FamilyTraits:
        return FamilyTraits(
            exact=False,
            coupled=self.coupled,
            centred=False,
            paddable=not self.coupled,
            by_task=True,
            copies=len(even_points(self.size, _FEWEST_POINTS)),
        )

    def start(self, num_tasks: int) -> LocalGaussian:
        root = jnp.broadcast_to(0.3 * jnp.eye(self.size), (num_tasks, self.size, self.size))
        return LocalGaussian(jnp.zeros((num_tasks, self.size)), root)

    def _standard_points(self, num_tasks: int) -> Any:
        """Return the values of ε that expectations average over, as points by tasks by size."""
        points = even_points(self.size, _FEWEST_POINTS)
        if not self.coupled:
            return points[:, None]
        # Dependent tasks must not share a point, or they would look perfectly correlated under q.
        order = np.tile(np.arange(len(points))[:, None], num_tasks)
        return points[np.random.default_rng(0).permuted(order, axis=0)]

    def _points(self, q: LocalGaussian) -> Float[Array, "points tasks size"]:
        """Return the values of z that expectations average over."""
        return q.mean + transform(q.root, self._standard_points(len(q.mean)))

    def _given(self, z: Array, inputs: EStepInputs) -> TaskPosterior:
        """Return the posterior given z. Its divergence includes -log p(z)."""
        prior = self.at_value(z)
        inputs = _without_state(inputs)
        posterior = prior.structure.posterior(prior.structure.absorb(inputs), inputs)
        divergence = posterior.divergence - prior.log_density
        return TaskPosterior(posterior.moments, divergence, prior.local | posterior.local)

    def _entropy(self, q: LocalGaussian) -> Array:
        return lapack.log_determinant(q.root) + self.size * np.log(2 * np.pi * np.e) / 2

    def absorb(self, inputs: EStepInputs) -> None:
        return None

    def posterior(self, absorbed: None, inputs: EStepInputs) -> TaskPosterior:
        q = inputs.component_state.state
        at_points = jax.vmap(lambda z: self._given(z, inputs))(self._points(q))
        average = jax.tree.map(lambda x: x.mean(axis=0), at_points)
        deviations = at_points.moments.mean - average.moments.mean
        cov = average.moments.cov + outer(deviations, deviations).mean(axis=0)
        moments = Moments(average.moments.mean, cov, inputs.common)
        return TaskPosterior(moments, average.divergence - self._entropy(q), average.local)

    def improve(
        self, absorbed: None, inputs: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> LocalGaussian:
        """Take a natural-gradient step, and a shorter one if that would lower a task's bound."""

        def bound_of(posterior: TaskPosterior) -> Array:
            return tangent.expected_gain(posterior.moments) - posterior.divergence

        def bound_given(z: Array) -> Array:
            return bound_of(self._given(z, inputs))

        q = inputs.component_state.state

        def total_and_each(z: Array) -> tuple[Array, Array]:
            each = bound_given(z)
            return each.sum(), each

        gradients, heights = jax.vmap(jax.grad(total_and_each, has_aux=True))(self._points(q))
        gradients = transform(q.root.mT, gradients)
        # By Stein's lemma, the expected Hessian in ε is E[gradient εᵀ].
        curvature = -outer(gradients, self._standard_points(len(q.mean))).mean(axis=0)
        curvatures, axes = lapack.eigh((curvature + curvature.mT) / 2)
        curvatures = jnp.maximum(curvatures, _LEAST_CURVATURE)
        newton_step = transform(axes, transform(axes.mT, gradients.mean(axis=0)) / curvatures)

        def stepped(step: Array) -> LocalGaussian:
            rescaling = multiply(axes * curvatures[:, None] ** (-step[..., None] / 2), axes.mT)
            mean = q.mean + step * transform(q.root, newton_step)
            return LocalGaussian(mean, multiply(q.root, rescaling))

        full = stepped(jnp.ones((1, 1)))
        if self.size <= _MOST_SCANNED and not self.coupled:
            full = full._replace(mean=self._on_highest_peak(full.mean, heights, bound_given))
        current = bound_of(posterior)
        gain = jax.vmap(bound_given)(self._points(full)).mean(axis=0) + self._entropy(full)
        gain += 1e-10 * (1 + jnp.abs(current)) - current
        slope = gradients.mean(axis=0) * newton_step + (curvatures - 1) * jnp.log(curvatures) / 2
        slope = slope.sum(axis=1)
        if self.coupled:
            gain, slope = gain.sum(keepdims=True), slope.sum(keepdims=True)
        # This is the top of the parabola with that slope at zero, and that gain at a full step.
        top = jnp.nan_to_num(slope / (2 * (slope - gain)))
        shorter = stepped(jnp.clip(top, *_SHORTER_STEPS)[:, None])
        return LocalGaussian(
            mean=jnp.where(gain[:, None] >= 0, full.mean, shorter.mean),
            root=jnp.where(gain[:, None, None] >= 0, full.root, shorter.root),
        )

    def _on_highest_peak(
        self,
        mean: Array,
        heights: Float[Array, "points tasks"],
        height_at: Callable[[Array], Array],
    ) -> Array:
        """Return each task's mean, or a far point that is much higher than any near it.

        A curve of coefficients can pass a task twice, and small steps find only the nearer place.
        """
        far = _SCAN_SD * even_points(self.size, _FEWEST_POINTS)
        found = jax.vmap(lambda z: height_at(jnp.broadcast_to(z, mean.shape)))(far)
        found = jnp.nan_to_num(found, nan=-jnp.inf)
        is_higher = found.max(axis=0) > heights.max(axis=0) + _WORTH_A_JUMP
        return jnp.where(is_higher[:, None], jnp.asarray(far)[found.argmax(axis=0)], mean)

    def widths(self, component_state: ComponentState) -> Widths:
        return Widths(total=self.size + self.inner_width, non_gaussian=self.size)

    def _at_standard_normal(self, q: LocalGaussian, standard_normal: Array) -> Conditioned:
        """Return the prior at z = m + R ε, with the density of ε in place of that of z."""
        prior = self.at_value(q.mean + transform(q.root, standard_normal))
        # A sampler repeats this at every step, where `slogdet` would take most of the time.
        _, log_det = invert(multiply(q.root, q.root.mT))
        return prior._replace(log_density=prior.log_density + log_det / 2)

    def draw(self, inputs: EStepInputs, standard_normal: Array) -> Draw:
        for_z, for_gaussian = jnp.split(standard_normal, [self.size], axis=1)
        prior = self._at_standard_normal(inputs.component_state.state, for_z)
        inner = prior.structure.draw(_without_state(inputs), for_gaussian)
        return Draw(inner.coef, prior.log_density + inner.log_density, prior.local | inner.local)

    def log_normaliser(self, inputs: EStepInputs, standard_normal: Array) -> Array:
        prior = self._at_standard_normal(inputs.component_state.state, standard_normal)
        inner = prior.structure.log_normaliser(_without_state(inputs), standard_normal[:, :0])
        return prior.log_density + inner


def _without_state(inputs: EStepInputs) -> EStepInputs:
    """Return the inputs for the Gaussian given z, which has no variational state of its own."""
    return inputs._replace(component_state=ComponentState())
