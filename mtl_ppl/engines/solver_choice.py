"""The solvers, and the one place where a fit's solver is chosen.

An engine says what is estimated, and a solver how the data is held while that is done.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from mtl_ppl.core.analysis import is_exchangeable
from mtl_ppl.core.problem import Problem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.failures import causes_of_overflow
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.grouped import setup
from mtl_ppl.engines.grouped.em import run_em
from mtl_ppl.engines.grouped.map import run_map
from mtl_ppl.engines.grouped.sampling.run import run_nuts, run_svi
from mtl_ppl.engines.grouped.zero_means import require_zero_means
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.optimize.stopping import NotFiniteError
from mtl_ppl.posteriors.base import GramPosterior, Posterior
from mtl_ppl.posteriors.outcome import Run
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.solvers.penalised.fitting import fit_penalised
from mtl_ppl.solvers.wide.empirical import WideSettings, fit_empirical
from mtl_ppl.solvers.wide.mode import fit_mode
from mtl_ppl.solvers.wide.reading import obstacle_to
from mtl_ppl.solvers.wide.route import is_wide

# A proximal step costs far less than one of MAP's others.
_PROXIMAL_STEPS_PER_STEP = 10


class FitOptions(NamedTuple):
    """The arguments of `Model.fit` that are not the tasks or the engine."""

    seed: int = 0
    progress: bool | None = None
    init: Posterior | None = None
    distributed: bool = False


class Solver(ABC):
    name: ClassVar[str]
    description: ClassVar[str]  # printed with the fit

    @abstractmethod
    def obstacle(self, problem: Problem, engine: Engine) -> str | None:
        """Return why this solver cannot fit the model with this engine, or None if it can."""

    def check(self, problem: Problem, engine: Engine, options: FitOptions) -> None:
        """Refuse the options that this solver would have to ignore."""
        subject = f"{problem.joint.prior} is fitted here by the {self.name} solver"
        if options.distributed:
            raise ValueError(
                f"{subject}, which runs in one process, so distributed=True is refused. Leave "
                "it out."
            )
        if options.init is not None:
            raise ValueError(
                f"{subject}, which always takes its own start, so init= is refused. Leave it out."
            )

    def run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run:
        """Fit the problem. The caller has switched float64 on."""
        try:
            return self._run(problem, engine, options)
        except NotFiniteError as error:
            raise FloatingPointError(f"{error} {causes_of_overflow(problem)}") from None

    @abstractmethod
    def _run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run: ...


class GramSolver(Solver):
    name = "gram"
    description = "a matrix of terms by terms for each task"

    def obstacle(self, problem: Problem, engine: Engine) -> str | None:
        if isinstance(problem.joint.prior, JointSparse) and isinstance(engine, MAP):
            return "its mode is the minimum of a penalised loss"
        return None

    def check(self, problem: Problem, engine: Engine, options: FitOptions) -> None:
        prior = problem.joint.prior
        if options.distributed and not is_exchangeable(with_ties(problem.joint)):
            raise ValueError(
                f"Under {prior} a task depends on the other tasks, or on its time or covariates, "
                "and processes share only sums over tasks. So distributed=True is refused. Fit it "
                "in one process."
            )
        if isinstance(prior, JointSparse):
            if isinstance(engine, EM):
                raise ValueError(
                    f"{prior} has no evidence that EM could compute. Use MAP(), or NUTS() on a "
                    "small problem."
                )
            if options.init is not None:
                raise ValueError(
                    f"{prior} always takes its own start, so init= is refused. Leave it out."
                )
        if isinstance(engine, EM | MAP) and engine.solver is None:
            checks.refuse_wide_classes(problem.joint)
        if not isinstance(options.init, GramPosterior | None):
            raise ValueError(
                "The earlier fit was not made by the gram solver, and lacks the shared quantities "
                "that it starts from, so init= is refused. Leave it out."
            )

    def _run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run:
        assert isinstance(options.init, GramPosterior | None)
        progress = options.progress if problem.processes.rank == 0 else False
        return engine.run(gram_problem(problem, engine, options.init), options.seed, progress)


class WideSolver(Solver):
    name = "wide"
    description = "works on the rows, and integrates the mean out"

    def obstacle(self, problem: Problem, engine: Engine) -> str | None:
        joint = problem.joint
        if not isinstance(engine, EM | MAP):
            return "it runs only under EM() and MAP()"
        if joint.terms.zero_mean:
            return "it needs every term of the bar to be outside it too"
        if problem.table.weight_type == "sampling":
            return "its standard errors cannot allow for sampling weights"
        if not joint.likelihood.suits_wide_data:
            return f"it has no step for {joint.likelihood}"
        if isinstance(engine, EM) and joint.likelihood.is_logistic and engine.bound != "quadrature":
            return f"it does not have bound={engine.bound!r}"
        if isinstance(engine, EM) and engine.reml:
            return "it does not have reml=True"
        return obstacle_to(joint)

    def check(self, problem: Problem, engine: Engine, options: FitOptions) -> None:
        super().check(problem, engine, options)
        if isinstance(engine, EM) and engine.dtype != "float64":
            raise ValueError("Wide data is fitted in float64 only. Leave dtype out.")

    def _run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run:
        if problem.joint.overrides:
            checks.examine(problem.joint)
        checks.warn_of_units(problem, engine.uses_hyperprior)
        if isinstance(engine, MAP):
            return fit_mode(problem, engine.max_steps, engine.tolerance, options.progress)
        assert isinstance(engine, EM)
        settings = WideSettings(engine.max_steps, engine.tolerance, bool(engine.hyperprior))
        empirical = fit_empirical(problem, settings, options.progress)
        return Run(empirical.posterior, empirical.outcome)


class PenalisedSolver(Solver):
    name = "penalised"
    description = "proximal steps on the loss plus the penalty"

    def obstacle(self, problem: Problem, engine: Engine) -> str | None:
        if isinstance(problem.joint.prior, JointSparse) and isinstance(engine, MAP):
            return None
        return "it fits only JointSparse, under MAP()"

    def _run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run:
        assert isinstance(engine, MAP)
        steps = _PROXIMAL_STEPS_PER_STEP * engine.max_steps
        return fit_penalised(problem, options.seed, options.progress, steps)


class GroupedSolver(Solver):
    """A solver for several grouping factors."""

    is_exact: ClassVar[bool]

    def obstacle(self, problem: Problem, engine: Engine) -> str | None:
        if not problem.groups:
            return "it is for several grouping factors"
        joints = setup.joints_of(problem)
        return setup.too_dense(setup.layout_of(problem.table, joints), self.is_exact)

    def check(self, problem: Problem, engine: Engine, options: FitOptions) -> None:
        super().check(problem, engine, options)
        if isinstance(engine, EM) and engine.dtype != "float64":
            raise ValueError(
                "Several grouping factors are fitted in float64 only. Leave dtype out."
            )

    def _run(self, problem: Problem, engine: Engine, options: FitOptions) -> Run:
        joints = setup.joints_of(problem)
        setup.require_fittable(problem, joints)
        require_zero_means(joints)
        setup.require_room(problem, joints, self.is_exact)
        rest = self.is_exact, options.seed, options.progress
        if isinstance(engine, NUTS):
            return run_nuts(problem, joints, engine, *rest)
        if isinstance(engine, SVI):
            return run_svi(problem, joints, engine, *rest)
        checks.warn_of_units(problem, engine.uses_hyperprior)
        if isinstance(engine, MAP):
            return run_map(problem, joints, engine, *rest)
        assert isinstance(engine, EM)
        return run_em(problem, joints, engine, *rest)


class SchurSolver(GroupedSolver):
    name = "schur"
    description = "eliminates the largest factors level by level, and the rest together"
    is_exact = True


class FactorisedSolver(GroupedSolver):
    name = "factorised"
    description = "conjugate gradients, with the large factors' covariances taken apart"
    is_exact = False


GRAM, WIDE, PENALISED = GramSolver(), WideSolver(), PenalisedSolver()
SCHUR, FACTORISED = SchurSolver(), FactorisedSolver()
SOLVERS = {solver.name: solver for solver in (GRAM, WIDE, PENALISED, SCHUR, FACTORISED)}


def _require_usable_weights(problem: Problem, engine: Engine) -> None:
    weight_type, prior = problem.table.weight_type, problem.joint.prior
    advice = 'For a weighted loss, scale the weights to average 1, with weight_type="frequency".'
    if weight_type == "sampling" and isinstance(engine, MAP):
        raise ValueError(
            "MAP() has no standard errors, so it cannot allow for sampling weights. Use EM() or "
            f"NUTS(). {advice}"
        )
    if weight_type == "precision" and not PENALISED.obstacle(problem, engine):
        raise ValueError(
            f"Under MAP(), {prior} minimises a loss that has no noise variance, so precision "
            f"weights are refused. {advice}"
        )


def _solver_for_groups(problem: Problem, engine: Engine) -> Solver:
    if not SCHUR.obstacle(problem, engine):
        return SCHUR
    if reason := FACTORISED.obstacle(problem, engine):
        raise ValueError(
            f"No solver can fit these grouping factors together: {reason}. Let fewer terms vary "
            "under that prior, use fewer times, or fit it with no further factor."
        )
    return FACTORISED


def choose_solver(problem: Problem, engine: Engine) -> Solver:
    """Return the solver that the engine names, or else the one that suits the problem."""
    _require_usable_weights(problem, engine)
    if isinstance(engine, EM | MAP) and engine.solver is not None:
        solver = SOLVERS[engine.solver]
        is_unsuited = problem.groups and not isinstance(solver, GroupedSolver)
        reason = "it has one grouping factor" if is_unsuited else solver.obstacle(problem, engine)
        if reason:
            raise ValueError(
                f"The {solver.name} solver cannot fit this model of {problem.joint.prior}: "
                f"{reason}. Leave solver= out."
            )
        return solver
    if problem.groups:
        return _solver_for_groups(problem, engine)
    if not PENALISED.obstacle(problem, engine):
        return PENALISED
    if is_wide(problem.joint, len(problem.y)) and not WIDE.obstacle(problem, engine):
        return WIDE
    return GRAM
