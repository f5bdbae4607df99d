"""Averages of rows' linear predictors, as linear combinations of the coefficients.

A million rows of one task then cost no more than one, and under a normal posterior nothing need be
drawn at all.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.products import Products
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.joint_draws import JointDraws
from mtl_ppl.posteriors.marginals import Common
from mtl_ppl.results.task_index.base import Wanted, by_factor

_MOST_LOADINGS = 1 << 26


class Cells(NamedTuple):
    """What some combinations take of one factor: a cell for each pair of one and a level."""

    totals: sparse.csr_array  # combinations by cells, with a 1 for each cell
    level: Indices  # among the wanted ones
    weights: Design  # cells by the factor's terms


class Combinations(NamedTuple):
    """Linear combinations of the coefficients in standard units."""

    of_factors: list[Cells]
    of_common: Floats  # combinations by common terms

    @classmethod
    def of(
        cls,
        joints: Sequence[Joint],
        tables: Sequence[Table],
        shares: Sequence[sparse.csc_array],
        wanted: Sequence[Wanted],
    ) -> "Combinations":
        """Return the sums over the tables of their predictors, each times its `shares`."""
        entries = [own.tocoo() for own in shares]
        of_factors, of_common = [], np.zeros(0)
        for joint, levels, *rows in zip(joints, wanted, *map(by_factor, tables), strict=True):
            count, width = len(levels.labels), len(joint.terms.varying)
            pairs = [
                own.row.astype(np.int64) * count + locate(x.labels, levels.labels)[x.task[own.col]]
                for own, x in zip(entries, rows, strict=True)
            ]
            cell, distinct = pd.factorize(np.concatenate(pairs))
            parts = []
            for own, x, cells in zip(
                entries,
                rows,
                np.split(cell, np.cumsum([len(own) for own in pairs[:-1]])),
                strict=True,
            ):
                places = cells, own.col if x.row is None else x.row[own.col]
                by_cell = sparse.csr_array((own.data, places), (len(distinct), x.design.shape[0]))
                parts.append(by_cell @ joint.units.standard_design(x.design))
            weights = reduce(add, parts)
            combination, level = np.divmod(distinct, count)
            ones, shape = np.ones(len(level)), (shares[0].shape[0], len(level))
            totals = sparse.csr_array((ones, (combination, np.arange(len(level)))), shape)
            of_factors.append(Cells(totals, level, weights[:, :width]))
            if joint is joints[0]:
                of_common = as_dense(totals @ weights[:, width:])
        return cls(of_factors, of_common)

    @property
    def num_cells(self) -> int:
        return sum(len(own.level) for own in self.of_factors)

    @property
    def of_one_task(self) -> Floats:
        """The combinations of the vector of `OneTask`, if each factor has a single level."""
        task, *further = (as_dense(own.totals @ own.weights) for own in self.of_factors)
        return np.hstack([task, self.of_common, *further])

    def of_draws(self, draws: JointDraws) -> Floats:
        """Return draws by combinations."""
        values = draws.common @ self.of_common.T
        for (totals, level, weights), effects in zip(self.of_factors, draws.effects, strict=True):
            products = Products(weights, np.arange(len(level)), level, effects.shape[1])
            values += products.of_draws(effects) @ totals.T
        return values

    def under_normal(self, posterior: GaussianPosterior, position: Indices) -> NormalMixture | None:
        """Return their distributions, given the wanted tasks' positions, unless that is too large.

        A cell's own variance includes what it takes from the linear block. The cells have that
        error in common, so it is taken out of each, and their loadings on it are added up instead.
        """
        ((totals, level, weights),) = self.of_factors
        _, num_tasks, width = posterior.tasks.mean.shape
        if max(num_tasks, len(level)) * width * len(posterior.root) > _MOST_LOADINGS:
            return None
        task, weights, common = position[level], as_dense(weights), posterior.common
        marginals = posterior.tasks._replace(with_common=None, excess_cov=None)
        (mean,), (variance,), _ = marginals.predictor(Common(np.zeros((1, 0)), None), weights, task)
        loadings = np.einsum("nf,nfl->nl", weights, posterior.loadings()[task])
        apart = (variance - (loadings**2).sum(axis=1)).clip(0)
        together = totals @ loadings + self.of_common @ common.root
        return NormalMixture(
            mean=(totals @ mean + self.of_common @ common.mean[0])[None],
            variance=(totals @ apart + (together**2).sum(axis=1))[None],
            log_weights=np.zeros((1, len(together))),
        )
