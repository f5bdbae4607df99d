"""From a model and its tasks to what an engine takes."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from mtl_ppl.core.analysis import Outline, check_overrides, outline_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import WideProblem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.layout import Rows, lay_out
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.data.units import Units, is_constant
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine, Problem
from mtl_ppl.engines.em.resume import matched
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.priors.base import Prior, Working
from mtl_ppl.runtime.processes import Team
from mtl_ppl.solvers.wide.route import layers_for
from mtl_ppl.support.limits import require_room_to_fit
from mtl_ppl.support.messages import listing, warn

# A response this large is far outside what the default priors allow without standardising.
_LARGEST_RAW_RESPONSE = 50.0


class Binder:
    """The private half of `Model`."""

    prior: Prior
    likelihood: BaseLikelihood
    standardize: bool
    _overrides: dict[str, Any]

    def _prepared(self, tasks: Tasks, learn: bool = True) -> Tasks:
        """Return the tasks in the features that the prior works on. Doing so twice is harmless."""
        table, terms = tasks._table, tasks._reader.terms
        if terms.mapped:
            return tasks
        learn = learn and table.y is not None
        features = self.prior._feature_map(
            table, terms, lambda: self._working(tasks) if learn else None
        )
        return tasks if features is None else tasks._mapped(features)

    def _working(self, tasks: Tasks) -> Working:
        table, terms = tasks._table, tasks._reader.terms
        y, classes = self._response(tasks)
        likelihood = self.likelihood.bound_to(classes, terms)
        units = Units.measure(table, terms, y if likelihood.has_units else None)
        y, offset = (y - units.coefficients.level) / units.response, table.offset / units.response
        trials = None if table.trials is None else table.trials[None]
        rows = Rows(None, y[None], table.weights[None], offset[None], np.zeros(1, int), trials)
        # NumPyro may be tracing the caller.
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            precision, target = np.broadcast_arrays(*likelihood.start(rows))
        return Working(target[0] - offset, precision[0])

    def _response(self, tasks: Tasks) -> tuple[Floats, Classes]:
        table, column = tasks._table, tasks._table.y
        if column is not None and table.whole is not None:
            # A fold may lack a class, or be constant, where the whole is not.
            classes = self.likelihood.classes(table.whole.y)
            return self.likelihood.encode(column, classes, table.trials), classes
        if column is None:
            raise ValueError(
                "These tasks have no response, so they can be simulated but not fitted."
            )
        self.likelihood.check_trials(table.trials)
        classes = self.likelihood.classes(column)
        y = self.likelihood.encode(column, classes, table.trials)
        compared = y - table.offset if self.likelihood.has_units else y
        if is_constant(compared if table.trials is None else y / np.maximum(table.trials, 1)):
            raise ValueError(
                f"The response is constant over all tasks (such as {listing(column[:1].tolist())}"
                ", less any offset), so there is nothing to fit."
            )
        return y, classes

    def _context(self, tasks: Tasks) -> Context:
        return tasks._context if self.standardize else tasks._context.in_plain_time()

    def _bind(
        self, tasks: Tasks, y: Floats | None, classes: Classes = (), team: Team = Team()
    ) -> Joint:
        """Return the model for these tasks."""
        terms, context, prior = tasks._reader.terms, self._context(tasks), self.prior._as_of_now()
        self.likelihood.check_trials(tasks._table.trials)
        measured = y if self.likelihood.has_units else None
        units = Units.identity(len(terms.names))
        if self.standardize:
            units = Units.measure(tasks._table, terms, measured, team)
        facts = context.facts(tasks._table.labels, ["covariates"] + ["time"] * prior._reads_time)
        sizes = terms, tasks.num_tasks, context.covariate_names
        likelihood = self.likelihood.bound_to(classes, terms)
        joint = Joint(prior, likelihood, *sizes, facts, units, self._overrides)
        prior._check(joint.space(np.zeros(len(terms.common))))
        return joint

    def _examine(self, joint: Joint) -> Outline:
        """Trace the model, and refuse it if it is faulty or would ignore part of the data."""
        with jax.enable_x64(True):
            outline = outline_of(joint)
            check_overrides(joint)
        if "covariates" not in outline.reads:
            checks.refuse_covariates(joint)
        return outline

    def _wide_problem(self, tasks: Tasks, team: Team = Team()) -> WideProblem:
        y, classes = self._response(tasks)
        joint = self._bind(tasks, y, classes, team)
        if not self.prior._is_custom:
            checks.refuse_covariates(joint)
        layers = layers_for(joint, tasks.num_rows)
        return WideProblem(joint, tasks._table, y, classes, self.standardize, layers, team)

    def _problem(
        self,
        tasks: Tasks,
        engine: Engine,
        wide: WideProblem | None = None,
        earlier: Posterior | None = None,
    ) -> Problem:
        wide = wide or self._wide_problem(tasks)
        joint, y, team = wide.joint, wide.y, wide.team
        exact, terms = self.likelihood.exact, tasks._reader.terms
        held = 0 if exact else tasks._table.kept.size
        require_room_to_fit(tasks.num_tasks, tasks.num_features, len(terms.names), held)
        checks.require_room_for_draws(engine._num_draws, tasks.num_tasks, tasks.num_features)
        self._examine(joint)
        joint = with_ties(joint if earlier is None else matched(joint, earlier))
        self._warn_of_units(wide, engine)
        room = len((tasks._table.whole or tasks._table).task)  # so that folds compile once
        rows = lay_out(tasks._table, y, joint.units, compiled=not exact, room=room)
        gram = joint.likelihood.summarise(rows, tasks.num_tasks, tasks.num_features)
        gram = Gram(gram.tasks, *team.sum(gram[1:]))
        checks.warn_of_collinearity(gram, terms)
        start = joint.likelihood.initial_values(rows, wide.natural.response)
        start, init = team.agreed((start, None if earlier is None else earlier.anchor.values))
        data = gram, None if exact else rows, tasks.num_rows
        problem = Problem(joint, *data, wide.spread, start, (self, tasks), team, init)
        problem.require_room()
        return problem

    def _warn_of_units(self, problem: WideProblem, engine: Engine) -> None:
        size = np.hypot(problem.natural.coefficients.level, problem.natural.response)
        on_defaults = not (self._overrides or self.prior._is_custom) and (
            engine._uses_hyperprior or self.prior._has_fixed_scale
        )
        if on_defaults and not self.standardize and size > _LARGEST_RAW_RESPONSE:
            warn(
                f"With standardize=False the default priors expect a response of about 1, but "
                f"this one is about {size:.3g}. Rescale it, or set priors= in its units."
            )
