"""A prior over tasks and a likelihood, as one NumPyro model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

import jax
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from mtl_ppl.binding import (
    bind,
    coded_response,
    context_of,
    groups_of,
    joint_of,
    naming_factor,
    overrides_by_factor,
    response_to_simulate,
    with_features,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.numpyro_model import FurtherFactor, Observations, generate, simulate
from mtl_ppl.data.features import features_of
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.distributed import require_distributable, require_one_problem
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.em.reml import for_collinear_terms
from mtl_ppl.engines.identification.factors import examine_factors
from mtl_ppl.engines.identification.terms import examine_terms
from mtl_ppl.engines.identification.variances import examine_variances
from mtl_ppl.engines.solver_choice import GRAM, FitOptions, choose_solver
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.priors.base import Prior, as_prior
from mtl_ppl.priors.sites import Override, is_traced
from mtl_ppl.priors.space import Space
from mtl_ppl.results.labelled import Axes, dims_by_level
from mtl_ppl.results.site_axes import site_axes
from mtl_ppl.results.state import FitState, index_of
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.runtime import backend
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import listing, require_flag, require_whole, warn
from mtl_ppl.support.refusals import no_coefficients


class Model:
    """How tasks are related, and how their responses arise.

    A model is a NumPyro model of `tasks`: `MCMC(NUTS(model)).run(key, tasks)` works, as do
    NumPyro's `SVI`, `Predictive` and `render_model`.

    Args:
        prior: How the tasks' coefficients are related, such as `Noisy()`; or a NumPyro function
            of `space` that returns the distribution of a task's coefficients.
        likelihood: How a response follows its linear predictor, such as `Gaussian()`.
        priors: For any shared site, a NumPyro distribution that replaces its prior, or a value
            that fixes it. `mean`, `covariance`, `common` and `noise_sd` are in the data's units.
        standardize: Whether the default priors apply to centred and scaled data, which makes
            predictions independent of the data's units. If False, no prior depends on the data.
        groups: A normal prior for any further grouping factor, such as `{"week": Evolving()}`.
            The default is `Noisy()`. Its effects have mean zero, and in `priors` its sites are
            named like `week.drift`.

    Example:
        >>> import mtl_ppl as mtl, numpyro.distributions as dist
        >>> mtl.Model(mtl.Noisy(), mtl.Gaussian(), priors={"noise_sd": dist.HalfNormal(1)})
        Model(Noisy(covariance='full'), Gaussian(), priors for 'noise_sd')
    """

    def __init__(
        self,
        prior: Prior | Callable[[Space], dist.Distribution],
        likelihood: BaseLikelihood,
        priors: Mapping[str, dist.Distribution | ArrayLike] | None = None,
        standardize: bool = True,
        *,
        groups: Mapping[str, Prior | Callable[[Space], dist.Distribution]] | None = None,
    ) -> None:
        self.prior = as_prior(prior)
        _require_instance(
            "likelihood", likelihood, BaseLikelihood, "one such as Gaussian(), or Likelihood(f)"
        )
        self.likelihood, self.standardize = likelihood, standardize
        self._overrides = read_overrides(priors, "priors")
        self._groups = read_groups(groups)

    @property
    def priors(self) -> Mapping[str, Override]:
        """The distributions and values that replace the defaults."""
        return MappingProxyType(self._overrides)

    @property
    def groups(self) -> Mapping[str, Prior]:
        """The priors that were given for further grouping factors."""
        return MappingProxyType(self._groups)

    def __repr__(self) -> str:
        pieces = [repr(self.prior), repr(self.likelihood)]
        pieces += [f"groups={self._groups}"] if self._groups else []
        pieces += [f"priors for {listing(self._overrides)}"] if self._overrides else []
        pieces += [] if self.standardize else ["standardize=False"]
        return f"Model({', '.join(pieces)})"

    def __call__(self, tasks: Tasks) -> Callable[[], object] | None:
        """Run the NumPyro model, whose site `y` is observed if the tasks have a response.

        Outside every NumPyro handler nothing could be sampled, so the call returns the model
        bound to these tasks, and `NUTS(model(tasks))` works too.
        """
        require_tasks(tasks)
        tasks = with_features(self, tasks)
        if not is_traced():
            return lambda: self(tasks)
        backend.require_usable()
        table = data_of(tasks).table
        y, classes = (None, ()) if table.y is None else coded_response(self.likelihood, table)
        checks.require_room_to_run(tasks.num_features, table.num_predictors)
        joint = joint_of(self, tasks, y, classes)
        groups = groups_of(self, tasks, joint, examine=False)
        further = {
            name: FurtherFactor.of(groups[name].joint, own) for name, own in table.groups.items()
        }
        # JAX remembers the float32 form of an array that traced code has closed over, and would
        # use it in a later fit. So the caller gets copies.
        arguments = jax.tree.map(
            lambda x: x.copy() if isinstance(x, np.ndarray) else x,
            (joint, further, Observations.of(table, joint.units), y),
        )
        with backend.NUMPYRO_LOCK:
            generate(*arguments)
        return None

    def fit(
        self,
        tasks: Tasks,
        engine: Engine = EM(),
        seed: int = 0,
        progress: bool | None = None,
        *,
        init: Fit | None = None,
        distributed: bool = False,
    ) -> Fit:
        """Fit the model to the tasks.

        Args:
            tasks: The data.
            engine: `EM()` for empirical Bayes, `SVI()` or `NUTS()` for full Bayes, or `MAP()`.
            seed: The same seed gives the same fit.
            progress: Whether to show a progress bar. None shows one if the run is long.
            init: A fit of this model, to these tasks or others, whose shared quantities EM starts
                from in place of its own starts. The other engines begin with EM.
            distributed: Whether EM uses every device, of every process that `jax.distributed` has
                joined. Each process makes this call with tasks of its own, and gets a fit of
                those, whose shared quantities and evidence come from all.
        """
        require_flag("distributed", distributed)
        processes = ProcessGroup.of_all() if distributed else ProcessGroup()
        with jax.enable_x64(True), processes.together():
            require_tasks(tasks)
            _require_instance("engine", engine, Engine, "EM(), MAP(), SVI() or NUTS()")
            require_whole("seed", seed, 0)
            if init is not None:
                _require_instance("init", init, Fit, "a Fit, such as mtl.load(path) gives")
            if distributed:
                require_distributable(self.prior, engine)
                call = self, jax.tree.leaves(self._overrides), engine, seed, init is None
                _, classes = coded_response(self.likelihood, data_of(tasks).table)
                require_one_problem(processes, call, data_of(tasks), classes)
            earlier = None if init is None else state_of(init).posterior
            options = FitOptions(seed, progress, earlier, distributed)

            tasks = with_features(self, tasks)
            problem = bind(self, tasks, processes)
            solver = choose_solver(problem, engine)
            solver.check(problem, engine, options)
            posterior, outcome = solver.run(problem, engine, options)
            found = examine_terms(problem, engine, posterior)
            of_variances = examine_factors(problem, engine)
            # The other solvers are for many terms, whose variances the prior pools.
            if solver is GRAM or problem.groups:
                of_variances = examine_variances(problem, engine) + of_variances
        outcome = replace(outcome, warnings=found.warnings + of_variances + outcome.warnings)
        if isinstance(engine, EM) and engine.reml and (span := found.undetermined.span):
            assert outcome.log_evidence is not None
            log_evidence = outcome.log_evidence + for_collinear_terms(problem.joint, span)
            outcome = replace(outcome, log_evidence=log_evidence)
        for message in outcome.warnings:
            warn(message)
        training_rows = TrainingRows().extended(problem.table, problem.y)
        state = FitState(
            title=repr(self),
            engine=engine,
            solver=solver.name,
            reader=data_of(tasks).reader,
            classes=problem.classes,
            task_index=index_of(posterior, problem, context_of(self, tasks), training_rows),
            outcome=outcome.shifted(problem.log_constant),
            training_rows=training_rows,
            undetermined=found.undetermined,
            site_axes=site_axes(problem.joint, posterior.local),
        )
        return Fit(state)

    def simulate(
        self,
        tasks: Tasks,
        draws: int = 1,
        seed: int = 0,
        values: Mapping[str, dist.Distribution | ArrayLike] | None = None,
    ) -> xr.Dataset:
        """Draw every site, and a response `y` for each of the tasks' rows, from the prior.

        Args:
            tasks: The rows to simulate. A response, if they have one, only sets the units.
            draws: The length of the result's first dimension, `draw`.
            seed: The same seed gives the same draws.
            values: Values at which to hold shared sites, or `coef`, in the data's units. Those of a
                further grouping factor are named like `movie.covariance` and `movie.coef`.
        """
        require_tasks(tasks)
        require_whole("draws", draws, 1)
        require_whole("seed", seed, 0)
        tasks = with_features(self, tasks, learn=False)
        table = data_of(tasks).table
        checks.require_room_to_run(tasks.num_features, table.num_predictors)
        checks.require_room_for_draws(draws, tasks.num_tasks, tasks.num_features)
        require_memory(
            (3 * draws + 3 * table.design.shape[1]) * max(table.kept.size, table.num_predictors),
            "This simulation",
            "Ask for fewer draws or rows.",
        )
        y, classes = response_to_simulate(self.likelihood, table)
        joint = joint_of(self, tasks, y, classes)
        held = overrides_by_factor(read_overrides(values, "values"), table.groups)
        further, dims_of_further = {}, {}
        for name, group in groups_of(self, tasks, joint).items():
            with naming_factor(name):
                own, effects = _holding(group.joint, held[name])
                checks.require_room_for_draws(draws, own.num_tasks, len(own.terms.varying))
                dims_of_further[name] = dict(checks.examine(own).dims)
            further[name] = FurtherFactor.of(own, table.groups[name], effects)
        joint, coef = _holding(joint, held[None])
        keys = random_keys(np.random.default_rng(seed), draws)
        dims, observations = dict(checks.examine(joint).dims), Observations.of(table, joint.units)
        sites = in_double(simulate, joint, further, observations, coef, keys)

        own_axes, by_factor = site_axes(joint, sites), overrides_by_factor(sites, table.groups)
        for name, factor in further.items():
            levels, terms = table.groups[name].labels, factor.joint.terms
            of_sites = dims_by_level(by_factor[name]) | dims_of_further[name]
            own_axes = own_axes.with_group(name, levels, terms, of_sites)
        axes = Axes(tasks.labels, joint.terms, dims, features_of(data_of(tasks).reader), own_axes)
        return axes.simulation(sites | {"y": joint.likelihood.decode(sites["y"])}, table)


def _holding(joint: Joint, values: Mapping[str, Override]) -> tuple[Joint, np.ndarray | None]:
    """Return the joint with its shared sites at these values, and any that is given for `coef`."""
    shared = dict(values)
    coef, shape = shared.pop("coef", None), (joint.num_tasks, len(joint.terms.varying))
    if coef is not None and joint.terms.mapped:
        raise no_coefficients("coef cannot be given")
    if coef is not None and np.shape(coef) != shape:
        raise ValueError(
            f"coef must have shape {shape}, tasks by varying terms, not {np.shape(coef)}."
        )
    return replace(joint, overrides=joint.overrides | shared), coef


def _require_instance(name: str, value: object, kind: type, examples: str) -> None:
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} must be an instance: write {value.__name__}(), with parentheses.")
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {examples}, not {type(value).__name__}.")


def require_tasks(tasks: object) -> None:
    _require_instance("tasks", tasks, Tasks, "a Tasks, such as Tasks.from_formula(formula, frame)")


def read_groups(
    given: Mapping[str, Prior | Callable[[Space], dist.Distribution]] | None,
) -> dict[str, Prior]:
    if not isinstance(given, Mapping | None):
        raise TypeError(
            "groups must map the names of grouping factors to priors, as in "
            f"{{'week': Evolving()}}, not be a {type(given).__name__}."
        )
    return {name: as_prior(own) for name, own in (given or {}).items()}


def read_overrides(
    given: Mapping[str, dist.Distribution | ArrayLike] | None, argument: str
) -> dict[str, Override]:
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"{argument} must map site names to values, not be a {type(given).__name__}."
        )
    overrides = {}
    for name, value in (given or {}).items():
        if isinstance(value, dist.Distribution):
            if value.is_discrete:
                raise ValueError(f"{argument}[{name!r}] must be a continuous distribution.")
            overrides[name] = jax.tree.map(lambda leaf: np.asarray(leaf, dtype=float), value)
        elif np.asarray(value).dtype.kind in "fiu" and np.isfinite(np.asarray(value)).all():
            overrides[name] = np.array(value, dtype=float)
        else:
            raise ValueError(
                f"{argument}[{name!r}] must be a NumPyro distribution or finite numbers, "
                f"not {value!r}."
            )
    return overrides
