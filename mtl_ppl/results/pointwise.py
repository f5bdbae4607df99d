"""Each row's log-likelihood, or a new response for it, under each of some given draws.

The draws are those that users see, by name and in the data's units. Putting them back into the
likelihood's own NumPyro statements serves every likelihood, and the prior's draws too.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro import handlers

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import round_up
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import TASK_PLATE
from mtl_ppl.results.training_rows import TrainingRows

_CELLS_AT_ONCE = 1 << 21


class _Block(NamedTuple):
    """Some rows, in the data's units."""

    design: Any
    task: Any
    offset: Any
    y: Any
    trials: Any


class Pointwise:
    """The likelihood of a record's rows under `draws`, whose first axis runs over the draws.

    Attributes:
        discrete: Whether the likelihood's responses are whole numbers.
    """

    def __init__(self, joint: Joint, record: TrainingRows, labels: pd.Index, draws: Values) -> None:
        self._record, self._task = record, record.task(labels)
        self._model = joint.likelihood, joint.units.response
        self._shape = len(draws["coef"]), len(record)
        widest = max(len(draws["coef"]), len(joint.terms.names))
        self._step = min(round_up(len(record)), max(1, _CELLS_AT_ONCE // widest))
        sites, self.discrete = examine_likelihood(joint, {n: x[0] for n, x in draws.items()})
        # Without the prior's sites, fits under different priors share their compilations.
        self._draws = {n: x for n, x in draws.items() if n in ("coef", "common", *sites)}

    def log_likelihood(self) -> Floats:
        """Return draws by rows. A row of weight w counts w times, as it did in the fit."""
        values = self._by_block(_log_likelihood, None)
        values *= self._record.weights
        return values

    def responses(self, rng: np.random.Generator) -> Floats:
        """Return one new response per draw and row, on the scale of the predictions."""
        return self._by_block(_responses, rng)

    def _by_block(self, function: Any, rng: np.random.Generator | None) -> Floats:
        result, draws = np.empty(self._shape), self._on_device()
        for start, block in self._blocks():
            keys = () if rng is None else (random_keys(rng, len(result)),)
            part = in_double(function, *self._model, draws, block, *keys)
            part = part if rng is None else self._model[0].decode(part)
            result[:, start : start + self._step] = part[:, : result.shape[1] - start]
        return result

    def _on_device(self) -> Values:
        with jax.enable_x64(True):
            return jax.device_put(self._draws)

    def _blocks(self) -> Iterator[tuple[int, _Block]]:
        """Yield blocks of one size, so that one compilation serves. The last repeats a row."""
        record = self._record
        columns = self._task, record.offset, record.y, record.trials
        for start in range(0, len(record), self._step):
            design = record.design(start, start + self._step)
            rows = np.minimum(np.arange(self._step), len(design) - 1)
            others = (None if column is None else column[start + rows] for column in columns)
            yield start, _Block(design[rows], *others)


def examine_likelihood(joint: Joint, draw: Values) -> tuple[list[str], bool]:
    """Return the likelihood's sites, and whether it is discrete. This compiles nothing."""
    found, one = [], np.ones(1)

    def run(draw: Values, block: _Block) -> None:
        with handlers.block(), handlers.trace() as trace:
            distribution = _distribution(joint.likelihood, joint.units.response, draw, block)
        found.append((list(trace), bool(distribution.is_discrete)))

    row = _Block(np.ones((1, len(joint.terms.names))), np.zeros(1, int), one, one, one)
    with jax.enable_x64(True):
        jax.eval_shape(run, draw, row)
    return found[0]


def _distribution(
    likelihood: BaseLikelihood, unit: Array, draw: Values, rows: _Block
) -> dist.Distribution:
    coef = draw["coef"]
    x, z = jnp.split(rows.design, [coef.shape[1]], axis=1)
    predictor = (x * coef[rows.task]).sum(axis=1) + z @ draw.get("common", jnp.zeros(0))
    with handlers.substitute(data=draw):
        params = likelihood.sample_shared(unit)
        params = likelihood.sample_local(numpyro.plate(TASK_PLATE, len(coef)), params, rows.task)
    return likelihood.distribution(predictor + rows.offset, params, rows.trials)


@partial(jax.jit, static_argnames="likelihood")
def _log_likelihood(likelihood: BaseLikelihood, unit: Array, draws: Values, rows: _Block) -> Array:
    def score(draw: Values) -> Array:
        distribution = _distribution(likelihood, unit, draw, rows)
        # Some discrete distributions index by the value, and so need integers.
        return distribution.log_prob(rows.y.astype(int) if distribution.is_discrete else rows.y)

    with handlers.block():
        return jax.lax.map(score, draws)


@partial(jax.jit, static_argnames="likelihood")
def _responses(
    likelihood: BaseLikelihood, unit: Array, draws: Values, rows: _Block, keys: Array
) -> Array:
    def respond(given: tuple[Values, Array]) -> Array:
        return _distribution(likelihood, unit, given[0], rows).sample(given[1])

    with handlers.block():
        return jax.lax.map(respond, (draws, keys))
