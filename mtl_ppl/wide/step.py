"""One step of empirical Bayes on wide data: the posterior, then better sites and variances."""

from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.wide import sites
from mtl_ppl.wide.blocks import Layout
from mtl_ppl.wide.form import Form, Means, over
from mtl_ppl.wide.iteration import State, Step
from mtl_ppl.wide.relative import Tally
from mtl_ppl.wide.sites import Sites
from mtl_ppl.wide.variances import LOGISTIC_VARIANCE, Variances

# Of the distance from the posterior means, the share that a step leaves.
_ROUGH = 0.1
_SITE_STEP = 0.8


class Found(NamedTuple):
    means: Means
    sites: Sites
    log_evidence: float


class Stepper:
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
        state = variances.feasible(state)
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
        steps = [abs(updated[name] - state[name]) for name in variances.hyperpriors.learned]
        if not exact:
            updated = variances.hastened(state, updated, 2 * np.mean(variance) / LOGISTIC_VARIANCE)
        proposal = updated | (sites.encode(better, variances.scale(state)) if noise is None else {})
        if not np.isfinite(log_evidence):
            raise FloatingPointError(
                "The evidence is not finite. Check that the values in priors= suit the data's "
                "units, or use standardize=True."
            )

        # Each predictor in the spread of its response, which stretching them all leaves alone.
        standard = mean / np.sqrt(variance + (1 / now.precision if exact else LOGISTIC_VARIANCE))
        change = max([np.sqrt(np.mean((standard - self.predictor) ** 2)), *steps])
        self.predictor = standard
        self.history.append(log_evidence)
        self.bar.update()
        merit = log_evidence + variances.log_prior(state)
        return Step(proposal, change, Found(means, now, log_evidence), merit)
