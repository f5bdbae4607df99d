"""Learn a kernel's amplitude and lengthscales from the marginal likelihood of exact processes.

The model for this has one function that all tasks share plus one for each task, with the same
kernel and an amplitude each, beside the intercepts, the common terms and noise. It is evaluated on
a few dense batches of rows, taken as independent, so its cost is bounded. It is NumPy, so that it
compiles nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.features import Linear, Nystrom, squared_exponential
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.landmarks import evenly, landmarks_for
from mtl_ppl.data.scales import centre_and_scale
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.priors.base import Working
from mtl_ppl.support.deferred import optimize
from mtl_ppl.support.saving import FEWEST_ROWS

LANDMARKS = 200
_MOST_ROWS, _BATCH, _ROWS_OF_A_TASK = 2000, 200, 50
# Of a log lengthscale, around that of √D standard deviations for D inputs.
_LENGTH_SD = 1.5
_FIRST_LENGTHS = (0.1, 0.3, 1.0, 3.0)
# The scales are the shared function's, the tasks' own, their intercepts' and the noise's.
_FIRST_SCALES = np.array([0.5, 0.5, 0.5, 0.5])
_SCALE_RANGE, _LENGTH_RANGE = (1e-3, 1e2), (1e-3, 1e3)


class _Batch(NamedTuple):
    x: Floats
    common: Floats  # standardised, with any intercept's column
    same_task: Floats
    target: Floats
    precision: Floats
    weights: Floats  # how often the row occurs


@dataclass(frozen=True, eq=False)
class KernelFit:
    """What the kernels are learned from. None of it depends on the rows' order or labels."""

    distinct: Floats  # inputs, in sorted order
    frequencies: Floats  # the fraction of the rows that has each of them
    landmarks: Floats
    has_intercept: bool  # that varies
    batches: tuple[_Batch, ...]

    @classmethod
    def of(cls, table: Table, terms: Terms, working: Working | None) -> "KernelFit":
        """Summarise the table. With no response, the kernels keep their default scales."""
        used, row = np.unique(
            np.arange(len(table.task)) if table.row is None else table.row, return_inverse=True
        )
        design, place = np.unique(as_dense(table.design[used]), axis=0, return_inverse=True)
        frequencies = np.bincount(place[row], table.weights) / table.weights.sum()
        x = design[:, terms.inputs]
        distinct, same = np.unique(x, axis=0, return_inverse=True)
        batches: tuple[_Batch, ...] = ()
        if working is not None:
            common = np.delete(design, terms.inputs, axis=1)
            centre, scale = centre_and_scale(common, frequencies, terms.intercept is not None)
            common = np.where((common == 1).all(axis=0), 1.0, (common - centre) / scale)
            batches = _batches(x, common, _sample(table, place[row], working))
        varies = terms.varying_intercept is not None
        # In multi-output data, all the tasks have an input because they have the same row.
        is_shared = np.zeros(len(distinct), dtype=bool)
        if table.row is None:
            pairs = np.unique(same[place] * len(table.labels) + table.task)
            is_shared = np.bincount(pairs // len(table.labels)) >= FEWEST_ROWS
        return cls(
            distinct=distinct,
            frequencies=np.bincount(same, frequencies).astype(float),
            landmarks=landmarks_for(distinct, is_shared, LANDMARKS),
            has_intercept=varies,
            batches=batches,
        )

    @property
    def probes(self) -> Floats:
        """Some of the distinct inputs, at which to judge the features."""
        return evenly(self.distinct, _MOST_ROWS)

    def linear(self) -> Linear:
        unit = Linear(*centre_and_scale(self.distinct, self.frequencies, self.has_intercept), 1.0)
        if not self.batches:
            return unit
        kernels = [unit(batch.x) @ unit(batch.x).T for batch in self.batches]

        def objective(point: Floats) -> tuple[float, Floats]:
            value, slope, _ = self._evidence(np.exp(point), kernels)
            return value, slope

        best = _maximise(objective, np.log(_FIRST_SCALES))
        return unit._replace(amplitude=float(np.hypot(*np.exp(best[:2]))))

    def squared_exponential(self, rank: int) -> Nystrom:
        centre, scale = centre_and_scale(self.distinct, self.frequencies, True)
        scale, size = scale * np.sqrt(len(scale)), len(_FIRST_SCALES)
        if not self.batches:
            return Nystrom.on(self.landmarks, scale, 1.0, rank)

        def objective(point: Floats) -> tuple[float, Floats]:
            logs = point[size:]
            inputs = [(batch.x - centre) / (scale * np.exp(logs)) for batch in self.batches]
            kernels = [squared_exponential(z, z) for z in inputs]
            value, slope, kernel_slopes = self._evidence(np.exp(point[:size]), kernels)
            along = -logs / _LENGTH_SD**2
            for z, in_kernel in zip(inputs, kernel_slopes, strict=True):
                # Σᵢⱼ in_kernelᵢⱼ (zᵢ - zⱼ)², with no array of rows by rows by inputs.
                along += 2 * (in_kernel.sum(axis=1) @ z**2 - (z * (in_kernel @ z)).sum(axis=0))
            return value - float(logs @ logs) / (2 * _LENGTH_SD**2), np.append(slope, along)

        starts = [np.log([*_FIRST_SCALES, *[length] * len(scale)]) for length in _FIRST_LENGTHS]
        best = np.exp(_maximise(objective, max(starts, key=lambda point: objective(point)[0])))
        return Nystrom.on(self.landmarks, scale * best[size:], float(np.hypot(*best[:2])), rank)

    def _evidence(
        self, scales: Floats, kernels: list[Floats]
    ) -> tuple[float, Floats, list[Floats]]:
        """Return the log posterior, and its slopes in the log scales and in each log kernel.

        Each scale is HalfNormal(1), and the mode is taken in its logarithm, as EM's are.
        """
        shared, own, level, noise = scales**2
        value, slope, kernel_slopes = np.sum(np.log(scales) - scales**2 / 2), 1 - scales**2, []
        for batch, kernel in zip(self.batches, kernels, strict=True):
            terms = [
                shared * kernel,
                own * kernel * batch.same_task,
                level * self.has_intercept * batch.same_task,
                np.diag(noise / (batch.precision * batch.weights)),
            ]
            factor = linalg.cholesky(sum(terms) + batch.common @ batch.common.T, lower=True)
            lower, _ = linalg.lapack.dpotri(factor, lower=True)
            inverse = lower + np.tril(lower, -1).T
            solved, repeats = inverse @ batch.target, (batch.weights - 1).sum()
            value -= (solved @ batch.target + repeats * np.log(noise)) / 2
            value -= np.log(np.diagonal(factor)).sum()
            twice_slope = np.outer(solved, solved) - inverse  # in the covariance
            slope += [np.vdot(twice_slope, part) for part in terms]
            slope[-1] -= repeats
            kernel_slopes.append(twice_slope * (terms[0] + terms[1]) / 2)
        return value, slope, kernel_slopes


def _maximise(objective: Callable[[Floats], tuple[float, Floats]], start: Floats) -> Floats:
    """Return the best log scales, followed by any log lengthscales."""

    def negative(point: Floats) -> tuple[float, Floats]:
        value, slope = objective(point)
        return -value, -slope

    size = len(_FIRST_SCALES)
    bounds = np.log([_SCALE_RANGE] * size + [_LENGTH_RANGE] * (len(start) - size))
    return optimize.minimize(negative, start, jac=True, method="L-BFGS-B", bounds=bounds).x


def _sample(table: Table, place: Indices, working: Working) -> pd.DataFrame:
    """Return some distinct rows, task after task, as their values alone decide."""
    keys = {"place": place, **working._asdict(), "task": table.task}
    rows = pd.DataFrame(keys | {"weights": table.weights})[working.precision > 0]
    rows = rows.groupby(list(keys), as_index=False).sum()
    # A task's key is a sum of random numbers, one for each of its rows' values.
    value = rows.groupby(list(keys)[:-1]).ngroup()
    rng = np.random.default_rng(0)
    rows["draw"] = rng.integers(2**32, size=len(rows))[value]
    rows["key"] = rows.groupby("task")["draw"].transform("sum") % 2**32
    rows["turn"] = rows.sort_values("draw").groupby("task").cumcount() // _ROWS_OF_A_TASK
    return rows.sort_values(["turn", "key", "task", "draw"]).head(_MOST_ROWS)


def _batches(x: Floats, common: Floats, rows: pd.DataFrame) -> tuple[_Batch, ...]:
    def batch(own: pd.DataFrame) -> _Batch:
        place, task = own["place"].to_numpy(), own["task"].to_numpy()
        return _Batch(
            x=x[place],
            common=common[place],
            same_task=(task[:, None] == task).astype(float),
            target=own["target"].to_numpy(),
            precision=own["precision"].to_numpy(),
            weights=own["weights"].to_numpy(),
        )

    return tuple(batch(rows[start : start + _BATCH]) for start in range(0, len(rows), _BATCH))
