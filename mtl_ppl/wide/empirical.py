"""Empirical Bayes on wide data: the sites and the variances, iterated to their fixed point."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.messages import progress_bar
from mtl_ppl.outcome import Outcome, Run, StopReason
from mtl_ppl.wide import route, sites
from mtl_ppl.wide.blocks import Layout, in_use
from mtl_ppl.wide.form import Form, Means, over
from mtl_ppl.wide.gaussian import WideGaussian
from mtl_ppl.wide.hyperpriors import Hyperpriors
from mtl_ppl.wide.iteration import State, Step, settle
from mtl_ppl.wide.problem import WideProblem
from mtl_ppl.wide.relative import Tally
from mtl_ppl.wide.sites import Sites
from mtl_ppl.wide.variances import Variances

# Of the distance from the posterior means, what a step leaves, and what the last one does.
_ROUGH, _EXACT = 0.02, 1e-8
_LEAST_TOLERANCE = 1e-6
_STEPS_BEFORE_BASIS = 3
_SITE_STEP = 0.8


class Settings(NamedTuple):
    max_steps: int
    tolerance: float  # in nats per row
    hyperprior: bool = True
    at_mode: bool = False  # of the sources


class _Found(NamedTuple):
    means: Means
    sites: Sites
    log_evidence: float


class _Stepper:
    """Takes steps, each starting its inner iterations where the last one's ended."""

    def __init__(
        self,
        likelihood: BaseLikelihood,
        layout: Layout,
        variances: Variances,
        kind: type[Form],
        bar: tqdm,
    ) -> None:
        self.likelihood, self.layout, self.variances, self.kind = (
            likelihood,
            layout,
            variances,
            kind,
        )
        self.bar, self.history = bar, list[float]()
        self.form: Form | None = None
        self.means: Means | None = None
        self.predictor: Any = np.inf

    def __call__(self, state: State) -> Step:
        cells, variances, exact = self.layout.cells, self.variances, self.likelihood.exact
        now = (
            sites.of_noise(cells, np.exp(state["noise_sd"]))
            if exact
            else sites.decode(state, variances.scale(state))
        )
        prior = variances.normal(state)
        self.form = form = self.kind(self.layout, prior, now.precision, self.form)
        self.means = means = form.solve(now.shift, self.means, _ROUGH)
        seen = form.assess(variances.detail)
        mean, variance = self.layout.products.forward(means.coef(prior.weights)), seen.cell_variance
        penalty = sum(np.vdot(x, over(x, v)) for x, v in zip(means, prior, strict=False))
        log_evidence = -(penalty + seen.log_det) / 2
        noise = None
        if exact:
            misfit = now.precision @ (cells.y - cells.offset - mean) ** 2
            noise = Tally(misfit, cells.weights.sum() - now.precision @ variance)
            log_evidence -= misfit / 2 + cells.weights.sum() * (
                state["noise_sd"] + np.log(2 * np.pi) / 2
            )
        else:
            better, correction = sites.refit(self.likelihood, cells, now, mean, variance)
            log_evidence += now.log_value(mean) + correction
            better = Sites(*(x + _SITE_STEP * (y - x) for x, y in zip(now, better, strict=True)))
        updated, of_laplace = variances.updated(state, form, means, seen, noise)
        log_evidence += of_laplace
        proposal = updated | (sites.encode(better, variances.scale(state)) if noise is None else {})
        if not np.isfinite(log_evidence):
            raise FloatingPointError(
                "The evidence is not finite. Check that the values in priors= suit the data's "
                "units, or use standardize=True."
            )

        # The larger of the move of the predictors, in their own spread, and that of any scale.
        moved = np.sqrt(np.mean((mean - self.predictor) ** 2) / (np.mean(variance) + 1e-300))
        change = max(moved, *(abs(proposal[n] - state[n]) for n in variances.hyperpriors.starts))
        self.predictor = mean
        self.history.append(log_evidence)
        self.bar.update()
        merit = log_evidence + sum(f(state[n]) for n, f in variances.hyperpriors.learned.items())
        return Step(proposal, change, _Found(means, now, log_evidence), merit)


def fit_empirical(problem: WideProblem, settings: Settings, progress: bool | None) -> Run:
    """Return the posterior of the coefficients at the estimate of their variances."""
    joint, layers = problem.joint, problem.layers
    assert layers is not None
    route.require_room(joint.num_tasks, len(joint.terms.names), layers.rank)
    cells, places = problem.cells, np.arange(len(joint.terms.names))
    intercept = places == joint.terms.varying_intercept
    slopes = (places < len(joint.terms.varying)) & ~intercept
    # A feature that no row has keeps its prior, so the iteration leaves it out.
    used = in_use(cells.design) | ~slopes
    layout = Layout(replace(cells, design=cells.design[:, np.flatnonzero(used)]), slopes[used])
    lengths = (cells.design**2 @ slopes.astype(float))[cells.row]
    norm = np.sqrt(np.average(lengths, weights=cells.weights)) or 1.0
    hyperpriors = Hyperpriors.of(problem, norm, not settings.hyperprior)
    capped = cells.shared and not joint.likelihood.exact
    variances = Variances(
        layers,
        hyperpriors,
        slopes[used],
        intercept[used],
        joint.num_tasks,
        capped,
        settings.at_mode,
    )
    state, units = variances.start(), {}
    kind = route.form_for(layout.cells, layers, len(variances.normal(state).shared))
    if not joint.likelihood.exact:
        state |= sites.encode(sites.first(joint.likelihood, cells), variances.scale(state))

    tolerance = np.sqrt(max(settings.tolerance, _LEAST_TOLERANCE))
    with progress_bar("EM", None, progress) as bar:
        stepper = _Stepper(joint.likelihood, layout, variances, kind, bar)
        if layers.rank:
            for _ in range(_STEPS_BEFORE_BASIS):
                state, _, found, _ = stepper(state)
            state = variances.with_loadings(state, found.means)
        units = {name: _typical(state[name]) for name in ("loadings", *sites.KEYS) if name in state}
        state, step, converged = settle(stepper, state, units, settings.max_steps, tolerance)

    found, history = step.found, np.array(stepper.history)
    history -= cells.weights.sum() * np.log(joint.units.response)
    prior = variances.normal(state)
    means = kind(layout, prior, found.sites.precision, stepper.form).solve(
        found.sites.shift, found.means, _EXACT
    )
    whole = replace(variances, slopes=slopes, intercept=intercept)
    state = variances.widened(state, used, slopes)
    form = kind(Layout(cells, slopes), whole.normal(state), found.sites.precision, stepper.form)
    means = Means(*(_widened(x, used) for x in means))
    posterior = WideGaussian.at(joint, whole, state, form, found.sites, means)
    reason = StopReason.CONVERGED if converged else StopReason.STEP_LIMIT
    warnings = (
        ()
        if converged
        else (f"EM did not converge ({reason}). Raise max_steps, or keep the hyperprior.",)
    )
    return Run(posterior, Outcome(reason, history, float(history[-1]), warnings=warnings))


def _typical(values: Floats) -> float:
    return float(np.sqrt((values**2).sum() / max(values.size, 1))) or 1.0


def _widened(values: Floats, used: Any) -> Floats:
    result = np.zeros((len(values), len(used)))
    result[:, used] = values
    return result
