"""One step of empirical Bayes on wide data: the posterior, then better sites and variances."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.iteration import State, Step
from mtl_ppl.solvers.wide import ep_sites as sites
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Means, WideForm, over
from mtl_ppl.solvers.wide.layout import TaskLayout
from mtl_ppl.solvers.wide.relative import LocalStats
from mtl_ppl.solvers.wide.variances import LOGISTIC_VARIANCE, Variances

# Of the distance from the posterior means, the share that a step leaves.
_ROUGH = 0.1
_SITE_STEP = 0.8


class WideIterate(NamedTuple):
    means: Means
    sites: EPSites
    log_evidence: float


@dataclass
class Stepper:
    """Takes steps, each starting its inner iterations where the last one's ended."""

    likelihood: BaseLikelihood
    layout: TaskLayout
    variances: Variances
    kind: type[WideForm]
    bar: tqdm
    history: list[float] = field(default_factory=list)
    form: WideForm | None = None
    means: Means | None = None
    standard: Any = np.inf  # each predictor over the spread of its response

    def __call__(self, state: State) -> Step:
        cells, variances, exact = self.layout.cells, self.variances, self.likelihood.exact
        state = variances.feasible(state)
        prior, scale = variances.normal(state), variances.scale(state)
        now = sites.of_noise(cells, state["noise_sd"]) if exact else sites.decode(state, scale)
        self.form = form = self.kind(self.layout, prior, now.precision, self.form)
        self.means = means = form.solve(now.shift, self.means, _ROUGH)
        seen = form.assess(variances.detail)
        mean, variance = self.layout.products.forward(means.coef(prior.weights)), seen.cell_variance

        noise = None
        if exact:
            count, misfit = (
                cells.weights.sum(),
                now.precision @ (cells.y - cells.offset - mean) ** 2,
            )
            noise = LocalStats(misfit, count - now.precision @ variance)
            of_rows = -misfit / 2 - count * (state["noise_sd"] + np.log(2 * np.pi) / 2)
        else:
            better, correction = sites.refit(self.likelihood, cells, now, mean, variance)
            of_rows = now.log_value(mean) + correction
        proposal, of_laplace = variances.updated(state, form, means, seen, noise)
        penalty = sum(np.vdot(x, over(x, v)) for x, v in zip(means, prior, strict=False))
        log_evidence = of_rows + of_laplace - (penalty + seen.log_det) / 2
        if not np.isfinite(log_evidence):
            raise FloatingPointError(
                "The evidence is not finite. Check that the values in priors= suit the data's "
                "units, or use standardize=True."
            )

        standard = mean / np.sqrt(variance + (1 / now.precision if exact else LOGISTIC_VARIANCE))
        changes = [abs(proposal[name] - state[name]) for name in variances.hyperpriors.learned]
        changes.append(np.sqrt(np.mean((standard - self.standard) ** 2)))
        if not exact:
            damped = EPSites(*(x + _SITE_STEP * (y - x) for x, y in zip(now, better, strict=True)))
            proposal = variances.hastened(state, proposal, variance) | sites.encode(damped, scale)
        self.standard = standard
        self.history.append(log_evidence)
        self.bar.update()
        merit = log_evidence + variances.log_prior(state)
        return Step(proposal, max(changes), WideIterate(means, now, log_evidence), merit)
