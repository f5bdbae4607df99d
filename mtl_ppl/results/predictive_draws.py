"""Joint draws of rows' linear predictors, expected responses or new responses."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jaxtyping import PyTree
from numpyro import handlers

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.kernels.products import Products
from mtl_ppl.likelihoods.base import BaseLikelihood, RowContext
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.joint_draws import JointDraws, batches
from mtl_ppl.priors.sites import TASK_PLATE
from mtl_ppl.results.separated_rows import narrowing
from mtl_ppl.results.sources import Source
from mtl_ppl.results.task_index.base import Wanted, by_factor
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray

Of = Literal["mean", "predictor", "observation"]

# Compiled code simulates this many responses at a time, so one compilation serves all data.
_SIMULATED_AT_ONCE = 1 << 14


class DrawnRows:
    """Turns draws of the wanted levels into draws of one table's observations.

    Results have the draws first. For choices they have a value for each alternative.
    """

    def __init__(
        self, source: Source, undetermined: Undetermined, table: Table, wanted: Sequence[Wanted]
    ) -> None:
        joints, rows = source.index.joints, table.by_alternative()
        self.table, self._joint, self._offset = table, joints[0], rows.offset
        self._narrowing = narrowing(source, undetermined, table)
        row = np.arange(len(rows.task)) if rows.row is None else rows.row
        self._of_factors, tasks = [], []
        for joint, own, levels in zip(joints, by_factor(rows), wanted, strict=True):
            design, width = joint.units.standard_design(own.design), len(joint.terms.varying)
            tasks.append(locate(own.labels, levels.labels)[own.task])
            self._of_factors.append(Products(design[:, :width], row, tasks[-1], len(levels.labels)))
            if joint is joints[0]:
                self._of_common = Products(design[:, width:], row, np.zeros_like(row), 1)
        self.task = tasks[0]

    def predictors(self, draws: JointDraws) -> Floats:
        """Return the linear predictors in the data's units, offsets included."""
        eta = self._of_common.of_draws(draws.common[:, None])
        for products, effects in zip(self._of_factors, draws.effects, strict=True):
            eta += products.of_draws(effects)
        if self._narrowing is not None:
            eta = self._narrowing.applied(eta)
        if (sets := self.table.alternatives) is None:
            return self._joint.units.predictor_to_data(eta) + self._offset
        eta += self._offset
        if sets.num_classes:  # Only differences between classes are determined.
            eta -= _total(sets, eta) / sets.num_classes
        return eta

    def context(self, draws: JointDraws) -> RowContext:
        return RowContext(draws.params, self.table.trials, draws.local_stats[:, self.task])

    def values(self, draws: JointDraws, of: Of, rng: np.random.Generator) -> Floats:
        eta, likelihood = self.predictors(draws), self._joint.likelihood
        if of == "predictor":
            return eta
        if (sets := self.table.alternatives) is not None:
            if of == "observation":
                eta += rng.gumbel(size=eta.shape)
            eta -= np.maximum.reduceat(eta, sets.starts, axis=1)[:, sets.observation]
            return (eta == 0).astype(float) if of == "observation" else _softmax(sets, eta)
        if of == "mean":
            return likelihood.expected_response(eta, self.context(draws))
        return _responses(likelihood, eta, draws, self.task, self.table.trials, rng)


def draws_by_row(
    source: Source,
    undetermined: Undetermined,
    tables: Sequence[Table],
    of: Of,
    number: int,
    rng: np.random.Generator,
) -> Iterator[list[Floats]]:
    """Yield batches of `DrawnRows.values`, for each table under the same draws."""
    if not any(len(table.task) for table in tables):
        yield [np.zeros((number, 0)) for _ in tables]
        return
    wanted = source.wanted_by(tables)
    each = [DrawnRows(source, undetermined, table, wanted) for table in tables]
    # With streams of their own, the coefficients' draws are the same whatever is made of them.
    of_coefficients, of_responses = rng.spawn(2)
    size = sum(table.num_predictors for table in tables)
    for draws in source.draws(wanted, number, of_coefficients):
        for batch in batches(len(draws.common), size):
            yield [rows.values(draws.select(batch), of, of_responses) for rows in each]


def _total(sets: Alternatives, values: Floats) -> Floats:
    """Return, for each alternative, the sum over its set."""
    return np.add.reduceat(values, sets.starts, axis=1)[:, sets.observation]


def _softmax(sets: Alternatives, eta: Floats) -> Floats:
    terms = np.exp(eta)
    return terms / _total(sets, terms)


class _Entry(NamedTuple):
    """One row under one draw."""

    eta: AnyArray
    params: PyTree
    local_stats: AnyArray
    trials: AnyArray | None
    task_key: AnyArray  # for what the likelihood draws once for each task, such as its noise level
    key: AnyArray


def _responses(
    likelihood: BaseLikelihood,
    eta: Floats,
    draws: JointDraws,
    task: Indices,
    trials: Floats | None,
    rng: np.random.Generator,
) -> Floats:
    if trials is None:
        likelihood.check_trials(None)
    has_trials = np.ones(len(task), bool) if trials is None else ~np.isnan(trials)
    task_keys = random_keys(rng, *draws.local_stats.shape[:2])
    coded = np.empty(eta.size)
    for start in range(0, eta.size, _SIMULATED_AT_ONCE):
        places = np.minimum(np.arange(start, start + _SIMULATED_AT_ONCE), eta.size - 1)
        draw, row = np.divmod(places, len(task))
        entries = _Entry(
            eta=eta[draw, row],
            params=jax.tree.map(itemgetter(draw), draws.params),
            local_stats=draws.local_stats[draw, task[row]],
            trials=None if trials is None else np.nan_to_num(trials[row], nan=1.0),
            task_key=task_keys[draw, task[row]],
            key=random_keys(rng, len(places)),
        )
        coded[places] = in_double(_simulate, likelihood, entries)
    return np.where(has_trials, likelihood.decode(coded.reshape(eta.shape)), np.nan)


@partial(jit, static_argnames="likelihood")
def _simulate(likelihood: BaseLikelihood, entries: _Entry) -> Array:
    def simulate(entry: _Entry) -> Array:
        local = likelihood.local(
            entry.params, jnp.asarray(entry.local_stats)[None], jnp.asarray(entry.task_key)
        )
        with handlers.substitute(data=local):
            plate = numpyro.plate(TASK_PLATE, 1)
            params = likelihood.sample_local(plate, entry.params, jnp.zeros(1, int))
        return likelihood.distribution(jnp.asarray(entry.eta)[None], params, entry.trials).sample(
            entry.key
        )[0]

    with handlers.block():
        return jax.vmap(simulate)(entries)
