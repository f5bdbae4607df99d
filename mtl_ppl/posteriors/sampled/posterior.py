"""The posterior of SVI and NUTS: joint draws of the shared quantities and the tasks."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.draws import Sample, assemble, draw_each, pick, widths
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
from mtl_ppl.core.parameters import parameters_of, site_values
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.mixture import choose
from mtl_ppl.posteriors.base import GramPosterior, in_double, is_drawn, random_keys
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.sampled.alignment import aligned
from mtl_ppl.priors.base import Values


class SharedDraw(NamedTuple):
    values: Values  # of the free sites
    params: Any
    average: Any  # of the varying coefficients

    @classmethod
    def of(cls, joint: Joint, evaluation: Evaluation, sample: Sample) -> "SharedDraw":
        mixture, _, params = evaluation.shared
        average = sample.coef.mean(axis=0)
        if analyse(joint).learns_average:
            means = mixture.join([family.mean for family in mixture.families])
            average = sample.responsibilities @ means
        return cls(evaluation.values, params, average)


@dataclass(frozen=True, eq=False)
class SampledPosterior(GramPosterior):
    """Arrays lead with an axis of draws, chain after chain."""

    values: Values
    quantities: Values
    num_chains: int
    seed: int

    @classmethod
    def of(
        cls, mode: GramPosterior, sample: Sample, shared: SharedDraw, num_chains: int, seed: int
    ) -> "SampledPosterior":
        if not np.isfinite(sample.coef).all():
            raise FloatingPointError(
                "Some draws of the coefficients are not finite. Check that the prior, and any "
                "guide, is proper and has a density for every value of its sites."
            )
        joint, groups = mode.joint, (shared.values, sample.reported, sample.local)
        reference = site_values(joint, mode.em_estimate.values)
        reference |= {name: x[0] for name, x in mode.tasks.local.items()}
        with jax.enable_x64(True):
            turned = aligned(joint, groups[0] | groups[1] | groups[2], reference)
        values, reported, local = ({n: turned.get(n, x) for n, x in own.items()} for own in groups)
        terms = joint.units.coefficients.to_data(np.hstack([shared.average, sample.common]))
        return cls(
            joint,
            mode.em_estimate,
            mode.sufficient_stats,
            _marginals(sample._replace(local=local)),
            Common(sample.common, np.zeros((sample.common.shape[1], 0))),
            shared.params,
            Estimate(terms.mean(axis=0), terms.std(axis=0)),
            jax.tree.map(lambda draws: draws.mean(axis=0), reported),
            parameters_of(joint, values),
            reported,
            num_chains,
            seed,
        )

    @property
    def _num_draws(self) -> int:
        return len(self.tasks.mean)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        return self._take(np.resize(rng.permutation(self._num_draws), number))

    def chains(self) -> Values:
        return self._take(np.arange(self._num_draws).reshape(self.num_chains, -1))

    def _take(self, chosen: Indices) -> Values:
        units = self.joint.units.varying(self.common.mean[chosen, None])
        local = {name: draws for name, draws in self.tasks.local.items() if is_drawn(name)}
        others = {name: draws[chosen] for name, draws in (local | self.quantities).items()}
        return {"coef": units.to_data(self.tasks.mean[chosen]), **others}

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        em_estimate = self.em_estimate
        sufficient_stats = in_double(
            _remember, em_estimate.bound, joint, em_estimate.values, observed, state
        )
        # Keys tied to the labels make a task's draws independent of how its rows arrived.
        seeds = np.zeros(joint.num_tasks, np.uint32)
        seeds[: len(names)] = [zlib.crc32(name.encode()) for name in names]
        return sufficient_stats, _marginals(
            in_double(_infer, joint, self.values, sufficient_stats, seeds, self._keys)
        )

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        given = observed._replace(frozen_sites=None), state, chosen, self._keys
        return in_double(_predict_tasks, joint, self.values, *given)

    @property
    def _keys(self) -> Any:
        return random_keys(np.random.default_rng(self.seed), self._num_draws)


def _marginals(sample: Sample) -> TaskMarginals:
    local = {
        n: x if is_drawn(n) else x.mean(axis=0, keepdims=True) for n, x in sample.local.items()
    }
    return TaskMarginals(None, sample.coef, None, None, sample.local_stats, local)


def _e_step(
    joint: Joint, values: Values, observed: ObservedData, state: VariationalState, bound: str = ""
) -> tuple[Evaluation, Factorisation, EStepResult]:
    evaluation = joint.evaluate(values)
    factorisation = Factorisation.of(joint, evaluation.shared, observed, state)
    return (
        evaluation,
        factorisation,
        expect(joint, evaluation.shared, observed, factorisation, bound),
    )


@partial(jax.jit, static_argnames="bound")
def _remember(
    bound: str, joint: Joint, values: Values, observed: ObservedData, state: VariationalState
) -> SufficientStats:
    return remember(*_e_step(joint, values, observed, state, bound)[1:], observed.frozen_sites)


@jax.jit
def _infer(
    joint: Joint, draws: Values, sufficient_stats: SufficientStats, seeds: Array, keys: Array
) -> Sample:
    # Each draw has its own atoms, so what EM kept of them is left out.
    observed, state = (
        sufficient_stats.observed()._replace(frozen_sites=None),
        VariationalState(None, None, sufficient_stats.families),
    )

    def draw(given: tuple[Values, Array]) -> Sample:
        evaluation, factorisation, expected = _e_step(joint, given[0], observed, state)
        mixture, e_step_inputs = (
            evaluation.shared.mixture,
            factorisation.e_step_inputs(evaluation.shared),
        )
        shape = (max(widths(mixture, e_step_inputs))[0] + 1,)
        normal = jax.vmap(lambda seed: jax.random.normal(jax.random.fold_in(given[1], seed), shape))
        first, standard_normal = jnp.split(normal(seeds), [1], axis=1)
        drawn = draw_each(mixture, e_step_inputs, [standard_normal] * len(e_step_inputs))
        uniform = jax.scipy.special.ndtr(first[:, 0])
        return assemble(
            joint,
            evaluation,
            drawn,
            expected.log_responsibilities,
            expected.local_stats,
            uniform,
            given[1],
        )

    return jax.lax.map(draw, (draws, keys))


@jax.jit
def _predict_tasks(
    joint: Joint,
    draws: Values,
    observed: ObservedData,
    state: VariationalState,
    chosen: Array,
    keys: Array,
) -> TaskMarginals:
    def draw(given: tuple[Values, Array]) -> TaskMarginals:
        expected = _e_step(joint, given[0], observed, state)[2]
        label = choose(expected.log_responsibilities[:, chosen], jax.random.uniform(given[1]))
        parts = expected.moments.mean, expected.moments.cov, expected.local_stats
        mean, cov, local_stats = (pick(label, part[:, chosen]) for part in parts)
        return TaskMarginals(None, mean, cov, None, local_stats, {})

    return jax.lax.map(draw, (draws, keys))
