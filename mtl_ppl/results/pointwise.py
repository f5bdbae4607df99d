"""Each row's log-likelihood, or a new response for it, under each of some given draws.

The draws are those that users see, by name and in the data's units. They are substituted into the
likelihood's own NumPyro statements, so the same code serves every likelihood, and serves draws from
the prior as well as from the posterior.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float, Int
from numpyro import handlers

from mtl_ppl.core.groups import prefix_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import round_up
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.priors.sites import TASK_PLATE
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

_VALUES_AT_ONCE = 1 << 21


class _Columns(NamedTuple):
    """What a further grouping factor has of some rows."""

    design: Float[AnyArray, "rows terms"]
    level: Int[AnyArray, " rows"]


class _Rows(NamedTuple):
    """Some rows, in the data's units."""

    design: Float[AnyArray, "rows *alternatives terms"]
    task: Int[AnyArray, " rows"]
    offset: Float[AnyArray, " rows *alternatives"]
    y: Float[AnyArray, " rows"]
    trials: Float[AnyArray, " rows"] | None
    further: dict[str, _Columns]  # by the name of the factor's effects among the draws


@jax.tree_util.register_static
@dataclass(frozen=True)
class LikelihoodTrace:
    """What running a likelihood's NumPyro statements shows."""

    sites: tuple[str, ...]
    is_discrete: bool


class Pointwise:
    """The likelihood of a fit's training rows under `draws`, whose first axis is the draws.

    `labels` are those of the tasks, and `levels` those of each further grouping factor.

    Attributes:
        discrete: Whether the likelihood's responses are whole numbers.
    """

    def __init__(
        self,
        joint: Joint,
        training_rows: TrainingRows,
        labels: pd.Index,
        draws: Values,
        levels: Mapping[str, pd.Index] = MappingProxyType({}),
    ) -> None:
        self._likelihood = joint.likelihood
        self._noise_unit = joint.units.noise
        self._training_rows = training_rows
        self._task = training_rows.task(labels)
        self._num_draws = len(draws["coef"])
        self._further: dict[str, _Columns] = {}
        if joint.terms.groups:
            groupings = training_rows.as_table(labels, levels).groups
            for name, _ in joint.terms.groups:
                own = groupings[name]
                self._further[f"{prefix_of(name)}coef"] = _Columns(own.design, own.level)
        widest = max((own.design.shape[1] for own in self._further.values()), default=1)
        values_per_row = max(self._num_draws * widest, len(joint.terms.names))
        values_per_row *= training_rows.most_alternatives or 1
        self._rows_at_once = min(
            round_up(len(training_rows)), max(1, _VALUES_AT_ONCE // values_per_row)
        )
        trace = trace_likelihood(joint, {name: x[0] for name, x in draws.items()})
        self.discrete = trace.is_discrete
        # Without the prior's sites, fits under different priors share their compilations.
        needed = ("coef", "common", *trace.sites, *self._further)
        self._draws = {name: x for name, x in draws.items() if name in needed}

    def log_likelihood(self) -> Floats:
        """Return draws by rows. A row of weight w counts w times, as it did in the fit."""
        values = self._evaluate(
            partial(in_double, _log_likelihood, self._likelihood, self._noise_unit)
        )
        values *= self._training_rows.weights
        return values

    def responses(self, rng: np.random.Generator) -> Floats:
        """Return one new response per draw and row, on the scale of the predictions."""

        def simulate(draws: Values, rows: _Rows) -> Floats:
            keys = random_keys(rng, self._num_draws)
            coded = in_double(_responses, self._likelihood, self._noise_unit, draws, rows, keys)
            return self._likelihood.decode(np.asarray(coded))

        return self._evaluate(simulate)

    def _evaluate(self, function: Callable[[Values, _Rows], AnyArray]) -> Floats:
        """Return draws by rows, from a function of all the draws and a few rows."""
        num_rows = len(self._training_rows)
        result = np.empty((self._num_draws, num_rows))
        with jax.enable_x64(True):
            draws = device_put(self._draws)
        for start, rows in self._batches():
            values = function(draws, rows)
            result[:, start : start + self._rows_at_once] = values[:, : num_rows - start]
        return result

    def _batches(self) -> Iterator[tuple[int, _Rows]]:
        """Yield each batch of rows, with the position of its first.

        The last batch is padded by repeating a row, so that all share one compilation.
        """
        training_rows, size = self._training_rows, self._rows_at_once
        offset, y, trials = training_rows.offset, training_rows.y, training_rows.trials
        for start in range(0, len(training_rows), size):
            if training_rows.most_alternatives:
                design, own_offset = training_rows.alternatives(start, start + size)
            else:
                design, own_offset = training_rows.design(start, start + size), offset[start:]
            within_batch = np.minimum(np.arange(size), len(design) - 1)
            chosen = start + within_batch
            rows = _Rows(
                design=design[within_batch],
                task=self._task[chosen],
                offset=own_offset[within_batch],
                y=y[chosen],
                trials=None if trials is None else trials[chosen],
                further=jax.tree.map(itemgetter(chosen), self._further),
            )
            yield start, rows


def trace_likelihood(joint: Joint, draw: Values) -> LikelihoodTrace:
    """Run the likelihood's statements on one abstract row, which compiles nothing."""
    one = np.ones(1)
    design = np.ones((1, len(joint.terms.names)))
    row = _Rows(design=design, task=np.zeros(1, int), offset=one, y=one, trials=one, further={})
    with jax.enable_x64(True):
        return _trace.eval_shape(joint.likelihood, joint.units.noise, draw, row)


@partial(jit, static_argnames="likelihood")
def _trace(
    likelihood: BaseLikelihood, noise_unit: Array, draw: Values, rows: _Rows
) -> LikelihoodTrace:
    with handlers.block(), handlers.trace() as trace:
        distribution = _distribution(likelihood, noise_unit, draw, rows, _of_others(draw, rows))
    return LikelihoodTrace(tuple(trace), bool(distribution.is_discrete))


def _of_others(draws: Values, rows: _Rows) -> Array:
    """Return what the common terms and further factors add to each predictor, for all draws."""
    coef = draws["coef"]
    common = draws.get("common", jnp.zeros((*coef.shape[:-2], 0)))
    added = jnp.tensordot(common, rows.design[..., coef.shape[-1] :], (-1, -1))
    for name, own in rows.further.items():
        added += (draws[name][..., own.level, :] * own.design).sum(axis=-1)
    return added


def _distribution(
    likelihood: BaseLikelihood, noise_unit: Array, draw: Values, rows: _Rows, of_others: Array
) -> dist.Distribution:
    """Return the distribution of the rows' responses under one draw, given its `_of_others`."""
    coef = draw["coef"]
    task = jnp.asarray(rows.task)
    predictor = jnp.einsum("n...f,nf->n...", rows.design[..., : coef.shape[1]], coef[task])
    predictor += of_others
    with handlers.substitute(data=draw):
        params = likelihood.sample_shared(noise_unit)
        params = likelihood.sample_local(numpyro.plate(TASK_PLATE, len(coef)), params, task)
    return likelihood.distribution(predictor + rows.offset, params, rows.trials)


@partial(jit, static_argnames="likelihood")
def _log_likelihood(
    likelihood: BaseLikelihood, noise_unit: Array, draws: Values, rows: _Rows
) -> Array:
    def log_prob(own: tuple[Values, Array]) -> Array:
        draw, of_others = own
        distribution = _distribution(likelihood, noise_unit, draw, rows, of_others)
        # Some discrete distributions index by the value, and so need integers.
        return distribution.log_prob(rows.y.astype(int) if distribution.is_discrete else rows.y)

    with handlers.block():
        return jax.lax.map(log_prob, (draws, _of_others(draws, rows)))


@partial(jit, static_argnames="likelihood")
def _responses(
    likelihood: BaseLikelihood, noise_unit: Array, draws: Values, rows: _Rows, keys: Array
) -> Array:
    def sample(own: tuple[Values, Array, Array]) -> Array:
        draw, of_others, key = own
        return _distribution(likelihood, noise_unit, draw, rows, of_others).sample(key)

    with handlers.block():
        return jax.lax.map(sample, (draws, _of_others(draws, rows), keys))
