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

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.draws import Sample, assemble, draw_each, pick, widths
from mtl_ppl.core.e_step import Absorption, Expected, Memory, Observed, State, expect, remember
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.mixture import choose
from mtl_ppl.posteriors.base import Posterior, in_double, is_drawn, random_keys
from mtl_ppl.posteriors.marginals import Beliefs, Common, Estimate
from mtl_ppl.posteriors.sampled.alignment import aligned
from mtl_ppl.priors.base import Values


class SharedDraw(NamedTuple):
    values: Values  # of the free sites
    params: Any
    average: Any  # of the varying coefficients

    @classmethod
    def of(cls, joint: Joint, evaluation: Evaluation, sample: Sample) -> "SharedDraw":
        blend, _, params = evaluation.shared
        average = sample.coef.mean(axis=0)
        if outline_of(joint).learns_average:
            means = blend.join([family.mean for family in blend.families])
            average = sample.shares @ means
        return cls(evaluation.values, params, average)


@dataclass(frozen=True, eq=False)
class SampledPosterior(Posterior):
    """Arrays lead with an axis of draws, chain after chain."""

    values: Values
    quantities: Values
    num_chains: int
    seed: int

    @classmethod
    def of(
        cls, mode: Posterior, sample: Sample, shared: SharedDraw, num_chains: int, seed: int
    ) -> "SampledPosterior":
        if not np.isfinite(sample.coef).all():
            raise FloatingPointError(
                "Some draws of the coefficients are not finite. Check that the prior, and any "
                "guide, is proper and has a density for every value of its sites."
            )
        joint, groups = mode.joint, (shared.values, sample.reported, sample.local)
        reference = mode.anchor.values | {name: x[0] for name, x in mode.tasks.local.items()}
        with jax.enable_x64(True):
            turned = aligned(joint, groups[0] | groups[1] | groups[2], reference)
        values, reported, local = ({n: turned.get(n, x) for n, x in own.items()} for own in groups)
        terms = joint.units.coefficients.to_data(np.hstack([shared.average, sample.common]))
        return cls(
            joint,
            mode.anchor,
            mode.memory,
            _beliefs(sample._replace(local=local)),
            Common(sample.common, np.zeros((sample.common.shape[1], 0))),
            shared.params,
            Estimate(terms.mean(axis=0), terms.std(axis=0)),
            jax.tree.map(lambda draws: draws.mean(axis=0), reported),
            values,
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
        self, joint: Joint, observed: Observed, state: State, names: Sequence[str]
    ) -> tuple[Memory, Beliefs]:
        anchor = self.anchor
        memory = in_double(_remember, anchor.bound, joint, anchor.values, observed, state)
        # Keys tied to the labels make a task's draws independent of how its rows arrived.
        seeds = np.zeros(joint.num_tasks, np.uint32)
        seeds[: len(names)] = [zlib.crc32(name.encode()) for name in names]
        return memory, _beliefs(in_double(_infer, joint, self.values, memory, seeds, self._keys))

    def foresee(self, joint: Joint, observed: Observed, state: State, chosen: Indices) -> Beliefs:
        given = observed._replace(kept=None), state, chosen, self._keys
        return in_double(_foresee, joint, self.values, *given)

    @property
    def _keys(self) -> Any:
        return random_keys(np.random.default_rng(self.seed), self._num_draws)


def _beliefs(sample: Sample) -> Beliefs:
    local = {
        n: x if is_drawn(n) else x.mean(axis=0, keepdims=True) for n, x in sample.local.items()
    }
    return Beliefs(None, sample.coef, None, None, sample.tally, local)


def _e_step(
    joint: Joint, values: Values, observed: Observed, state: State, bound: str = ""
) -> tuple[Evaluation, Absorption, Expected]:
    evaluation = joint.evaluate(values)
    absorption = Absorption.of(joint, evaluation.shared, observed, state)
    return evaluation, absorption, expect(joint, evaluation.shared, observed, absorption, bound)


@partial(jax.jit, static_argnames="bound")
def _remember(bound: str, joint: Joint, values: Values, observed: Observed, state: State) -> Memory:
    return remember(*_e_step(joint, values, observed, state, bound)[1:], observed.kept)


@jax.jit
def _infer(joint: Joint, draws: Values, memory: Memory, seeds: Array, keys: Array) -> Sample:
    # Each draw has its own atoms, so what EM kept of them is left out.
    observed, state = memory.observed()._replace(kept=None), State(None, None, memory.families)

    def draw(given: tuple[Values, Array]) -> Sample:
        evaluation, absorption, expected = _e_step(joint, given[0], observed, state)
        blend, situations = evaluation.shared.blend, absorption.situations(evaluation.shared)
        shape = (max(widths(blend, situations))[0] + 1,)
        normal = jax.vmap(lambda seed: jax.random.normal(jax.random.fold_in(given[1], seed), shape))
        first, white = jnp.split(normal(seeds), [1], axis=1)
        drawn = draw_each(blend, situations, [white] * len(situations))
        uniform = jax.scipy.special.ndtr(first[:, 0])
        return assemble(
            joint, evaluation, drawn, expected.log_shares, expected.tally, uniform, given[1]
        )

    return jax.lax.map(draw, (draws, keys))


@jax.jit
def _foresee(
    joint: Joint, draws: Values, observed: Observed, state: State, chosen: Array, keys: Array
) -> Beliefs:
    def draw(given: tuple[Values, Array]) -> Beliefs:
        expected = _e_step(joint, given[0], observed, state)[2]
        label = choose(expected.log_shares[:, chosen], jax.random.uniform(given[1]))
        parts = expected.moments.mean, expected.moments.cov, expected.tally
        mean, cov, tally = (pick(label, part[:, chosen]) for part in parts)
        return Beliefs(None, mean, cov, None, tally, {})

    return jax.lax.map(draw, (draws, keys))
