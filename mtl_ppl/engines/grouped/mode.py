"""Find the mode of the shared sites, for a model with several grouping factors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import analyse, coordinates_where
from mtl_ppl.core.groups import without_likelihood
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em import restarts
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.grouped.setup import integration_of, system_of
from mtl_ppl.engines.grouped.start import start_of
from mtl_ppl.engines.grouped.task_prior import Cavities, Tilted, distance_between
from mtl_ppl.likelihoods.adaptive import NORMAL
from mtl_ppl.optimize.damping import Damping
from mtl_ppl.optimize.newton import Summit, climb
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.priors.parts.covariance_prior import CovarianceForm
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.solvers.grouped.objective import Objective, Point
from mtl_ppl.solvers.grouped.order import order_of
from mtl_ppl.solvers.grouped.priors import is_normal
from mtl_ppl.solvers.grouped.rows import RowModel, Sites
from mtl_ppl.solvers.grouped.system import GroupedRows
from mtl_ppl.support.messages import progress_bar

# In nats. The least tolerance under a likelihood whose sites have to settle, and that of a start.
_INEXACT_TOLERANCE, _ROUGH_TOLERANCE = 1e-6, 0.02
# If an exact evaluation takes more seconds than this, the factorised method finds the start.
_COSTLY = 0.03
# In nats. What counts as no change, between rounds of fitting a prior that is not normal.
_SETTLED = 1e-3
_STEPS_PER_ROUND = 10  # what a round counts as, against `max_steps`
# With more varying terms, the normal prior that such a fit starts from has no correlations.
_MOST_CORRELATED = 6


class GroupedMode(NamedTuple):
    at: Point
    history: list[float]
    stop_reason: StopReason
    # These two are given if the tasks' prior is not normal, and `at` then has its surrogates.
    cavities: Cavities | None = None
    tilted: Tilted | None = None

    @property
    def joints(self) -> list[Joint]:
        return [prior.joint for prior in self.at.objective.priors]

    @property
    def log_evidence(self) -> float:
        """With the linear block at its estimate."""
        if self.cavities is None or self.tilted is None:
            return self.at.log_evidence
        of_prior = self.tilted.log_integral - Cavities.of(self.at.solution).log_integral
        return self.at.log_evidence + float(of_prior)


def find_mode(
    problem: Problem,
    joints: Sequence[Joint],
    settings: EMSettings,
    exact: bool,
    seed: int,
    progress: bool | None,
) -> GroupedMode:
    """Maximise the objective, by the `exact` method or by the factorised one."""
    tasks, table = joints[0], problem.table
    rows = GroupedRows.of(table, problem.y, joints)
    row_model = RowModel.of(tasks.likelihood, rows.rows, tasks.num_tasks, settings.bound)
    tolerance = settings.tolerance * rows_for_tolerance(table.weights.sum(), len(problem.y))
    tolerance = max(tolerance, 0.0 if tasks.likelihood.exact else _INEXACT_TOLERANCE)
    first = tasks if is_normal(tasks) else _with_plain_prior(tasks)
    start = start_of(problem, [first, *joints[1:]], rows, row_model, settings.hyperprior, seed)
    objective = Objective(
        system=system_of(rows, order_of(rows.factors, exact)),
        rows=row_model,
        priors=start.priors,
        integration=integration_of(first, settings.hyperprior or settings.reml),
        tolerance=tolerance / 100,
    )
    with progress_bar("EM", None, progress) as bar:
        search = _Search(settings.max_steps, tolerance, bar)
        if first is tasks:
            summit = search.from_start(objective, start.point)
            return GroupedMode(summit.at, summit.history, summit.stop_reason)
        rough = search._replace(tolerance=_ROUGH_TOLERANCE)
        summit = rough.from_start(objective, start.point)
        return _with_true_prior(problem, tasks, summit.at, search, settings, seed)


class _Search(NamedTuple):
    max_steps: int
    tolerance: float  # in nats
    bar: tqdm

    def from_point(
        self,
        objective: Objective,
        point: Floats,
        sites: Sites | None = None,
        curvature: Floats | None = None,
    ) -> Summit[Point]:
        def evaluate(point: Floats, earlier: Point | None) -> Point:
            self.bar.update()
            return objective.at(point, sites) if earlier is None else objective.near(point, earlier)

        summit = climb(evaluate, point, self.max_steps, self.tolerance, curvature)
        if not summit.at.settled.has_converged:
            return summit._replace(stop_reason=StopReason.STALLED)
        return summit

    def from_start(self, objective: Objective, point: Floats) -> Summit[Point]:
        """Search from afar. If the exact method is costly, the factorised one gets near first."""
        rows, work = objective.system.rows, objective.system.method.work
        if not (objective.system.is_exact and work > _COSTLY):
            return self.from_point(objective, point)
        quick = system_of(rows, order_of(rows.factors, exact=False), is_rough=True)
        if quick.is_exact or quick.method.work > work / 2:
            return self.from_point(objective, point)
        rough = replace(objective, system=quick, tolerance=_ROUGH_TOLERANCE / 100)
        near = self._replace(tolerance=_ROUGH_TOLERANCE).from_point(rough, point)
        point, sites = near.at.point + near.last_step, near.at.solution.sites
        return self.from_point(objective, point, sites, near.curvature)


def _with_plain_prior(joint: Joint) -> Joint:
    of_prior = without_likelihood(joint).overrides.keys() - {"common"}
    overrides = {name: x for name, x in joint.overrides.items() if name not in of_prior}
    form: CovarianceForm = "full" if len(joint.terms.varying) <= _MOST_CORRELATED else "isotropic"
    return replace(joint, prior=Noisy(form), overrides=overrides)


def _with_true_prior(
    problem: Problem, joint: Joint, at: Point, search: _Search, settings: EMSettings, seed: int
) -> GroupedMode:
    """Fit the tasks' prior to their cavities, and the rest to the surrogates, in turn."""
    plain, *others = at.objective.priors
    of_rows = coordinates_where(plain.sites, lambda site: not site.of_prior)
    sites = tuple(site for site in plain.sites if not site.of_prior)
    point = np.delete(at.point, np.flatnonzero(~of_rows))
    inner = settings._replace(bound=NORMAL)
    history: list[float] = []
    cavities, damping, curvature = Cavities.of(at.solution), Damping(), None
    mode = restarts.find_mode(inner, cavities.as_problem(problem, joint), seed, False)
    joint = replace(joint, truncations=mode.joint.truncations)
    for _ in range(-(-settings.max_steps // _STEPS_PER_ROUND)):
        tilted = Tilted.of(joint, mode.values, cavities, mode.state, settings.hyperprior)
        free = {site.name for site in analyse(joint).free}
        prior = replace(
            plain,
            joint=joint,
            sites=sites,
            units=plain.units[of_rows],
            held={name: x for name, x in mode.values.items() if name in free} | tilted.atoms,
            surrogate=tilted.surrogate(joint, cavities),
        )
        integration = integration_of(joint, settings.hyperprior or settings.reml)
        objective = replace(at.objective, priors=[prior, *others], integration=integration)
        earlier = at.solution
        summit = search.from_point(objective, point, earlier.sites, curvature)
        at, point, curvature = summit.at, summit.at.point, summit.curvature
        found = GroupedMode(at, history, summit.stop_reason, cavities, tilted)
        history.append(found.log_evidence)
        change = distance_between(at.solution, earlier) + at.value - summit.history[0]
        if change < _SETTLED * damping.share**2:
            reasons = mode.ascent.stop_reason, summit.stop_reason
            worst = next((x for x in reasons if x != StopReason.CONVERGED), StopReason.CONVERGED)
            return found._replace(
                stop_reason=StopReason.DEGENERATE if mode.scales.degenerate else worst
            )
        cavities, damping = cavities.toward(Cavities.of(at.solution), damping)
        mode = restarts.mode_near(inner, cavities.as_problem(problem, joint), mode)
    return found._replace(stop_reason=StopReason.STEP_LIMIT)
