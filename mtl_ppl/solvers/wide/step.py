"""One step of the wide solver's empirical Bayes: the posterior, then new EP sites and variances."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.fixed_point import ApproximateStep, State
from mtl_ppl.optimize.stopping import NotFiniteError
from mtl_ppl.solvers.wide import ep_sites
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Means, WideForm, over
from mtl_ppl.solvers.wide.layout import TaskLayout
from mtl_ppl.solvers.wide.reading import PriorValues
from mtl_ppl.solvers.wide.relative import LocalStats
from mtl_ppl.solvers.wide.variances import LOGISTIC_VARIANCE, Variances
from mtl_ppl.support.concurrency import cached_property

# Each step solves for the posterior means only until this fraction of the distance remains.
_SOLVE_TOLERANCE = 0.1
# The fraction of its full update that each EP site takes.
_SITE_DAMPING = 0.8
# With no more trials a row than this, on average, the classes can often be separated.
_FEW_TRIALS = 10


class WideIterate(NamedTuple):
    """The posterior at the state that a step started from."""

    means: Means
    sites: EPSites
    log_evidence: float


@dataclass
class Stepper:
    """Takes steps, each of which starts its inner iterations where the last one's ended."""

    likelihood: BaseLikelihood
    layout: TaskLayout
    variances: Variances
    form_type: type[WideForm]
    bar: tqdm
    history: list[float] = field(default_factory=list)  # the log evidence at every step
    form: WideForm | None = None
    means: Means | None = None
    # Each predictor at the last step, over the standard deviation of its response.
    standardised: Floats | float = np.inf

    @cached_property
    def is_separable(self) -> bool:
        """Whether the coefficients are so many that they could separate almost any labels.

        That takes half as many as there are rows (Cover 1965), and the prior then sets the size of
        the predictors. With fewer the rows do, and sites that followed the prior would run away.
        """
        variances = self.variances
        vectors = variances.num_tasks if variances.layers.own else 1 + variances.layers.rank
        return 2 * vectors * variances.used.sum() > len(self.layout.observations.y)

    def site_scale(self, state: State, values: PriorValues) -> float:
        """Return the unit in which the state holds the EP sites.

        The sites of separable binary rows widen along with the prior. Others, and those of counts
        or of many trials, stay where the data puts them.
        """
        rows = self.layout.observations
        trials = rows.weights * (1.0 if rows.trials is None else rows.trials)
        is_binary = self.likelihood.is_logistic and trials.mean() <= _FEW_TRIALS
        return self.variances.scale(state, values) if is_binary and self.is_separable else 1.0

    def __call__(self, state: State) -> ApproximateStep[WideIterate]:
        observations, variances = self.layout.observations, self.variances
        is_exact = self.likelihood.exact
        state = variances.scales.feasible(state)
        values = variances.scales.prior(state)
        prior, scale = variances.normal(state, values), self.site_scale(state, values)
        if is_exact:
            sites = ep_sites.of_noise(observations, np.log(values.noise) / 2)
        else:
            sites = ep_sites.decode(state, scale)
        self.form = form = self.form_type(self.layout, prior, sites.precision, self.form)
        self.means = means = form.solve(sites.shift, self.means, _SOLVE_TOLERANCE)
        assessment = form.assess(variances.detail(rows=not is_exact))
        # The posterior mean and variance of each observation's predictor.
        mean = self.layout.products.forward(means.coef(prior.weights))
        variance = assessment.predictor_variance

        noise = None
        if is_exact:
            count = observations.weights.sum()
            misfit = sites.precision @ (observations.y - observations.offset - mean) ** 2
            noise = LocalStats(misfit, count - sites.precision @ variance)
            of_rows = -(misfit + count * np.log(2 * np.pi * values.noise)) / 2
        else:
            refitted, correction = ep_sites.refit(
                self.likelihood, observations, sites, mean, variance
            )
            of_rows = sites.log_value(mean) + correction
        proposal, of_laplace = variances.updated(state, values, form, means, assessment, noise)
        penalty = np.vdot(means.shared, over(means.shared, prior.shared))
        penalty += np.vdot(means.own, over(means.own, prior.own))
        log_evidence = of_rows + of_laplace - (penalty + assessment.log_det) / 2
        if not np.isfinite(log_evidence):
            raise NotFiniteError("The evidence is not finite.")

        noise_variance = 1 / sites.precision if is_exact else LOGISTIC_VARIANCE
        standardised = mean / np.sqrt(variance + noise_variance)
        changes = [abs(proposal[name] - state[name]) for name in variances.scales.scalars]
        changes.append(np.sqrt(np.mean((standardised - self.standardised) ** 2)))
        if not is_exact:
            damped = EPSites(
                precision=sites.precision + _SITE_DAMPING * (refitted.precision - sites.precision),
                shift=sites.shift + _SITE_DAMPING * (refitted.shift - sites.shift),
            )
            if self.is_separable:
                before = variances.scale(state, values)
                proposal = variances.with_longer_scale_step(before, proposal, variance)
            proposal = proposal | ep_sites.encode(damped, scale)
        self.standardised = standardised
        self.history.append(log_evidence)
        self.bar.update()
        return ApproximateStep(
            proposal=proposal,
            change=max(changes),
            extras=WideIterate(means, sites, log_evidence),
            objective=log_evidence + variances.log_prior(state, values),
        )
