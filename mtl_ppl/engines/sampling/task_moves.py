"""A Gibbs step for each task's values that are not normal, at fixed shared sites.

Given the shared sites the tasks are independent, so each can accept or refuse a move on its own,
where one trajectory through all of them would need steps short enough for the hardest. Each task
chooses among its present values and several candidates, by the exact density. The
target's coordinates are nearly standard normal whatever the prior, so one proposal serves all.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.families.mixture import choose

_CANDIDATES = 5
# The most values of a task that change together. With more, too few candidates would be any good.
_LARGEST_BLOCK = 5
# The candidates are Student t, so that a task that is far out in a heavy tail can leave it.
_DF = 6
# A local move keeps the cosine of an angle times the present values. Angles run from this to 1.
_LEAST_ANGLE = 0.1


def moved_tasks(
    target: Target, shared: Array, standard_normal: Float[Array, "tasks width"], key: Array
) -> Array:
    """Return new values. Each block of them has a fresh draw, and then a local move."""
    num_tasks, width = standard_normal.shape
    num_blocks = -(-width // _LARGEST_BLOCK)
    blocks = np.arange(width) % num_blocks == np.arange(num_blocks)[:, None]
    model = target.model_at(shared)

    def move(values: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        is_moved, is_local, key = step
        for_noise, for_uniform = jax.random.split(key)
        noise = jax.random.normal(for_noise, (_CANDIDATES + 2, num_tasks, width))
        uniform = jax.random.uniform(for_uniform, (_DF // 2 + 2, num_tasks))
        df = _DF + is_moved.sum()

        def squares(x: Array) -> Array:
            return (is_moved * x**2).sum(axis=-1)

        # Given this scale the t is normal, and the candidates are exchangeable with the values.
        chi_squared = squares(noise[0]) - 2 * jnp.log1p(-uniform[2:]).sum(axis=0)
        scale = jnp.sqrt((_DF + squares(values)) / chi_squared)[:, None]
        angle = jnp.where(is_local, _LEAST_ANGLE ** uniform[0], jnp.pi / 2)[:, None]
        centre = jnp.cos(angle) * values + jnp.sin(angle) * scale * noise[1]
        others = jnp.cos(angle) * centre + jnp.sin(angle) * scale * noise[2:]
        candidates = jnp.concatenate([values[None], jnp.where(is_moved, others, values)])

        log_odds = jax.vmap(lambda own: target.task_terms(model, own))(candidates)
        log_odds += df / 2 * jnp.log1p(squares(candidates) / _DF)
        chosen = choose(jnp.nan_to_num(log_odds, nan=-jnp.inf), uniform[1])
        return (chosen[:, :, None] * candidates).sum(axis=0), None

    steps = jnp.tile(blocks, (2, 1)), jnp.arange(2 * num_blocks) >= num_blocks
    return jax.lax.scan(move, standard_normal, (*steps, jax.random.split(key, 2 * num_blocks)))[0]
