"""A prior over tasks and a likelihood, as one NumPyro model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import primitives

from mtl_ppl.binding import Binder
from mtl_ppl.core.analysis import is_exchangeable
from mtl_ppl.core.numpyro_model import Observations, generate, simulate
from mtl_ppl.core.problem import WideProblem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.data.features import features_of
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.distributed import require_one_problem
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import Posterior, in_double, random_keys
from mtl_ppl.priors.base import Prior, as_prior
from mtl_ppl.priors.space import Space
from mtl_ppl.results.labelled import Axes
from mtl_ppl.results.task_index.base import Roster
from mtl_ppl.results.task_index.gram import NarrowRoster
from mtl_ppl.results.task_index.rows import WideRoster
from mtl_ppl.results.training_rows import Record
from mtl_ppl.runtime.processes import Team
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import listing, require_flag, require_whole, warn
from mtl_ppl.support.refusals import Refusal


class Model(Binder):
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

    Example:
        >>> import mtl_ppl as mtl, numpyro.distributions as dist
        >>> mtl.Model(mtl.Noisy(), mtl.Gaussian(), priors={"noise_sd": dist.HalfNormal(1)})
        Model(Noisy(covariance='full'), Gaussian(), priors for 'noise_sd')
    """

    def __init__(
        self,
        prior: Prior | Callable[[Space], dist.Distribution],
        likelihood: BaseLikelihood,
        priors: Mapping[str, Any] | None = None,
        standardize: bool = True,
    ) -> None:
        self.prior = as_prior(prior)
        _require_instance(
            "likelihood", likelihood, BaseLikelihood, "one such as Gaussian(), or Likelihood(f)"
        )
        self.likelihood, self.standardize = likelihood, standardize
        self._overrides = read_overrides(priors, "priors")

    @property
    def priors(self) -> Mapping[str, Any]:
        """The distributions and values that replace the defaults."""
        return MappingProxyType(self._overrides)

    def __repr__(self) -> str:
        parts = [repr(self.prior), repr(self.likelihood)]
        parts += [f"priors for {listing(self._overrides)}"] if self._overrides else []
        parts += [] if self.standardize else ["standardize=False"]
        return f"Model({', '.join(parts)})"

    def __call__(self, tasks: Tasks) -> Any:
        """Run the NumPyro model, whose site `y` is observed if the tasks have a response.

        Outside every NumPyro handler nothing could be sampled, so the call returns the model
        bound to these tasks, and `NUTS(model(tasks))` works too.
        """
        require_tasks(tasks)
        tasks = self._prepared(tasks)
        if not primitives._PYRO_STACK:
            return lambda: self(tasks)
        y, classes = (None, ()) if tasks._table.y is None else self._response(tasks)
        checks.require_room_to_run(tasks.num_features, tasks.num_rows)
        joint = self._bind(tasks, y, classes)
        return generate(joint, Observations.of(tasks._table, joint.units), y)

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
        team = Team.of_all() if distributed else Team()
        with jax.enable_x64(True), team.together():
            require_tasks(tasks)
            _require_instance("engine", engine, Engine, "EM(), MAP(), SVI() or NUTS()")
            require_whole("seed", seed, 0)
            if distributed:
                self._require_sharing(team, tasks, engine, (seed, init is None))
            tasks = self._prepared(tasks)
            wide = self._wide_problem(tasks, team)
            if distributed and (wide.layers or not is_exchangeable(with_ties(wide.joint))):
                raise Refusal.DISTRIBUTED.error(f"The prior is {self.prior}.")
            earlier = None if init is None else _posterior_of(init, wide)
            run = engine._run_wide(wide, seed, progress)
            roster: type[Roster] = WideRoster if run else NarrowRoster
            if run and wide.layers:
                self._warn_of_units(wide, engine)
                checks.warn_of_collinear_columns(wide.cells, wide.joint.terms)
            shown = progress if team.rank == 0 else False
            run = run or engine._run(self._problem(tasks, engine, wide, earlier), seed, shown)
        posterior, outcome = run
        for message in outcome.warnings:
            warn(message)
        labels = tasks.labels
        return Fit(
            _title=repr(self),
            _engine=engine,
            _reader=tasks._reader,
            _classes=wide.classes,
            _roster=roster(posterior, self._context(tasks), labels, len(labels)),
            _outcome=outcome,
            _record=Record().extended(tasks._table, wide.y),
        )

    def simulate(
        self, tasks: Tasks, draws: int = 1, seed: int = 0, values: Mapping[str, Any] | None = None
    ) -> xr.Dataset:
        """Draw every site, and a response `y` for each of the tasks' rows, from the prior.

        Args:
            tasks: The rows to simulate. A response, if they have one, only sets the units.
            draws: The length of the result's first dimension, `draw`.
            seed: The same seed gives the same draws.
            values: Values at which to hold shared sites, or `coef`, in the data's units.
        """
        require_tasks(tasks)
        require_whole("draws", draws, 1)
        require_whole("seed", seed, 0)
        tasks = self._prepared(tasks, learn=False)
        table = tasks._table
        checks.require_room_to_run(tasks.num_features, tasks.num_rows)
        checks.require_room_for_draws(draws, tasks.num_tasks, tasks.num_features)
        require_memory(
            (3 * draws + 3 * table.design.shape[1]) * table.kept.size,
            "This simulation",
            "Ask for fewer draws or rows.",
        )
        y, classes = None, () if table.y is None else self.likelihood.classes(table.y)
        if table.y is not None and self.likelihood.has_units:
            y = self.likelihood.encode(table.y, classes, table.trials)
        joint = self._bind(tasks, y, classes)
        held = read_overrides(values, "values")
        coef = held.pop("coef", None)
        if coef is not None and joint.terms.mapped:
            raise Refusal.COEFFICIENTS.error("A value was given for coef.")
        if coef is not None and np.shape(coef) != (tasks.num_tasks, tasks.num_features):
            raise ValueError(
                f"coef must have shape {(tasks.num_tasks, tasks.num_features)}, tasks by "
                f"varying terms, not {np.shape(coef)}."
            )
        joint = replace(joint, overrides=joint.overrides | held)
        keys = random_keys(np.random.default_rng(seed), draws)
        dims = dict(self._examine(joint).dims)
        axes = Axes(tasks.labels, joint.terms, dims, features_of(tasks._reader))
        sites = in_double(simulate, joint, Observations.of(table, joint.units), coef, keys)
        return axes.simulation(sites | {"y": joint.likelihood.decode(sites["y"])}, table)

    def _require_sharing(self, team: Team, tasks: Tasks, engine: Engine, settings: Any) -> None:
        """Refuse what processes cannot fit together, as far as that shows without tracing."""
        if not engine._distributes:
            raise ValueError(f"distributed=True needs EM(), and the engine is {engine._name}.")
        if type(self.prior)._feature_map is not Prior._feature_map or self.prior._penalty:
            raise Refusal.DISTRIBUTED.error(f"The prior is {self.prior}.")
        overrides = jax.tree.leaves(self._overrides)
        require_one_problem(
            team, (self, overrides, engine, settings), tasks, self._response(tasks)[1]
        )


def _require_instance(name: str, value: Any, kind: type, examples: str) -> None:
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(f"{name} must be an instance: write {value.__name__}(), with parentheses.")
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {examples}, not {type(value).__name__}.")


def _posterior_of(init: Any, problem: WideProblem) -> Posterior:
    _require_instance("init", init, Fit, "a Fit, such as mtl.load(path) gives")
    if problem.layers or problem.joint.prior._penalty or not isinstance(init._posterior, Posterior):
        raise Refusal.RESUMING.error(
            f"The prior is {problem.joint.prior}, and init is {init._title}."
        )
    return init._posterior


def require_tasks(tasks: Any) -> None:
    _require_instance("tasks", tasks, Tasks, "a Tasks, such as Tasks.from_formula(formula, frame)")


def read_overrides(given: Mapping[str, Any] | None, argument: str) -> dict[str, Any]:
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
