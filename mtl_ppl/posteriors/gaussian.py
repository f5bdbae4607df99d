"""EM's posterior: variances at a point, and everything linear jointly Gaussian.

The linear sites are φ = φ̂ + R ε with standard normal ε, where R is `root`. Each task's
coefficients follow ε, and vary about that as the E-step says. Without ε, pooled tasks would
claim no uncertainty at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import flatten, outline_of, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.draws import Sample, assemble, draw_each, widths
from mtl_ppl.core.e_step import Absorption, Expected, Memory, Observed, State, expect, remember
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.linear_block import Directions, Linearised, widths_at
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import Family, Situation
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels.linalg import multiply, scaled
from mtl_ppl.posteriors.base import Anchor, Posterior, in_double, is_drawn, random_keys
from mtl_ppl.posteriors.marginals import Beliefs, Common, Estimate
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import PerTask, over_all

_DRAWS_PER_CALL = 50
# A Laplace site on its kink is as uncertain as under a normal prior of the same variance.
_LEAST_WIDTH = 2.0


@dataclass(frozen=True, eq=False)
class GaussianPosterior(Posterior):
    root: Float[np.ndarray, "linear linear"]

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        blocks: Blocks,
        state: State,
        hyperprior: bool,
        bound: str,
    ) -> "GaussianPosterior":
        """Return the posterior where EM stopped."""
        with jax.enable_x64(True):
            outline = outline_of(joint)
            end = blocks.run(_conclude, (hyperprior, bound), values, state.marked)
        if outline.sites("integrated"):
            # In EM a task pulls its atom toward itself, and then trusts it too well. Weighed
            # against what the other tasks alone say of each atom, it can doubt, or stand apart.
            given = end.values, end.root, PerTask(end.memory._replace(families=state.families))
            with jax.enable_x64(True):
                end = end._replace(beliefs=blocks.run(_weigh_again, bound, *given))
        (average, loading, scatter), units = end.population, joint.units.coefficients
        own = units.matrix[:, : len(scatter)]
        variance = ((units.matrix @ loading) ** 2).sum(axis=1) + ((own @ scatter) * own).sum(axis=1)
        return cls(
            joint,
            Anchor(outline, end.values, bound, end.kept),
            end.memory,
            end.beliefs,
            Common(average[None, len(scatter) :], loading[len(scatter) :]),
            jax.tree.map(lambda x: np.broadcast_to(x, (outline.components, *x.shape)), end.params),
            Estimate(units.to_data(average), np.sqrt(np.maximum(variance, 0))),
            end.reported,
            end.root,
        )

    @staticmethod
    def prepare(hyperprior: bool, bound: str, blocks: Blocks, values: Values, state: State) -> None:
        """Start compiling `at`, given the forms of its arguments."""
        if not blocks.is_single:
            blocks.prepare(_conclude, (hyperprior, bound), values, state.marked)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        state = State(None, None, self.memory.families)
        with jax.enable_x64(True):
            given = self.joint, self.anchor.values, self.root, self.memory.observed(), state
            given = jax.device_put((*given, self.tasks.log_shares))
        keys = random_keys(rng, -(-number // _DRAWS_PER_CALL), _DRAWS_PER_CALL)
        batches = [in_double(_redraw, *given, own) for own in keys]
        sample = jax.tree.map(lambda *parts: np.concatenate(parts)[:number], *batches)
        coef = self.joint.units.varying(sample.common[:, None]).to_data(sample.coef)
        local = {name: value for name, value in sample.local.items() if is_drawn(name)}
        return {"coef": coef, **local, **sample.reported}

    def infer(
        self, joint: Joint, observed: Observed, state: State, names: Sequence[str]
    ) -> tuple[Memory, Beliefs]:
        anchor = self.anchor
        return in_double(_infer, anchor.bound, joint, anchor.values, self.root, observed, state)

    def foresee(self, joint: Joint, observed: Observed, state: State, chosen: Indices) -> Beliefs:
        return jax.tree.map(lambda part: part[:, chosen], self.infer(joint, observed, state, ())[1])


class _Population(NamedTuple):
    average: Float[Any, " terms"]
    loading: Float[Any, "terms linear"]  # on ε
    scatter: Float[Any, "features features"]  # the covariance that remains


class _End(NamedTuple):
    values: Values
    reported: Values
    params: Any
    root: Any
    kept: Any
    memory: Memory
    beliefs: Beliefs
    population: _Population


class _Stage(NamedTuple):
    """The E-step at the estimate, linearised in the sites whose uncertainty is reported."""

    evaluation: Evaluation
    around: Linearised
    absorption: Absorption
    expected: Expected

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        observed: Observed,
        state: State,
        hyperprior: bool,
        bound: str,
    ) -> "_Stage":
        outline, evaluation = outline_of(joint), joint.evaluate(values)
        sites, kinked = outline.sites("linear"), widths_at(evaluation, outline.names("kinked"))
        kinked = {name: jnp.maximum(width, _LEAST_WIDTH) for name, width in kinked.items()}
        point = flatten(evaluation.unconstrained, sites)
        around = Linearised.at(joint, values, sites, point, kinked if hyperprior else None)
        absorption = Absorption.of(joint, around.shared, observed, state)
        return cls(
            evaluation,
            around,
            absorption,
            expect(joint, around.shared, observed, absorption, bound),
        )

    def beliefs(self, joint: Joint, root: Array) -> Beliefs:
        def widen(directions: Directions, *given: Any) -> tuple[Array, Array]:
            sensitivity, loading = directions.sensitivity(*given), directions.jacobian @ root
            pulled = sensitivity @ (loading @ loading.T)
            return multiply(pulled, sensitivity.mT), pulled @ directions.common.T

        (blend, _, params), expected = self.around.shared, self.expected
        cov, with_common = blend.join(self.around.map(self.absorption, widen))
        of_rows = blend.split(
            over(lambda t: joint.likelihood.local(params, t, None), expected.tally)
        )
        sites = [p.local | own for p, own in zip(expected.posteriors, of_rows, strict=True)]
        local = blend.local(sites, expected.log_shares) | self.evaluation.per_task
        local = {name: value[None] for name, value in local.items()}
        mean, cov = expected.moments.mean, expected.moments.cov + cov
        return Beliefs(expected.log_shares, mean, cov, with_common, expected.tally, local)

    def population(self, joint: Joint, observed: Observed, root: Array) -> _Population:
        around, shares = self.around, jnp.exp(self.expected.log_shares)
        shares *= 1.0 if observed.present is None else observed.present
        count = over_all(shares.sum())
        blend, common, _ = around.shared

        def of_tasks(
            directions: Directions, family: Family, absorbed: Any, at: Situation, own: Array
        ) -> Any:
            sensitivity = jnp.tensordot(own, directions.sensitivity(family, absorbed, at), 1)
            columns = scaled(own, jnp.eye(len(sensitivity))[None])
            scatter = jnp.tensordot(own, family.covary(absorbed, at, columns), 1)
            return over_all(sensitivity) @ directions.jacobian / count, over_all(scatter) / count**2

        if outline_of(joint).learns_average:
            weights = over_all(shares.sum(axis=1)) / count
            means, jacobians = blend.join(
                list(zip((f.mean for f in blend.families), around.of_means, strict=True))
            )
            average, jacobian = weights @ means, jnp.tensordot(weights, jacobians, 1)
            scatter = scaled(weights, means - average).T @ (means - average) / count
        else:
            average = over_all(jnp.tensordot(shares, self.expected.moments.mean, 2)) / count
            each = blend.join(around.map(self.absorption, of_tasks, blend.split(shares)))
            jacobian, scatter = (part.sum(axis=0) for part in each)
        loading = jnp.vstack([jacobian, around.of_common]) @ root
        return _Population(jnp.concatenate([average, common]), loading, scatter)

    def atoms(self, joint: Joint) -> Values:
        """Return the posterior means of the sites that were integrated out."""
        blocks = zip(self.around.shared.blend.families, self.expected.posteriors, strict=True)
        found = [p.sources.mean[:, 0] for f, p in blocks if p.sources and has_atoms(f)]
        return dict(zip(outline_of(joint).names("integrated"), found, strict=True))


def _conclude(
    settings: tuple[bool, str], joint: Joint, observed: Observed, values: Values, state: State
) -> _End:
    stage = _Stage.at(joint, values, observed, state, *settings)
    shared, root = stage.around.shared, stage.around.solve(stage.absorption)[1]
    kept, for_new = zip(
        *stage.absorption.map(shared, lambda f, *given: f.settle(*given)), strict=True
    )
    final = joint.evaluate(values | stage.atoms(joint))
    memory = remember(stage.absorption, stage.expected, list(kept))
    per_task = PerTask(memory), PerTask(stage.beliefs(joint, root))
    once = final.values, final.reported, shared.params, root, list(for_new)
    return _End._make([*once, *per_task, stage.population(joint, observed, root)])


def _weigh_again(
    bound: str, joint: Joint, _: Observed, values: Values, root: Array, memory: Memory
) -> PerTask:
    state = State(None, None, memory.families)
    stage = _Stage.at(joint, values, memory.observed(), state, False, bound)
    return PerTask(stage.beliefs(joint, root))


@partial(jax.jit, static_argnames="bound")
def _infer(
    bound: str, joint: Joint, values: Values, root: Array, observed: Observed, state: State
) -> tuple[Memory, Beliefs]:
    stage = _Stage.at(joint, values, observed, state, False, bound)
    return remember(stage.absorption, stage.expected, observed.kept), stage.beliefs(joint, root)


@jax.jit
def _redraw(
    joint: Joint,
    values: Values,
    root: Array,
    observed: Observed,
    state: State,
    log_shares: Array,
    keys: Array,
) -> Sample:
    sites = outline_of(joint).sites("linear")

    def draw(key: Array) -> Sample:
        keys = jax.random.split(key, 4)
        point = flatten(values, sites) + root @ jax.random.normal(keys[0], (len(root),))
        evaluation = joint.evaluate(values, unflatten(point, sites))
        blend = evaluation.shared.blend
        situations = Absorption.pending(joint, evaluation.shared, observed, state).situations(
            evaluation.shared
        )
        white = jax.random.normal(keys[1], (joint.num_tasks, max(widths(blend, situations))[0]))
        drawn = draw_each(blend, situations, [white] * len(situations))
        uniform = jax.random.uniform(keys[2], (joint.num_tasks,))
        return assemble(joint, evaluation, drawn, log_shares, observed.tally, uniform, keys[3])

    return jax.lax.map(draw, keys)
