"""The posterior of a single task that stands for the population: the typical one, or a random one.

It is a mixture of normals over one vector, which has the varying and the common coefficients, and
then an effect for each term of each further factor. It is fitted to draws, because every kind of
posterior can make those, and is then given the means and standard errors of `Fit.population`.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.joint_draws import JointDraws, SharedDraws, batches, kept_draws
from mtl_ppl.results.combinations import Combinations
from mtl_ppl.results.sources import Source
from mtl_ppl.results.task_index.base import (
    QUADRATURE_VALUES,
    Asked,
    PredictedRows,
    Predictor,
    TaskIndex,
    Wanted,
)
from mtl_ppl.support.concurrency import cached_property

_MOST_DRAWS, _FEWEST_DRAWS = 4000, 250
# The values that the draws may hold, and that may be drawn for an average over the tasks.
_MOST_KEPT, _MOST_DRAWN = 20_000_000, 200_000_000
# So many of the fitted tasks lend their times or covariates to a random new one.
_MOST_LENDERS = 200


def number_of_draws(posterior: Posterior, values_per_draw: int, most: int = _MOST_KEPT) -> int:
    """Return how many draws to summarise: all of a sampler's, or as many as are affordable."""
    if posterior.kept_shape is not None:
        return int(np.prod(posterior.kept_shape))
    return int(np.clip(most // max(values_per_draw, 1), _FEWEST_DRAWS, _MOST_DRAWS))


def shared_draws_of(posterior: Posterior) -> SharedDraws:
    """Return the draws that tables and the typical task are made from, the same at every call."""
    size = len(posterior.joint.terms.names) + sum(map(np.size, posterior.reported.values()))
    return posterior.draw_shared(number_of_draws(posterior, size), np.random.default_rng(0))


@dataclass(frozen=True, eq=False)
class Normals:
    """A mixture of normal vectors in standard units. Draws are components with no spread."""

    weights: Float[np.ndarray, " components"]
    mean: Float[np.ndarray, "components entries"]
    root: Float[np.ndarray, "components entries errors"]  # root @ root.T is the covariance
    params: PyTree  # the likelihood's, in each component

    @classmethod
    def of(cls, draws: Floats, params: PyTree, stratum: Indices | None) -> "Normals":
        """Return a normal for the draws of each stratum, or with no strata the draws themselves."""
        if stratum is None:
            return cls(
                np.full(len(draws), 1 / len(draws)), draws, draws[..., None][..., :0], params
            )
        _, labels, counts = np.unique(stratum, return_inverse=True, return_counts=True)
        shares = (labels == np.arange(len(counts))[:, None]) / counts[:, None]
        mean = shares @ draws
        root = np.zeros((*mean.shape, min(draws.shape[1], counts.max())))
        for label, count in enumerate(counts):
            errors = (draws[labels == label] - mean[label]) / np.sqrt(count)
            upper = np.asarray(np.linalg.qr(errors, mode="r"))
            root[label, :, : len(upper)] = upper.T
        params = jax.tree.map(lambda x: np.tensordot(shares, x, 1), params)
        return cls(counts / len(draws), mean, root, params)

    def along(self, design: Design) -> NormalMixture:
        """Return the distribution of each row's product with the vector."""
        count, size, width = self.root.shape
        loadings = design @ self.root.transpose(1, 0, 2).reshape(size, count * width)
        variance = (loadings.reshape(design.shape[0], count, width) ** 2).sum(axis=2).T
        log_weights = np.broadcast_to(np.log(self.weights)[:, None], variance.shape)
        return NormalMixture((design @ self.mean.T).T, variance, log_weights)

    def along_sets(self, design: Float[np.ndarray, "sets predictors entries"]) -> NormalMixture:
        """Return `along` for several predictors a row, whose covariance stands as the variance."""
        loadings, mean = design @ self.root[:, None], np.tensordot(self.mean, design, (1, 2))
        log_weights = np.broadcast_to(np.log(self.weights)[:, None], mean.shape[:2])
        return NormalMixture(mean, loadings @ loadings.mT, log_weights)


class OneTask(Source):
    """A source for rows that have no labels."""

    @abstractmethod
    def _fitted_to_draws(self) -> Normals: ...

    @cached_property
    def distribution(self) -> Normals:
        return self._fitted_to_draws()

    def _distribution_for(self, asked: Asked) -> Normals:
        return self.distribution

    def predictor(self, table: Table, asked: Asked) -> Predictor:
        normals, joint = self._distribution_for(asked), self.index.posterior.joint
        rows_table, stats_size = table.by_alternative(), joint.likelihood.local_stats_size

        def predicted(places: Indices, eta: NormalMixture) -> list[PredictedRows]:
            no_rows = np.zeros((len(normals.mean), len(places), stats_size))
            return [PredictedRows(places, eta, no_rows, normals.params)]

        def of_rows(rows: slice) -> list[PredictedRows]:
            places = np.arange(*rows.indices(len(rows_table.task)))
            of_design = rows if rows_table.row is None else rows_table.row[rows]
            design = joint.units.standard_design(rows_table.design[of_design])
            further = zip(self.index.joints[1:], table.groups.values(), strict=True)
            if columns := [own.units.standard_design(x.design[rows]) for own, x in further]:
                design = np.hstack([as_dense(design), *columns])
            return predicted(places, normals.along(design))

        def of_sets(places: Indices, design: Floats) -> list[PredictedRows]:
            return predicted(places, normals.along_sets(design))

        count, _, width = normals.root.shape
        values = count * (QUADRATURE_VALUES + width) + table.design.size // max(len(table.task), 1)
        # Wide data is too large for a dense design of each set.
        return Predictor(of_rows, values, of_sets if self.index.posterior.analysis else None)

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        normals, joints = self.distribution, self.index.joints
        count, size, width = normals.root.shape
        chosen = kept_draws(count, number, rng)
        if width:
            chosen = rng.choice(count, number, p=normals.weights)
        terms = joints[0].terms
        widths = [
            len(terms.varying),
            len(terms.common),
            *(len(x.terms.varying) for x in joints[1:]),
        ]
        for batch in batches(number, size):
            own = chosen[batch]
            vectors, errors = normals.mean[own], rng.standard_normal((len(own), width))
            for component in np.unique(own) if width else ():
                vectors[own == component] += errors[own == component] @ normals.root[component].T
            varying, common, *further = np.split(vectors, np.cumsum(widths[:-1]), axis=1)
            yield JointDraws(
                effects=tuple(x[:, None] for x in (varying, *further)),
                common=common,
                params=jax.tree.map(itemgetter(own), normals.params),
                local_stats=np.zeros((len(own), 1, joints[0].likelihood.local_stats_size)),
            )

    def distribution_of(
        self, combinations: Combinations, wanted: Sequence[Wanted]
    ) -> NormalMixture | None:
        normals = self.distribution
        return normals.along(combinations.of_one_task) if normals.root.size else None

    def _vectors(self, population: Floats) -> Floats:
        """Return the vectors for coefficients in the data's units, with no further effects."""
        joint = self.index.posterior.joint
        is_shown = ~np.isin(np.arange(len(joint.terms.names)), joint.terms.zero_mean)
        standard = joint.units.coefficients.to_standard(np.where(is_shown, population, 0.0))
        further = sum(len(own.terms.varying) for own in self.index.joints[1:])
        return np.pad(standard, ((0, 0), (0, further)))


class TypicalTask(OneTask):
    """The task whose coefficients are the population's, with every further effect at zero."""

    def _fitted_to_draws(self) -> Normals:
        draws = population_draws(self.index, shared_draws_of(self.index.posterior))
        return Normals.of(self._vectors(draws.coefficients), draws.params, draws.stratum)

    def _distribution_for(self, asked: Asked) -> Normals:
        if asked != "average":
            return self.distribution
        posterior = self.index.posterior
        params = jax.tree.map(lambda x: np.mean(x, axis=0, keepdims=True), posterior.params)
        return Normals.of(self._vectors(posterior.population.mean[None]), params, None)


class RandomTask(OneTask):
    """A new task, under a prior that needs its time or covariates: those of a random fitted one.

    If the prior ties the tasks together, as in time, a new task in the place of a fitted one has
    that one's coefficients. The same goes for each further factor.
    """

    def _fitted_to_draws(self) -> Normals:
        index, rng = self.index.merged, np.random.default_rng(0)
        wanted = []
        for labels, traits in zip(index.labels_by_factor, index.traits, strict=True):
            lenders = np.sort(rng.permutation(len(labels))[:_MOST_LENDERS])
            position = lenders if traits and traits.coupled else np.full(len(lenders), -1)
            wanted.append(Wanted(labels[lenders], position, None))
        number = number_of_draws(index.posterior, index.posterior.values_per_draw, _MOST_DRAWN)
        pieces = []
        for batch in index.draws(wanted, number, rng):
            each = np.arange(len(batch.common))
            task, *further = (x[each, rng.integers(x.shape[1], size=len(x))] for x in batch.effects)
            pieces.append((np.hstack([task, batch.common, *further]), batch.params))
        vectors, params = jax.tree.map(lambda *x: np.concatenate(x), *pieces)
        vectors += self._vectors(index.posterior.population.mean[None]) - vectors.mean(axis=0)
        return Normals.of(vectors, params, None)


class PopulationDraws(NamedTuple):
    """See `SharedDraws`."""

    coefficients: Float[np.ndarray, "draws terms"]
    params: PyTree
    stratum: Indices | None


def population_draws(index: TaskIndex, shared: SharedDraws) -> PopulationDraws:
    """Return draws in the data's units, with exactly the fit's means and standard errors."""
    posterior = index.posterior
    if shared.population is None:
        standard = _averages_of_tasks(index.merged)
    else:
        standard = PopulationDraws(shared.population, shared.params, shared.stratum)
    draws = posterior.joint.units.coefficients.to_population(standard.coefficients)
    errors = draws - draws.mean(axis=0)
    sd = errors.std(axis=0)
    scale = np.divide(posterior.population_sd, sd, out=np.zeros_like(sd), where=sd > 0)
    return standard._replace(coefficients=posterior.population.mean + scale * errors)


def _averages_of_tasks(index: TaskIndex) -> PopulationDraws:
    posterior, rng = index.posterior, np.random.default_rng(0)
    fitted = np.arange(index.num_fitted)
    if not len(fitted):
        raise ValueError(
            "Under this prior the population is the average of the fitted tasks, and the fit was "
            "saved without any. Save the original fit with rows=True."
        )
    wanted = [Wanted(own[:0], fitted[:0], None) for own in index.labels_by_factor]
    wanted[0] = Wanted(index.labels[fitted], fitted, None)
    number = number_of_draws(posterior, posterior.values_per_draw, _MOST_DRAWN)
    pieces = []
    for batch in index.draws(wanted, number, rng):
        weights = np.full((len(batch.common), len(fitted)), 1 / len(fitted))
        if posterior.population_is_of_a_sample:  # as in the Bayesian bootstrap
            weights = rng.dirichlet(np.ones(len(fitted)), len(weights))
        average = np.einsum("dk,dkf->df", weights, batch.effects[0])
        pieces.append((np.hstack([average, batch.common]), batch.params))
    population, params = jax.tree.map(lambda *x: np.concatenate(x), *pieces)
    stratum = np.zeros(number, np.intp) if posterior.kept_shape is None else None
    return PopulationDraws(population, params, stratum)
