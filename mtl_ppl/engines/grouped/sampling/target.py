"""The exact posterior of several grouping factors, in coordinates where it is nearly N(0, I).

The further factors come first. Given their effects, the rest is a model with one factor and an
offset, whose `Target` was made at one draw of the effects. It is moved to suit any other: its rows
and Gram matrices take the new offset, and the centre of its linear block follows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from mtl_ppl.core.analysis import analyse, flatten
from mtl_ppl.core.draws import Sample
from mtl_ppl.core.e_step import Factorisation
from mtl_ppl.core.linear_block import Linearised
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.engines.grouped.given_effects import with_added_offset
from mtl_ppl.engines.grouped.sampling.effects import FurtherDraw, FurtherFactors, vector_of
from mtl_ppl.engines.sampling.target import AverageTask, Target, split_position
from mtl_ppl.kernels.linalg import covariance_root
from mtl_ppl.posteriors.sampled.posterior import SharedDraw
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values


class GroupedDraw(NamedTuple):
    sample: Sample
    shared: SharedDraw
    further: list[FurtherDraw]  # in the order of `FurtherFactors.factors`


class GroupedTarget(NamedTuple):
    """The `Density` of a model with several grouping factors.

    The shared coordinates are those of the tasks' target, of the further factors' sites and of the
    small factors' effects. The further ones are those of the large factors' effects.
    """

    tasks: Target
    further: FurtherFactors
    rows: ChunkedRows  # with the effects in their offset at `anchor`
    anchor: Float[AnyArray, " effects"]  # the draw at which the tasks' target was made
    responsibilities: Float[AnyArray, "components tasks"] | None  # at its mode
    linear_places: Int[AnyArray, " linear"]  # of the linear block among the tasks' shared sites
    follows: Float[AnyArray, "linear effects"]  # the derivative of its centre in the effects

    @property
    def num_shared(self) -> int:
        return self.tasks.num_shared + self.further.num_shared + self.further.num_small

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def width(self) -> int:
        return self.tasks.width

    @property
    def num_further(self) -> int:
        return self.further.num_large

    @property
    def size(self) -> int:
        return self.num_shared + self.num_tasks * self.width + self.num_further

    @property
    def is_coupled(self) -> bool:
        return self.tasks.is_coupled

    def with_tasks(self, tasks: Target) -> "GroupedTarget":
        return self._replace(tasks=tasks)

    def tasks_at(self, position: Array) -> Target:
        shared, _ = split_position(self, position)
        _, draws, _ = self._split(shared)
        return self.given(vector_of(draws))

    def log_density(self, position: Array) -> Array:
        shared_term, task_terms = self.terms(*split_position(self, position))
        return shared_term + task_terms.sum()

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]:
        of_tasks, draws, log_density = self._split(shared)
        shared_term, task_terms = self.given(vector_of(draws)).terms(of_tasks, standard_normal)
        return shared_term + log_density, task_terms

    def draw(self, position: Array, key: Array) -> GroupedDraw:
        shared, by_task = split_position(self, position)
        of_tasks, draws, _ = self._split(shared)
        own = jnp.concatenate([of_tasks, by_task.ravel()])
        return GroupedDraw(*self.given(vector_of(draws)).draw(own, key), draws)

    def _split(self, shared: Array) -> tuple[Array, list[FurtherDraw], Array]:
        """Return the shared coordinates of the tasks' target, and `FurtherFactors.at`."""
        edges = np.cumsum([self.tasks.num_shared, self.further.num_shared]).tolist()
        of_tasks, of_further, of_effects = jnp.split(shared, edges)
        return of_tasks, *self.further.at(of_further, of_effects)

    def given(self, effects: Array) -> Target:
        """Return the target of the tasks at these effects of the further factors."""
        tasks, rows, change = self.tasks, self.rows, effects - self.anchor
        origin = jnp.asarray(tasks.origin).at[self.linear_places].add(self.follows @ change)
        added = jnp.zeros(())
        for factor in self.further.factors:
            own, change = jnp.split(change, [factor.shape[0] * factor.shape[1]])
            added += factor.columns.predictor(own.reshape(factor.shape))

        observed, state = tasks.observed, tasks.state
        gram = observed.gram or state.gram
        assert gram is not None
        gram = with_added_offset(gram, rows, self.further.precision, added)
        if observed.gram is not None:
            observed = observed._replace(gram=gram)
        else:
            observed = observed._replace(rows=rows._replace(offset=rows.offset + added))
            state = state._replace(gram=gram)
        average_task = tasks.average_task and AverageTask.of(gram, self.responsibilities)
        return tasks._replace(
            observed=observed, state=state, origin=origin, average_task=average_task
        )


@jit
def block_response(target: GroupedTarget, values: Values) -> Float[Array, "linear effects"]:
    """Return how the best linear block follows the effects, at these values of the shared sites."""
    joint = target.tasks.joint
    sites = analyse(joint).sites("linear")
    widths = {site.name: jnp.ones(site.shape) for site in sites if site.kinked}
    linearised = Linearised.at(joint, values, sites, flatten(values, sites), widths)

    def quadratic(effects: Array) -> tuple[Array, Array]:
        tasks = target.given(effects)
        state = tasks.state._replace(responsibilities=target.responsibilities)
        factorisation = Factorisation.of(joint, linearised.shared, tasks.observed, state)
        return linearised.quadratic(factorisation)

    _, pull_back, precision = jax.vjp(quadratic, target.anchor, has_aux=True)
    root = covariance_root(precision)
    return jax.lax.map(lambda row: pull_back(row)[0], root @ root.T)
