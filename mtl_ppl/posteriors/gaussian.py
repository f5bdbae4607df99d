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

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.draws import Sample, assemble, draw_each, widths
from mtl_ppl.core.e_step import (
    EStepResult,
    Factorisation,
    ObservedData,
    SufficientStats,
    VariationalState,
    expect,
    remember,
)
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.linear_block import Directions, Linearised, widths_at
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels.linalg import multiply, scaled
from mtl_ppl.posteriors.base import EMEstimate, GramPosterior, in_double, is_drawn, random_keys
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import PerTask, over_all

_DRAWS_PER_CALL = 50
# A Laplace site on its kink is as uncertain as under a normal prior of the same variance.
_LEAST_WIDTH = 2.0


@dataclass(frozen=True, eq=False)
class GaussianPosterior(GramPosterior):
    root: Float[np.ndarray, "linear linear"]

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        blocks: Blocks,
        state: VariationalState,
        hyperprior: bool,
        bound: str,
    ) -> "GaussianPosterior":
        """Return the posterior where EM stopped."""
        with jax.enable_x64(True):
            analysis = analyse(joint)
            end = blocks.run(_conclude, (hyperprior, bound), values, state.marked)
        if analysis.has_atoms:
            # In EM a task pulls its atom toward itself, and then trusts it too well. Weighed
            # against what the other tasks alone say of each atom, it can doubt, or stand apart.
            given = (
                end.values,
                end.root,
                PerTask(end.sufficient_stats._replace(families=state.families)),
            )
            with jax.enable_x64(True):
                end = end._replace(marginals=blocks.run(_weigh_again, bound, *given))
        (average, loading, scatter), units = end.population, joint.units.coefficients
        own = units.matrix[:, : len(scatter)]
        variance = ((units.matrix @ loading) ** 2).sum(axis=1) + ((own @ scatter) * own).sum(axis=1)
        return cls(
            joint,
            EMEstimate(analysis.traits, parameters_of(joint, end.values), bound, end.frozen_sites),
            end.sufficient_stats,
            end.marginals,
            Common(average[None, len(scatter) :], loading[len(scatter) :]),
            jax.tree.map(lambda x: np.broadcast_to(x, (analysis.components, *x.shape)), end.params),
            Estimate(units.to_data(average), np.sqrt(np.maximum(variance, 0))),
            end.reported,
            end.root,
        )

    @staticmethod
    def prepare(
        hyperprior: bool, bound: str, blocks: Blocks, values: Values, state: VariationalState
    ) -> None:
        """Start compiling `at`, given the forms of its arguments."""
        if not blocks.is_single:
            blocks.prepare(_conclude, (hyperprior, bound), values, state.marked)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        state = VariationalState(None, None, self.sufficient_stats.families)
        with jax.enable_x64(True):
            given = (
                self.joint,
                self.em_estimate.values,
                self.root,
                self.sufficient_stats.observed(),
                state,
            )
            given = jax.device_put((*given, self.tasks.log_responsibilities))
        keys = random_keys(rng, -(-number // _DRAWS_PER_CALL), _DRAWS_PER_CALL)
        batches = [in_double(_redraw, *given, own) for own in keys]
        sample = jax.tree.map(lambda *parts: np.concatenate(parts)[:number], *batches)
        coef = self.joint.units.varying(sample.common[:, None]).to_data(sample.coef)
        local = {name: value for name, value in sample.local.items() if is_drawn(name)}
        return {"coef": coef, **local, **sample.reported}

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        em_estimate = self.em_estimate
        return in_double(
            _infer, em_estimate.bound, joint, em_estimate.values, self.root, observed, state
        )

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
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
    frozen_sites: Any
    sufficient_stats: SufficientStats
    marginals: TaskMarginals
    population: _Population


class _Stage(NamedTuple):
    """The E-step at the estimate, linearised in the sites whose uncertainty is reported."""

    evaluation: Evaluation
    around: Linearised
    factorisation: Factorisation
    expected: EStepResult

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        observed: ObservedData,
        state: VariationalState,
        hyperprior: bool,
        bound: str,
    ) -> "_Stage":
        analysis, evaluation = analyse(joint), joint.evaluate(values)
        sites, kinked = analysis.sites("linear"), widths_at(evaluation, analysis.names("kinked"))
        kinked = {name: jnp.maximum(width, _LEAST_WIDTH) for name, width in kinked.items()}
        point = flatten(evaluation.unconstrained, sites)
        around = Linearised.at(joint, values, sites, point, kinked if hyperprior else None)
        factorisation = Factorisation.of(joint, around.shared, observed, state)
        return cls(
            evaluation,
            around,
            factorisation,
            expect(joint, around.shared, observed, factorisation, bound),
        )

    def marginals(self, joint: Joint, root: Array) -> TaskMarginals:
        def widen(directions: Directions, *given: Any) -> tuple[Array, Array]:
            sensitivity, loading = directions.sensitivity(*given), directions.jacobian @ root
            pulled = sensitivity @ (loading @ loading.T)
            return multiply(pulled, sensitivity.mT), pulled @ directions.common.T

        (mixture, _, params), expected = self.around.shared, self.expected
        cov, with_common = mixture.join(self.around.map(self.factorisation, widen))
        of_rows = mixture.split(
            over(lambda t: joint.likelihood.local(params, t, None), expected.local_stats)
        )
        sites = [p.local | own for p, own in zip(expected.posteriors, of_rows, strict=True)]
        local = mixture.local(sites, expected.log_responsibilities) | self.evaluation.per_task
        local = {name: value[None] for name, value in local.items()}
        mean, cov = expected.moments.mean, expected.moments.cov + cov
        return TaskMarginals(
            expected.log_responsibilities, mean, cov, with_common, expected.local_stats, local
        )

    def population(self, joint: Joint, observed: ObservedData, root: Array) -> _Population:
        around, responsibilities = self.around, jnp.exp(self.expected.log_responsibilities)
        responsibilities *= 1.0 if observed.present is None else observed.present
        count = over_all(responsibilities.sum())
        mixture, common, _ = around.shared

        def of_tasks(
            directions: Directions, family: Family, absorbed: Any, at: EStepInputs, own: Array
        ) -> Any:
            sensitivity = jnp.tensordot(own, directions.sensitivity(family, absorbed, at), 1)
            columns = scaled(own, jnp.eye(len(sensitivity))[None])
            scatter = jnp.tensordot(own, family.covary(absorbed, at, columns), 1)
            return over_all(sensitivity) @ directions.jacobian / count, over_all(scatter) / count**2

        if analyse(joint).learns_average:
            weights = over_all(responsibilities.sum(axis=1)) / count
            means, jacobians = mixture.join(
                list(zip((f.mean for f in mixture.families), around.of_means, strict=True))
            )
            average, jacobian = weights @ means, jnp.tensordot(weights, jacobians, 1)
            scatter = scaled(weights, means - average).T @ (means - average) / count
        else:
            average = (
                over_all(jnp.tensordot(responsibilities, self.expected.moments.mean, 2)) / count
            )
            each = mixture.join(
                around.map(self.factorisation, of_tasks, mixture.split(responsibilities))
            )
            jacobian, scatter = (part.sum(axis=0) for part in each)
        loading = jnp.vstack([jacobian, around.of_common]) @ root
        return _Population(jnp.concatenate([average, common]), loading, scatter)

    def atoms(self, joint: Joint) -> Values:
        """Return the posterior means of the sites that were integrated out."""
        blocks = zip(self.around.shared.mixture.families, self.expected.posteriors, strict=True)
        found = [p.sources.mean[:, 0] for f, p in blocks if p.sources and has_atoms(f)]
        return dict(zip(analyse(joint).names("integrated"), found, strict=True))


def _conclude(
    settings: tuple[bool, str],
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
) -> _End:
    stage = _Stage.at(joint, values, observed, state, *settings)
    shared, root = stage.around.shared, stage.around.solve(stage.factorisation)[1]
    frozen_sites, for_new = zip(
        *stage.factorisation.map(shared, lambda f, *given: f.settle(*given)), strict=True
    )
    final = joint.evaluate(values | stage.atoms(joint))
    sufficient_stats = remember(stage.factorisation, stage.expected, list(frozen_sites))
    per_task = PerTask(sufficient_stats), PerTask(stage.marginals(joint, root))
    once = final.values, final.reported, shared.params, root, list(for_new)
    return _End._make([*once, *per_task, stage.population(joint, observed, root)])


def _weigh_again(
    bound: str,
    joint: Joint,
    _: ObservedData,
    values: Values,
    root: Array,
    sufficient_stats: SufficientStats,
) -> PerTask:
    state = VariationalState(None, None, sufficient_stats.families)
    stage = _Stage.at(joint, values, sufficient_stats.observed(), state, False, bound)
    return PerTask(stage.marginals(joint, root))


@partial(jax.jit, static_argnames="bound")
def _infer(
    bound: str,
    joint: Joint,
    values: Values,
    root: Array,
    observed: ObservedData,
    state: VariationalState,
) -> tuple[SufficientStats, TaskMarginals]:
    stage = _Stage.at(joint, values, observed, state, False, bound)
    return remember(stage.factorisation, stage.expected, observed.frozen_sites), stage.marginals(
        joint, root
    )


@jax.jit
def _redraw(
    joint: Joint,
    values: Values,
    root: Array,
    observed: ObservedData,
    state: VariationalState,
    log_responsibilities: Array,
    keys: Array,
) -> Sample:
    sites = analyse(joint).sites("linear")

    def draw(key: Array) -> Sample:
        keys = jax.random.split(key, 4)
        point = flatten(values, sites) + root @ jax.random.normal(keys[0], (len(root),))
        evaluation = joint.evaluate(values, unflatten(point, sites))
        mixture = evaluation.shared.mixture
        e_step_inputs = Factorisation.pending(
            joint, evaluation.shared, observed, state
        ).e_step_inputs(evaluation.shared)
        standard_normal = jax.random.normal(
            keys[1], (joint.num_tasks, max(widths(mixture, e_step_inputs))[0])
        )
        drawn = draw_each(mixture, e_step_inputs, [standard_normal] * len(e_step_inputs))
        uniform = jax.random.uniform(keys[2], (joint.num_tasks,))
        return assemble(
            joint, evaluation, drawn, log_responsibilities, observed.local_stats, uniform, keys[3]
        )

    return jax.lax.map(draw, keys)
