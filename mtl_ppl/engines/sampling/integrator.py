"""A leapfrog step that becomes two half steps where the density is too narrow for it.

No one step size suits both the mouth and the neck of a funnel, such as a variance near zero or a
nearly empty cluster gives. So a step that changes the energy too much is halved. It is then valid
only if the step back would be halved too, and otherwise ends the trajectory, which keeps the
sampler exact (Bou-Rabee, Carpenter, Kleppe and Liu 2025). A whole step costs what a plain one does.

Halving again mixes worse on real clusters: chains then pass to swapped labels, where their metric
is wrong, and every step is slow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import hmc_util
from numpyro.infer.hmc_util import IntegratorState

from mtl_ppl.support.types import AnyArray

# The largest change of the energy in a whole step, in nats.
_TOLERANCE = 1.0
# The leapfrog steps, as fractions of a whole one: the try, the two halves, and the step back.
_FRACTIONS = (1.0, 0.5, 0.5, -1.0)
_TRY, _SECOND_HALF, _BACK = 0, 2, 3


class Leaf(NamedTuple):
    """What one step passes to the next. NumPyro's tree carries it in the place of a gradient."""

    potential_energy: AnyArray | float
    gradient: AnyArray
    num_gradients: AnyArray | int = 0  # since the start of the trajectory
    is_valid: AnyArray | bool = True


class _Progress(NamedTuple):
    stage: Array  # the next of `_FRACTIONS`
    state: IntegratorState
    is_kept: Array  # whether the last step was a whole one that needs no halving


def halving_step(
    potential_energy: Callable[[Array], Array], may_halve: Array
) -> Callable[[Array, Array, tuple[Array, Array, Array, Leaf]], IntegratorState]:
    """Return the step, in the form that `hmc_util.build_tree` takes."""
    kinetic_energy = hmc_util.euclidean_kinetic_energy
    _, leapfrog = hmc_util.velocity_verlet(potential_energy, kinetic_energy)

    def step(size: Array, mass: Array, state: tuple[Array, Array, Array, Leaf]) -> IntegratorState:
        position, momentum, _, leaf = state

        def energy(state: IntegratorState) -> Array:
            return state.potential_energy + kinetic_energy(mass, state.r)

        # The stages are a loop, so that the gradient is compiled once.
        def advance(progress: _Progress) -> _Progress:
            stage, old, _ = progress
            new = leapfrog(size * jnp.array(_FRACTIONS)[stage], mass, old)
            conserves = jnp.abs(energy(new) - energy(old)) <= _TOLERANCE
            is_half = (stage > _TRY) & (stage <= _SECOND_HALF)
            is_kept = ~is_half & (conserves | ~may_halve)
            moves = is_half | (is_kept & (stage == _TRY))
            state = jax.tree.map(lambda *both: jnp.where(moves, *both), new, old)
            return _Progress(stage + 1, state, is_kept)

        start = IntegratorState(position, momentum, leaf.potential_energy, leaf.gradient)
        count, end, is_kept = jax.lax.while_loop(
            lambda progress: ~progress.is_kept & (progress.stage <= _BACK),
            advance,
            _Progress(jnp.array(_TRY), start, jnp.array(False)),
        )
        is_valid = ~(is_kept & (count > _BACK))
        leaf = Leaf(end.potential_energy, end.z_grad, leaf.num_gradients + count, is_valid)
        return IntegratorState(
            end.z, end.r, jnp.where(is_valid, end.potential_energy, jnp.inf), leaf
        )

    return step
