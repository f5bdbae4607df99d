"""Climb from one start: EM for the sites with closed forms, inside a search over the others."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import outline_of, size_of
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import State
from mtl_ppl.core.joint import Joint, unconstrained_shape
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Problem
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.engines.em.search import Trial, search
from mtl_ppl.engines.em.step import Iterated, Plan, iterate
from mtl_ppl.families.recognise import core_of
from mtl_ppl.optimize.fixed_point import GENERIC_TOLERANCE, ROUNDING, Ascent, Step, ascend
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import marks_of

_DRAWS = 101
# The error of a block's sum in float32, relative to the size of its terms.
_SINGLE_ROUNDING = 3e-8

# Starts compiling what will follow the climb, given the forms of the values and of the state.
Ahead = Callable[[Blocks, Values, State], None]


class Settings(NamedTuple):
    hyperprior: bool
    bound: str
    max_steps: int
    tolerance: float  # in nats per row
    exact_zeros: bool = False
    dtype: str = "float64"  # of the work on each task
    ahead: Ahead | None = None


class Point(NamedTuple):
    """Somewhere to climb from."""

    searched: Floats
    iterated: Iterated
    state: State


class Summit(NamedTuple):
    """Where a climb stopped."""

    point: Point
    ascent: Ascent

    @property
    def objective(self) -> float:
        return self.ascent.history[-1]

    @property
    def shares(self) -> Floats:
        return np.asarray(self.ascent.step.extras.shares)


def unidentified(problem: Problem) -> Values:
    """Return the likelihood's sites, at their starts, if the rows cannot determine them.

    With as many shared coefficients as rows, a perfect fit has unbounded density, so the mode
    would have no noise at all.
    """
    joint = problem.joint
    if size_of(outline_of(joint).sites("linear")) < problem.team.sum(problem.num_rows):
        return {}
    names = set(joint.likelihood.closed_forms) - joint.overrides.keys()
    return {name: problem.likelihood_start[name] for name in names}


def make_plan(settings: Settings, problem: Problem, prior_start: Values) -> Plan:
    joint, outline = problem.joint, outline_of(problem.joint)
    apart = {*unidentified(problem), *outline.names("integrated")}
    free = tuple(site for site in outline.free if site.name not in apart)
    untouched = {site.name for site in free} - joint.overrides.keys()

    def usable(groups: Any) -> tuple[str, ...]:
        # A closed form is derived for all of its sites under their default priors, or for none.
        return tuple(name for group in groups if set(group) <= untouched for name in group)

    by_prior = () if outline.generic else usable(joint.prior._closed_forms(list(prior_start)))
    by_likelihood = usable([joint.likelihood.closed_forms])
    solved = tuple(site for site in free if site.solvable and site.name not in by_prior)
    covered = {*by_prior, *by_likelihood, *(site.name for site in solved)}
    searched = tuple(site for site in free if site.name not in covered)
    return Plan(settings.hyperprior, settings.bound, solved, by_prior, by_likelihood, searched)


class Climber:
    """Holds the data on the device, so that restarts share it and one compilation."""

    def __init__(self, plan: Plan, problem: Problem, bar: tqdm, settings: Settings) -> None:
        self.plan, self.problem, self.bar = plan, problem, bar
        self.blocks = Blocks.of(problem.joint, problem.observed, problem.team, settings.dtype)
        self.joint = self.blocks.joint
        self.ahead = settings.ahead
        self.outline, self.fixed = outline_of(problem.joint), unidentified(problem)

    def point(self, starts: Values, state: State, key: Any) -> Point:
        """Return the point with these values, and a default for each site that has none."""
        plan, starts = self.plan, starts | self.problem.likelihood_start
        searched = np.zeros(0)
        if plan.searched:
            defaults = _default_quantities(self.joint, starts, key)
            searched = np.asarray(flat.to_point(plan.searched, self.joint, defaults))
        kinked = [site for site in plan.solved if site.kinked and plan.hyperprior]
        values = {name: starts[name] for name in plan.by_prior + plan.by_likelihood}
        return Point(searched, Iterated(values, {s.name: np.ones(s.shape) for s in kinked}), state)

    def tolerance(self, settings: Settings) -> float:
        """Return the gain in nats that counts as none."""
        least = GENERIC_TOLERANCE * self.outline.generic
        return max(settings.tolerance, least) * self.problem.gram.count

    def iterate(
        self, start: Point, settings: Settings, hold_shares: bool = False, slack: float = 0.0
    ) -> Ascent:
        """Run EM with the searched sites held."""
        plan, held = self.plan, self.fixed
        if plan.searched:
            held = held | flat.to_values(plan.searched, self.joint, start.searched)

        if self.ahead is not None:
            step = self.blocks.prepare(iterate, plan, held, hold_shares, start[1], start[2].marked)
            self.ahead(self.blocks, step.extras.values, start.state)
            self.ahead = None

        def step_from(state: Any) -> Step:
            step = self.blocks.run(iterate, plan, held, hold_shares, state[0], state[1].marked)
            if self.bar.n == 0:
                self.bar.unpause()  # compiling does not make a run long
            self.bar.update()
            return step

        tolerance = max(self.tolerance(settings), slack)
        return self.ascend(step_from, start[1:], settings.max_steps, tolerance)

    def ascend(
        self, step_from: Callable[[Any], Step], start: Any, max_steps: int, tolerance: float
    ) -> Ascent:
        """Run an iteration of the blocks, in their team and to their precision."""
        coarser = _SINGLE_ROUNDING / ROUNDING if self.blocks.is_single else 1.0

        def rounded(state: Any) -> Step:
            step = step_from(state)
            return step._replace(rounding=coarser * step.rounding)

        is_own = marks_of(jax.tree.structure((start[0], start[1].marked)))
        return ascend(rounded, start, max_steps, tolerance, team=self.problem.team, is_own=is_own)

    def climb(self, start: Point, settings: Settings, hold_shares: bool = False) -> Summit:
        plan, tolerance = self.plan, self.tolerance(settings)

        def visit(point: Floats, previous: Trial | None, slack: float = 0.0) -> Trial:
            first = Point(point, *(previous.inner.state if previous else start[1:]))
            ascent = self.iterate(first, settings, hold_shares, slack)
            held = self.blocks, ascent.step.extras.values, ascent.state[1], hold_shares
            return Trial(
                point, ascent, flat.gradient(plan.searched, plan.hyperprior, plan.bound, *held)
            )

        if plan.searched:
            point, ascent, _ = search(
                visit, visit(start.searched, None), settings.max_steps, tolerance
            )
        else:
            point, ascent = start.searched, self.iterate(start, settings, hold_shares)
        return Summit(Point(point, *ascent.state), ascent)


@jax.jit
def _default_quantities(joint: Joint, starts: Values, key: Any) -> Values:
    """Return a start for every site, replaced or not."""
    if joint.prior._is_custom:
        starts = _typical_values(joint, starts, key)
    else:
        joint = replace(joint, overrides={})
    evaluation = joint.evaluate(starts)
    return evaluation.values | evaluation.reported


def _typical_values(joint: Joint, starts: Values, key: Any) -> Values:
    """Return each site near the median of its prior, which is in the units that it was written in.

    The median is that of some draws, and its error breaks any symmetry about zero.
    """
    linear, keys = outline_of(joint).names("linear"), itertools.count()

    def typical(site: Any) -> Any:
        name, law = site["name"], site["fn"]
        bijection, shape = biject_to(law.support), site["kwargs"].get("sample_shape", ())
        if name in starts:
            return jnp.asarray(starts[name])
        if name in linear and hasattr(core_of(law), "loc"):
            return jnp.broadcast_to(core_of(law).loc, law.shape(shape)).astype(float)
        try:
            draws = law.sample(jax.random.fold_in(key, next(keys)), (_DRAWS, *shape))
        except NotImplementedError:  # an improper prior
            return bijection(jnp.zeros(unconstrained_shape(site)))
        return bijection(jnp.median(bijection.inv(draws), axis=0))

    latent = joint.trace_with(typical).latent(local=False)
    return {name: site["value"] for name, site in latent.items()}
