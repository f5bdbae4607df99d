"""Whether another distribution of the noise would fit the rows clearly better.

Each row's predictor is drawn from its posterior. If the model is right, the responses then differ
from those draws exactly as the likelihood says, whatever the prior and however few rows a task
has. Each alternative adds one parameter, and is fitted to the same draws.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, precision_of
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.likelihoods.negative_binomial import NegativeBinomial
from mtl_ppl.likelihoods.poisson import Poisson
from mtl_ppl.results.task_index.base import Asked
from mtl_ppl.support.deferred import optimize, stats
from mtl_ppl.support.messages import listing

_NUM_DRAWS = 8
_MAX_ROWS = 20_000
# An alternative is reported if it gains this much log-likelihood: in all, which chance does not
# explain, and per row, below which it would change little.
_MIN_GAIN = 6.0
_MIN_GAIN_PER_ROW = 0.015
# An outlier pulls its task's fit away from the other rows. So it looks like a noisy task unless the
# task has this many rows beyond those that its coefficients use up.
_MIN_SPARE_ROWS = 6
_LOG_DF_RANGE = (0.0, 6.0)
_LOG_CONCENTRATION_RANGE = (-5.0, 14.0)
_NUM_NAMED_TASKS = 3


class _Rows(NamedTuple):
    """Fitted rows, and posterior draws of their predictors."""

    table: Table
    y: Floats  # as the likelihood codes it
    eta: Floats  # draws by rows

    def total(self, log_likelihoods: Floats) -> float:
        """Return the weighted sum over the rows, averaged over the draws."""
        return float(log_likelihoods.mean(axis=0) @ self.table.weights)

    def is_clear(self, gain: float) -> bool:
        return gain > max(_MIN_GAIN, _MIN_GAIN_PER_ROW * self.table.weights.sum())


class _Maximum(NamedTuple):
    """An alternative's best value of its extra parameter, and its log-likelihood there."""

    parameter: float
    log_likelihood: float


def noise_advice(fit: Fit, tasks: Tasks, likelihood: BaseLikelihood, is_wide: bool) -> str | None:
    """Return how the noise departs from the fit's likelihood and what to try, or None."""
    if not isinstance(likelihood, Gaussian | Poisson | Binomial):
        return None
    state = state_of(fit)
    table = _some_tasks(data_of(tasks).table)
    rng = np.random.default_rng(0)
    # Beside further factors, a predictor's variance is worked out only if it is asked for.
    asked: Asked = "density" if table.groups else "average"
    eta = state.per_row(table, None, "prior", lambda eta, *_: _draws(eta, rng), asked)
    rows = _Rows(table, state.coded_response(table), eta[:, table.kept])
    if isinstance(likelihood, Gaussian):
        return _normal_advice(rows, likelihood, is_wide)
    if isinstance(likelihood, Poisson):
        return _poisson_advice(rows, is_wide)
    return _binomial_advice(rows)


def _normal_advice(rows: _Rows, likelihood: Gaussian, is_wide: bool) -> str | None:
    """Compare normal errors with Student-t ones, and with a noise level for each task."""
    table, weights = rows.table, rows.table.weights
    errors = (rows.y - rows.eta) * np.sqrt(precision_of(table.precision))
    if not (variance := rows.total(errors**2) / weights.sum()) > 0:
        return None
    squares = errors**2 / variance
    counts = _task_sums(table.task, weights)
    by_row = _student_t(squares, np.ones(len(weights)), weights)
    by_task = _student_t(np.array([_task_sums(table.task, weights * s) for s in squares]), counts)
    normal = rows.total(-(squares + np.log(2 * np.pi)) / 2)
    assumed = by_task.log_likelihood if likelihood.per_task else normal
    if not rows.is_clear(max(by_row.log_likelihood, by_task.log_likelihood) - assumed):
        return None

    for_rows, for_tasks = "transforming the response", "scaling the response within each task"
    if not is_wide:
        for_tasks = "Gaussian(per_task=True)"
        if table.precision is None:
            for_rows = f"Likelihood(f) with dist.StudentT noise, or {for_rows}"
    furthest = pd.unique(table.task[np.argsort(-squares.mean(axis=0))])[:_NUM_NAMED_TASKS]
    where = f"The furthest rows are in tasks {listing(table.labels[furthest])}."
    leverage = np.average(errors.var(axis=0), weights=weights) / variance
    spare_rows = (1 - leverage) * np.median(counts[table.task])
    if spare_rows < _MIN_SPARE_ROWS and not likelihood.per_task:
        return (
            "The noise has outlying rows or differs by task, which look alike in tasks this small. "
            f"{where} Check them, and try {for_rows}, or {for_tasks}."
        )
    if by_task.log_likelihood > by_row.log_likelihood:
        low, high = np.sqrt(stats.chi2.ppf([0.1, 0.9], by_task.parameter))
        return (
            f"The noise differs by task: its sd is about {high / low:.1f} times as large at the "
            f"90th percentile of the tasks as at the 10th. Try {for_tasks}."
        )
    return (
        "The noise has heavy tails or outlying rows, like a Student-t with "
        f"{by_row.parameter:.1f} degrees of freedom. {where} Check them, and try {for_rows}."
    )


def _poisson_advice(rows: _Rows, is_wide: bool) -> str | None:
    """Compare Poisson counts with negative binomial ones."""
    best = _maximise(
        lambda size: rows.total(NegativeBinomial().log_mass(rows.eta, rows.y, np.array(size)))
    )
    if not rows.is_clear(best - rows.total(Poisson().log_mass(rows.eta, rows.y))):
        return None
    remedy = "Gaussian() on log(1 + y)" if is_wide else "NegativeBinomial()"
    return f"The counts are overdispersed: they vary more than Poisson() allows. Try {remedy}."


def _binomial_advice(rows: _Rows) -> str | None:
    """Compare binomial successes with beta-binomial ones."""
    assert rows.table.trials is not None
    y, trials = rows.y, rows.table.trials
    p = special.expit(rows.eta).clip(1e-12, 1 - 1e-12)
    best = _maximise(
        lambda size: rows.total(stats.betabinom.logpmf(y, trials, size * p, size * (1 - p)))
    )
    if not rows.is_clear(best - rows.total(stats.binom.logpmf(y, trials, p))):
        return None
    return (
        "The successes are overdispersed: they vary more than Binomial() allows. Look for a "
        "missing term. Try NegativeBinomial() with log(trials) as the offset if successes are "
        "rare, and otherwise Gaussian() on the log odds."
    )


def _student_t(squares: Floats, counts: Floats, weights: Floats | float = 1.0) -> _Maximum:
    """Fit a Student-t's degrees of freedom and scale to groups of errors that share a variance.

    `squares` has each group's sum of squares, as draws by groups, and `counts` its size.
    """

    def log_likelihood(df: float, variance: float) -> float:
        constant = special.gammaln((df + counts) / 2) - special.gammaln(df / 2)
        constant -= counts / 2 * np.log(np.pi * df * variance)
        misfit = np.log1p(squares / (df * variance)).mean(axis=0)
        return float(np.sum(weights * (constant - (df + counts) / 2 * misfit)))

    result = optimize.minimize(
        lambda logs: -log_likelihood(*np.exp(logs)) / np.sum(weights * counts),
        x0=[np.log(5.0), np.log(0.6)],
        bounds=[_LOG_DF_RANGE, (-20.0, 5.0)],
    )
    return _Maximum(float(np.exp(result.x[0])), log_likelihood(*np.exp(result.x)))


def _maximise(log_likelihood: Callable[[float], float]) -> float:
    """Return the highest log-likelihood that any concentration gives."""
    result = optimize.minimize_scalar(
        lambda log: -log_likelihood(np.exp(log)),
        bounds=_LOG_CONCENTRATION_RANGE,
        options={"xatol": 0.02},
    )
    return -float(result.fun)


def _some_tasks(table: Table) -> Table:
    """Return the rows of evenly spaced tasks, and few enough of them to be quick."""
    sizes = np.bincount(table.task)
    most_per_task = max(100, _MAX_ROWS // len(sizes))
    stride = -(-np.minimum(sizes, most_per_task).sum() // _MAX_ROWS)
    draw = np.random.default_rng(0).random(len(table.task))
    return table.only((table.task % stride == 0) & (draw * sizes[table.task] < most_per_task))


def _draws(eta: NormalMixture, rng: np.random.Generator) -> Floats:
    """Return draws of each row's predictor, in pairs that lie either side of a mean."""
    mean, variance, log_weights = np.broadcast_arrays(eta.mean, eta.variance, eta.log_weights)
    shape = _NUM_DRAWS // 2, mean.shape[1]
    below = np.exp(log_weights).cumsum(axis=0)[:-1, None]
    drawn = (below < rng.random(shape)).sum(axis=0), np.arange(shape[1])
    step = np.sqrt(variance[drawn]) * rng.standard_normal(shape)
    return np.vstack([mean[drawn] + step, mean[drawn] - step])


def _task_sums(task: Indices, values: Floats) -> Floats:
    return np.bincount(task, values).astype(float)
