"""Joint feature selection at many strengths, and its picture."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.binding import bind
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.evaluation.comparison.plot import AS_TEXT, brief
from mtl_ppl.kernels.row_norms import row_norms
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model, require_tasks
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.results.labelled import Axes
from mtl_ppl.solvers.penalised.reading import Reading
from mtl_ppl.solvers.penalised.tuning import follow, top_strength
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted, progress_bar, require_flag, require_whole, warn

# The least strength over the largest, with more rows per task than features or with fewer.
_LEAST_SHARE = {True: 1e-3, False: 1e-2}
_MOST_NAMED = 10


@dataclass(frozen=True, eq=False, repr=False)
class SelectionPath:
    """The fits of `JointSparse(p, strength)` along a falling sequence of strengths.

    Attributes:
        p: The exponent of the norm over tasks.
        coef: The varying coefficients in the data's units, strength by task by feature. Any
            intercept is among them, as in a fit's `coef`.
        norms: What is penalised, strengths by features: each feature's norm over the tasks, in
            the units of the strength. It is zero where a feature is not selected.
    """

    p: float
    coef: xr.DataArray
    norms: pd.DataFrame

    @property
    def strengths(self) -> Floats:
        """The strengths, largest first."""
        return self.norms.index.to_numpy(copy=True)

    def plot(self, ax: Any = None) -> Any:
        """Draw each feature's norm against the strength, name the first ten, and return `ax`."""
        from matplotlib import pyplot as plt  # noqa: PLC0415 (it is slow to import)
        from matplotlib import ticker  # noqa: PLC0415

        if ax is None:
            _, ax = plt.subplots(figsize=(7.0, 4.0), layout="constrained")
        norms, strengths = self.norms.to_numpy(), self.strengths
        used = np.flatnonzero(norms.any(axis=0))
        entry = (norms[:, used] > 0).argmax(axis=0)
        named, others = np.split(used[np.lexsort((-norms[entry, used], entry))], [_MOST_NAMED])
        marker = "o" if len(strengths) == 1 else None
        lines = ax.plot(strengths, norms[:, named], marker=marker, zorder=3)
        labels = [brief(name) for name in self.norms.columns[named]]
        if len(others):
            faint = {"color": "0.7", "linewidth": 0.6, "marker": marker}
            lines += ax.plot(strengths, norms[:, others], **faint)[:1]
            labels.append(f"{len(others):,} more")
        ax.set(xscale="log", xlabel="strength", ylabel=f"norm over tasks, p = {self.p:g}")
        ax.xaxis.set(inverted=True, minor_formatter=ticker.NullFormatter())
        if strengths[0] < 2000 * strengths[-1]:
            ax.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        if lines:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title": "In order of entry"}
            legend = ax.legend(lines, [""] * len(lines), frameon=False, fontsize="small", **place)
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set(text=label, **AS_TEXT)
        return ax

    def __repr__(self) -> str:
        counts, strengths = (self.norms > 0).sum(axis=1), self.strengths
        return (
            f"SelectionPath(p={self.p:g}; {counted(len(strengths), 'strength')} from "
            f"{strengths[0]:.4g} to {strengths[-1]:.4g}; {counts.iloc[0]:,} to {counts.iloc[-1]:,} "
            f"of {counted(self.norms.shape[1], 'feature')} selected)"
        )


def selection_path(
    tasks: Tasks,
    likelihood: BaseLikelihood,
    p: float = 2.0,
    *,
    strengths: Any = None,
    num_strengths: int = 50,
    max_features: int | None = None,
    standardize: bool = True,
    progress: bool | None = None,
) -> SelectionPath:
    """Fit `JointSparse(p, strength)` under `MAP()` at each strength, starting from the last fit.

    Args:
        tasks: The data.
        likelihood: `Gaussian()`, `Bernoulli()` or `Binomial()`.
        p: The exponent of the norm over tasks, from 1 to `float("inf")`.
        strengths: Positive numbers, which are taken from the largest down. By default they fall
            geometrically from the least that selects nothing to a hundredth of it, or to a
            thousandth if tasks have more rows than features.
        num_strengths: How many of those default strengths there are.
        max_features: End the path at the first strength that selects this many or more.
        standardize: As for `Model`: whether the penalty applies to centred and scaled data.
        progress: Whether to show a progress bar. None shows one if the run is long.
    """
    require_tasks(tasks)
    require_whole("num_strengths", num_strengths, 1)
    require_whole("max_features", 1 if max_features is None else max_features, 1)
    require_flag("standardize", standardize)
    prior, given = JointSparse(p), None if strengths is None else _read_strengths(strengths)
    count = num_strengths if given is None else len(given)
    require_memory(
        2 * count * (tasks.num_tasks + 1) * tasks.num_features,
        f"A path of {counted(count, 'strength')}",
        "Ask for fewer with num_strengths=, or fit JointSparse at one strength.",
    )
    problem = bind(Model(prior, likelihood, standardize=standardize), tasks)
    joint, reading = problem.joint, Reading.of(problem.joint, problem.cells, prior.p)
    if given is None:
        least = _LEAST_SHARE[tasks.num_rows > tasks.num_tasks * tasks.num_features]
        given = top_strength(reading.objective) * np.geomspace(1, least, count)

    solutions = []
    with progress_bar("Path", count, progress) as bar:
        for solution in follow(reading.objective, given):
            solutions.append(solution._replace(eta=np.zeros(0)))
            bar.update()
            if max_features and len(solution.features) >= max_features:
                break
    given = given[: len(solutions)]
    if missed := [s for s, own in zip(given, solutions, strict=True) if not own.converged]:
        warn(
            f"The feature selection did not converge at {counted(len(missed), 'strength')}, from "
            f"{missed[0]:.4g} down. End the path sooner, or drop nearly collinear features."
        )

    coef = np.empty((len(given), tasks.num_tasks, tasks.num_features))
    norms = np.zeros((len(given), len(reading.slopes)))
    for index, solution in enumerate(solutions):
        in_data_units = joint.units.coefficients.to_data(reading.coefficients(solution))
        coef[index] = in_data_units[:, : tasks.num_features]
        norms[index, solution.features] = row_norms(solution.coef, prior.p)
    labelled = Axes(tasks.labels, joint.terms, {}).dataset({"coef": coef}, ("strength",))["coef"]
    features = labelled.indexes["feature"][reading.slopes]
    return SelectionPath(
        prior.p,
        labelled.assign_coords(strength=given),
        pd.DataFrame(norms, pd.Index(given, name="strength"), features),
    )


def _read_strengths(strengths: Any) -> Floats:
    values = np.asarray(strengths)
    is_list = values.dtype.kind in "fiu" and values.ndim == 1 and values.size
    if not (is_list and np.all((values > 0) & np.isfinite(values))):
        raise ValueError(
            f"strengths must be a list of positive numbers, not {strengths!r}. To say how many "
            "there should be, use num_strengths=."
        )
    return np.sort(values.astype(float))[::-1]
