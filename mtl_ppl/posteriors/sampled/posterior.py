"""The posterior of SVI and NUTS: joint draws of the shared quantities and the tasks."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from numpy.typing import NDArray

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
from mtl_ppl.core.population import averages_a_sample, learned_average
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.mixture import choose
from mtl_ppl.posteriors.base import GramPosterior, described, in_double, is_drawn, random_keys
from mtl_ppl.posteriors.joint_draws import (
    JointDraws,
    SharedDraws,
    TasksToDraw,
    batches,
    kept_draws,
)
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.sampled.alignment import aligned
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values


class SharedDraw(NamedTuple):
    """What a draw holds of the shared quantities, beyond those in `Sample`."""

    values: Values  # of the free sites
    params: PyTree  # the likelihood's
    average: Array  # of the varying coefficients, in standard units

    @classmethod
    def of(cls, joint: Joint, evaluation: Evaluation, sample: Sample) -> "SharedDraw":
        average = sample.coef.mean(axis=0)
        if analyse(joint).learns_average:
            average = learned_average(joint, evaluation)
        return cls(evaluation.values, evaluation.shared.params, average)


@dataclass(frozen=True, eq=False)
class SampledPosterior(GramPosterior):
    """A posterior made of draws. They are the first axis of each array, chain after chain."""

    values: Values  # the draws of the learned quantities; see `core.parameters`
    quantities: Values  # the draws of the shared quantities that users see
    num_chains: int
    seed: int  # for the draws of tasks that arrive later

    @classmethod
    def of(
        cls,
        em_posterior: GramPosterior,
        sample: Sample,
        shared: SharedDraw,
        num_chains: int,
        seed: int,
    ) -> "SampledPosterior":
        """Return the posterior of these draws, with clusters and factors aligned to EM's."""
        if not np.isfinite(sample.coef).all():
            raise FloatingPointError(
                "Some draws of the coefficients are not finite. Check that the prior, and any "
                "guide, is proper and has a density for every value of its sites."
            )
        joint = em_posterior.joint
        reference = site_values(joint, em_posterior.em_estimate.values)
        reference |= {name: x[0] for name, x in em_posterior.tasks.local.items()}
        with jax.enable_x64(True):
            changed = aligned(joint, shared.values | sample.reported | sample.local, reference)

        def align(draws: Values) -> Values:
            return {name: changed.get(name, x) for name, x in draws.items()}

        reported = align(sample.reported)
        return cls(
            joint=joint,
            em_estimate=em_posterior.em_estimate,
            sufficient_stats=em_posterior.sufficient_stats,
            tasks=_marginals(sample._replace(local=align(sample.local))),
            common=Common(sample.common, np.zeros((sample.common.shape[1], 0))),
            params=shared.params,
            population=_population(joint, sample, shared.average, seed),
            reported=jax.tree.map(lambda draws: draws.mean(axis=0), reported),
            values=parameters_of(joint, align(shared.values)),
            quantities=reported,
            num_chains=num_chains,
            seed=seed,
        )

    @property
    def _num_draws(self) -> int:
        return len(self.tasks.mean)

    @property
    def _keys(self) -> NDArray[np.uint32]:
        """A key for each draw, the same at every call."""
        return random_keys(np.random.default_rng(self.seed), self._num_draws)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        return self._take(np.resize(rng.permutation(self._num_draws), number))

    def shared_draws(self, number: int, rng: np.random.Generator) -> Values:
        chosen = np.resize(rng.permutation(self._num_draws), number)
        return {name: draws[chosen] for name, draws in self.values.items()}

    @property
    def kept_shape(self) -> tuple[int, int]:
        return self.num_chains, self._num_draws // self.num_chains

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        population = None
        if self.analysis.learns_average:
            population = described(self.joint, self.values, self._num_draws).population
        chosen = kept_draws(self._num_draws, number, rng)
        every = SharedDraws(self.quantities, population, self.params, stratum=None)
        return jax.tree.map(lambda x: x[chosen], every)

    def draw_tasks(
        self, tasks: TasksToDraw, number: int, rng: np.random.Generator
    ) -> Iterator[tuple[JointDraws, Values]]:
        source, inferred = tasks.source, None
        if tasks.names is not None and (source[: len(tasks.names)] < 0).any():
            _, inferred = self.infer(tasks.joint, tasks.observed, tasks.state, tasks.names)
        # Under a prior that ties tasks together, a new one keeps the neighbours it was drawn with.
        is_inferred = ((source < 0) | self.analysis.coupled)[:, None]
        chosen = kept_draws(self._num_draws, number, rng)
        for batch in batches(number, len(source) * self.tasks.mean.shape[2]):
            own = chosen[batch]
            kept = own[:, None], np.maximum(source, 0)
            coef, stats = np.asarray(self.tasks.mean)[kept], self.tasks.local_stats[kept]
            if inferred is not None:
                coef = np.where(is_inferred, inferred.mean[own], coef)
                stats = np.where(is_inferred, inferred.local_stats[own], stats)
            common, params, values = jax.tree.map(
                itemgetter(own), (self.common.mean, self.params, self.values)
            )
            yield JointDraws((coef,), common, params, stats), values

    def chains(self) -> Values:
        return self._take(np.arange(self._num_draws).reshape(self.num_chains, -1))

    def _take(self, chosen: Indices) -> Values:
        units = self.joint.units.varying(self.common.mean[chosen, None])
        local = {name: draws for name, draws in self.tasks.local.items() if is_drawn(name)}
        others = {name: draws[chosen] for name, draws in (local | self.quantities).items()}
        return {"coef": units.to_data(np.asarray(self.tasks.mean[chosen])), **others}

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        estimate = self.em_estimate
        stats = in_double(
            _sufficient_stats, estimate.bound, joint, estimate.values, observed, state
        )
        # Seeds made from the labels give a task the same draws however its rows were batched.
        seeds = np.zeros(joint.num_tasks, np.uint32)
        seeds[: len(names)] = [zlib.crc32(name.encode()) for name in names]
        sample = in_double(_draw_tasks, joint, self.values, stats, seeds, self._keys)
        return stats, _marginals(sample)

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        observed = _without_atom_sites(observed)
        return in_double(_predict_tasks, joint, self.values, observed, state, chosen, self._keys)


def _population(joint: Joint, sample: Sample, average: AnyArray, seed: int) -> Estimate:
    def in_data_units(average: AnyArray) -> Floats:
        return joint.units.coefficients.to_population(np.hstack([average, sample.common]))

    mean = in_data_units(average).mean(axis=0)
    with jax.enable_x64(True):
        is_sample = averages_a_sample(analyse(joint), joint.prior)
    if is_sample:  # The Bayesian bootstrap adds the error of taking these tasks for all.
        weights = np.random.default_rng(seed).dirichlet(np.ones(joint.num_tasks), len(average))
        average = np.einsum("dk,dkf->df", weights, sample.coef)
    return Estimate(mean, in_data_units(average).std(axis=0))


def _marginals(sample: Sample) -> TaskMarginals:
    """Return the draws as equally weighted point masses. Memberships are averaged."""
    return TaskMarginals(
        log_responsibilities=None,
        mean=sample.coef,
        cov=None,
        with_common=None,
        local_stats=sample.local_stats,
        local={
            name: draws if is_drawn(name) else draws.mean(axis=0, keepdims=True)
            for name, draws in sample.local.items()
        },
    )


def _without_atom_sites(observed: ObservedData) -> ObservedData:
    """Drop EM's posterior of the atoms, since each draw has values for them."""
    return observed._replace(atom_sites=None)


class _EStep(NamedTuple):
    """The E-step at one value of the shared sites."""

    evaluation: Evaluation
    factorisation: Factorisation
    result: EStepResult


def _e_step(
    joint: Joint, values: Values, observed: ObservedData, state: VariationalState, bound: str = ""
) -> _EStep:
    """Run the E-step. `bound` is needed only if `observed` has rows."""
    evaluation = joint.evaluate(values)
    factorisation = Factorisation.of(joint, evaluation.shared, observed, state)
    result = expect(joint, evaluation.shared, observed, factorisation, bound)
    return _EStep(evaluation, factorisation, result)


@partial(jit, static_argnames="bound")
def _sufficient_stats(
    bound: str, joint: Joint, values: Values, observed: ObservedData, state: VariationalState
) -> SufficientStats:
    e_step = _e_step(joint, values, observed, state, bound)
    return remember(e_step.factorisation, e_step.result, observed.atom_sites)


@jit
def _draw_tasks(
    joint: Joint, draws: Values, sufficient_stats: SufficientStats, seeds: Array, keys: Array
) -> Sample:
    """Draw every task once for each draw of the shared sites."""
    observed = _without_atom_sites(sufficient_stats.observed())
    state = VariationalState(None, None, sufficient_stats.families)

    def draw(values_and_key: tuple[Values, Array]) -> Sample:
        values, key = values_and_key
        e_step = _e_step(joint, values, observed, state)
        shared = e_step.evaluation.shared
        e_step_inputs = e_step.factorisation.e_step_inputs(shared)
        width = max(total for total, _ in widths(shared.mixture, e_step_inputs))

        def noise_of_task(seed: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, seed), (1 + width,))

        for_label, standard_normal = jnp.split(jax.vmap(noise_of_task)(seeds), [1], axis=1)
        drawn = draw_each(shared.mixture, e_step_inputs, [standard_normal] * len(e_step_inputs))
        return assemble(
            joint,
            e_step.evaluation,
            drawn,
            e_step.result.log_responsibilities,
            e_step.result.local_stats,
            jax.scipy.special.ndtr(for_label[:, 0]),
            key,
        )

    return jax.lax.map(draw, (draws, keys))


@jit
def _predict_tasks(
    joint: Joint,
    draws: Values,
    observed: ObservedData,
    state: VariationalState,
    chosen: Array,
    keys: Array,
) -> TaskMarginals:
    """For each draw of the shared sites, draw the chosen tasks' labels but keep their Gaussians."""

    def draw(values_and_key: tuple[Values, Array]) -> TaskMarginals:
        values, key = values_and_key
        result = _e_step(joint, values, observed, state).result
        label = choose(result.log_responsibilities[:, chosen], jax.random.uniform(key))
        return TaskMarginals(
            log_responsibilities=None,
            mean=pick(label, result.moments.mean[:, chosen]),
            cov=pick(label, result.moments.cov[:, chosen]),
            with_common=None,
            local_stats=pick(label, result.local_stats[:, chosen]),
            local={},
        )

    return jax.lax.map(draw, (draws, keys))
