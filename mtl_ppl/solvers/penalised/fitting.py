"""Fit `JointSparse` under `MAP()`, where the prior acts as a penalty on the loss."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.gaussian import NoiseParams
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.solvers.penalised.noise import prediction_sd
from mtl_ppl.solvers.penalised.reading import Reading
from mtl_ppl.solvers.penalised.solver import Solution, solve
from mtl_ppl.solvers.penalised.tuning import cross_validated
from mtl_ppl.solvers.wide.posterior import RowPointPosterior
from mtl_ppl.support.messages import listing, progress_bar, warn
from mtl_ppl.support.refusals import no_new_tasks
from mtl_ppl.support.types import Values


@dataclass(frozen=True, eq=False)
class Selection(RowPointPosterior):
    """The penalised solver's result: a point estimate in which unused features are zero."""

    def require_prior_for(self, new: pd.Index) -> None:
        if len(new):
            raise no_new_tasks(self.joint.prior, new)

    def adapted(self, observations: SparseRows, source: Indices, touched: Indices) -> "Selection":
        """Solve again at the same strength. The penalty couples the tasks, so all may change."""
        reading = Reading.of(self.joint, observations, _prior_of(self.joint).p)
        solution = solve(reading.objective, float(self.reported["strength"]))
        for message in _warnings(solution):
            warn(message)
        mean = reading.coefficients(solution)
        reported = self.reported | _common(self.joint, mean)
        return replace(self, observations=observations, mean=mean, reported=reported)


def fit_penalised(problem: Problem, seed: int, progress: bool | None, max_steps: int) -> Run:
    """Minimise the loss plus the prior's penalty, in at most `max_steps` proximal steps."""
    joint = problem.joint
    fixed = _fixed_values(joint)
    prior = _prior_of(joint)
    reading = Reading.of(joint, problem.observations, prior.p)
    objective = reading.objective
    strength = fixed.get("strength", prior.strength)
    with progress_bar("Choosing the strength", None, progress) as bar:
        strength = strength or cross_validated(objective, seed, bar)
    solution = solve(objective, strength, max_steps=max_steps)

    reported = {"strength": np.float64(strength)}
    params = None
    if joint.likelihood.has_units:
        unit = joint.units.response
        sd = fixed.get("noise_sd") or unit * prediction_sd(objective, strength, solution)
        reported["noise_sd"] = np.float64(sd)
        params = NoiseParams(np.array([sd]), np.array([unit]))
    outcome = Outcome(
        solution.stop_reason,
        -np.array(solution.history),
        warnings=_warnings(solution),
        diagnostics={"features in use": len(solution.features)},
    )
    mean = reading.coefficients(solution)
    posterior = Selection(
        joint=joint,
        observations=problem.observations,
        params=params,
        reported=reported | _common(joint, mean),
        mean=mean,
    )
    return Run(posterior, outcome)


def _prior_of(joint: Joint) -> JointSparse:
    assert isinstance(joint.prior, JointSparse)
    return joint.prior


def _common(joint: Joint, mean: Floats) -> Values:
    """Return any common coefficients in the data's units, under the name that a fit reports."""
    common = joint.units.coefficients.to_data(mean[0])[len(joint.terms.varying) :]
    return {"common": common} if len(common) else {}


def _fixed_values(joint: Joint) -> dict[str, float]:
    """Return what `priors=` fixes, and refuse whatever the solver would have to ignore."""
    names = ["strength"] * (_prior_of(joint).strength is None)
    names += ["noise_sd"] * joint.likelihood.has_units
    for name, value in joint.overrides.items():
        if name not in names or not isinstance(value, np.ndarray) or value.ndim or value <= 0:
            allowed = f"only fix {listing(names)} at a positive number" if names else "fix nothing"
            raise ValueError(
                f"Under MAP(), {joint.prior} cannot use what priors= gives for {name!r}: it can "
                f"{allowed}. NUTS() takes distributions too."
            )
    return {name: float(value) for name, value in joint.overrides.items()}


def _warnings(solution: Solution) -> tuple[str, ...]:
    if solution.converged:
        return ()
    return (
        f"The feature selection did not converge ({solution.stop_reason}): its objective may "
        f"exceed the minimum by a fraction {solution.gap:.1g}. Raise the strength, or drop nearly "
        "collinear features.",
    )
