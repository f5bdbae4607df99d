"""Integrate over the shared sites outside the linear block, when an interval is first asked for.

The curvature of EM's objective gives axes, and a few evaluations along each give its shape there.
If that is far from normal, as with few tasks, the nodes are an importance sample. Otherwise a few
nodes in opposite pairs give the first-order correction of Kass and Steffey (1989).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import FreeSite, analyse, size_of, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import Plan, make_plan, unidentified
from mtl_ppl.engines.em.profile import Profile, Settled
from mtl_ppl.engines.em.restarts import Mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.optimize.curvature import Derivatives
from mtl_ppl.optimize.importance import Proposal, Slice, balanced_levels
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.linearised import Settings, Summary, summary_at
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.strata import Stratum, merged, root_of, split_evenly
from mtl_ppl.posteriors.uncertainty import Nodes, SharedUncertainty
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.concurrency import Lazy
from mtl_ppl.support.types import Values

# Work is counted from the sizes alone, so that results do not depend on the machine. A unit takes
# roughly a second of one core. Each refinement is made if it needs less than the first of these.
# The largest sites are held at their mode if the curvature would need more than the second.
_AFFORDABLE, _MOST_WORK = 5.0, 60.0
_OVERHEAD, _COMPILING = 1e-3, 3.0  # of a call, and of the gradient
_MOST_COORDINATES = 3000
_FEWEST_WEIGHTED, _MOST_WEIGHTED = 64, 128
_FEWEST_PAIRED, _MOST_PAIRED = 16, 64
_DRAWS, _MOST_DRAWN_VALUES = 500, 1_000_000
# An axis along which the curvature, scaled to a unit diagonal, is below this may follow a ridge.
_WEAK_CURVATURE = 0.05
# In nats. How far the variational state settles at a node.
_COARSE = 0.05
# Strata are split until the log of each standard deviation has at most this sd within them.
_STRATUM_SPREAD, _MOST_STRATA = 0.12, 24
# With this many tasks, the variances of a linear model add about 0.1% to a standard error.
_MANY_TASKS = 1000
# Weights keep this many bits, and the linear block this many below its sd. In full they would be
# hundreds of exact equations in the rows of any task that a file leaves out.
_BITS = 6
# Under maximum likelihood, a site whose curvature is less than this is on a boundary or redundant.
_LEAST_CURVATURE, _LEAST_EIGENVALUE = 1e-2, 1e-4


class Postponed(NamedTuple):
    """What a fit keeps until its uncertainty is asked for."""

    joint: Joint
    observed: ObservedData
    processes: ProcessGroup
    plan: Plan
    mode: Settled
    sites: tuple[FreeSite, ...]  # to integrate over
    widening: Floats | None  # for sampling weights; see `summary_at`
    work: float  # of one evaluation of the objective

    @classmethod
    def of(
        cls, problem: GramProblem, mode: Mode, settings: EMSettings, widening: Floats | None
    ) -> "Postponed":
        problem = problem._replace(joint=mode.joint)
        analysis, work = analyse(mode.joint), _work_of(problem, mode)
        apart = {*analysis.names("integrated"), *analysis.names("linear")}
        apart |= unidentified(problem, settings.hyperprior).keys()
        sites = tuple(site for site in analysis.free if site.name not in apart)
        while size_of(sites) > min(_MOST_COORDINATES, _MOST_WORK / work):
            largest = max(sites, key=lambda site: size_of((site,)))
            if size_of((largest,)) == 1:
                break
            sites = tuple(site for site in sites if site != largest)
        ascent = mode.ascent
        return cls(
            joint=mode.joint,
            observed=problem.observed,
            processes=problem.processes,
            plan=make_plan(settings.hyperprior, settings.bound, problem, settings.reml),
            mode=Settled(ascent.history[-1], mode.values, ascent.state.shared.widths, mode.state),
            sites=sites,
            widening=widening,
            work=work,
        )

    def profile(self) -> Profile:
        blocks = Blocks.of(self.joint, self.observed, self.processes)
        return Profile(self.plan, blocks, self.sites, self.mode)

    def summary(self, profile: Profile, settled: Settled) -> Summary:
        settings = Settings(self.plan.hyperprior, self.plan.bound)
        return summary_at(profile.blocks, settings, settled.values, settled.state, self.widening)

    def derivatives(
        self, profile: Profile, further: Callable[[Settled], Floats], central: bool
    ) -> Derivatives:
        """Take the derivatives by the quicker way, counting the time to compile a gradient."""
        size = len(profile.centre)
        if size**2 * (self.work / _steps_to_settle(self.mode.state) + _OVERHEAD) <= _COMPILING:
            return profile.derivatives_by_values(further)
        return profile.derivatives_by_gradient(further, central)

    def affords(self, evaluations: int) -> bool:
        return evaluations * self.work <= _AFFORDABLE


def _work_of(problem: GramProblem, mode: Mode) -> float:
    joint, analysis = problem.joint, analyse(problem.joint)
    F, Z = len(joint.terms.varying), len(joint.terms.common)
    operations = joint.num_tasks * F * (2 * F**2 + 40 * F + 4 * Z * (F + Z))
    if problem.rows is not None:
        operations += problem.rows.y.size * (300 + 2 * (F + Z) ** 2)
    in_all = problem.processes.sum(float(operations)) * analysis.copies
    steps = _steps_to_settle(mode.state)
    return 1e-9 * steps * float(in_all + size_of(analysis.sites("linear")) ** 3 + 1e5)


def _steps_to_settle(state: VariationalState) -> int:
    return 4 if jax.tree.leaves(state) else 1


def with_uncertainty(posterior: GaussianPosterior, postponed: Postponed) -> GaussianPosterior:
    """Return the posterior with the uncertainty of the other sites, to be computed on first use.

    Maximum likelihood plugs those sites in. As in lme4, its standard errors still invert the whole
    curvature unless the likelihood is Gaussian, where the two blocks are nearly orthogonal.
    """
    joint, processes = posterior.joint, postponed.processes
    if not postponed.sites:
        return posterior
    if postponed.plan.hyperprior:
        integral = Lazy(partial(_integrate, postponed))
        posterior = posterior.with_uncertainty(Lazy(partial(_uncertainty_of, integral)))
        analysis = posterior.analysis
        is_linear = joint.likelihood.exact and analysis.exact and analysis.components == 1
        is_plain = is_linear and analysis.learns_average and not analysis.coupled
        if not (is_plain and processes.sum(joint.num_tasks) >= _MANY_TASKS):
            posterior = replace(posterior, standard_errors=Lazy(partial(_errors_of, integral)))
    elif not joint.likelihood.exact:
        posterior = replace(posterior, standard_errors=Lazy(partial(_wald_errors, postponed)))
    # Processes have to do the work together, and later one of them may ask alone.
    return posterior.completed() if processes.size > 1 else posterior


def _wald_errors(postponed: Postponed) -> Floats:
    """Return the population's standard errors from the curvature in all the shared sites."""
    units = postponed.joint.units.coefficients
    with jax.enable_x64(True):
        profile = postponed.profile()

        def estimate(settled: Settled) -> Estimate:
            return postponed.summary(profile, settled).population.estimate(units)

        derivatives = postponed.derivatives(profile, lambda own: estimate(own).mean, central=True)
        plugged_in = estimate(profile.mode).sd
    of_gradient, of_estimate = np.hsplit(derivatives.jacobian, [len(profile.centre)])
    used = (-np.diagonal(of_gradient) > _LEAST_CURVATURE) & (derivatives.steps < 1)
    scale, axes, eigenvalues = derivatives._replace(
        jacobian=of_gradient[np.ix_(used, used)], steps=derivatives.steps[used]
    ).decomposed()
    root = scale[:, None] * axes / np.sqrt(np.maximum(eigenvalues, _LEAST_EIGENVALUE))
    return np.sqrt(plugged_in**2 + ((root.T @ of_estimate[used]) ** 2).sum(axis=0))


class _Axes(NamedTuple):
    """Directions from the mode, along which the sites are taken to be independent."""

    of_sites: Floats  # a row for each axis, about one standard deviation long
    of_linear: Floats  # how far the linear block follows
    slices: list[Slice]

    @classmethod
    def of(cls, profile: Profile, postponed: Postponed) -> "_Axes":
        def fall_along(axis: Floats) -> Callable[[float], float]:
            return lambda t: top - profile.at(centre + t * axis, _COARSE).objective

        centre, top = profile.centre, profile.mode.objective
        thorough = postponed.affords(10 * len(centre))
        derivatives = postponed.derivatives(
            profile, lambda own: profile.linear_block(own.values), central=thorough
        )
        scale, directions, eigenvalues = derivatives.decomposed()
        axes = (scale[:, None] * directions / np.sqrt(eigenvalues)).T
        slices = [
            Slice.probed(fall_along(axis)) if thorough or weak else Slice.normal()
            for axis, weak in zip(axes, eigenvalues < _WEAK_CURVATURE, strict=True)
        ]
        axes = axes[[own is not None for own in slices]]
        of_linear = axes @ derivatives.jacobian[:, len(centre) :]
        return cls(axes, of_linear, [own for own in slices if own is not None])


class _Integral(NamedTuple):
    uncertainty: SharedUncertainty
    standard_errors: Floats


def _uncertainty_of(integral: Lazy[_Integral]) -> SharedUncertainty:
    return integral.value.uncertainty


def _errors_of(integral: Lazy[_Integral]) -> Floats:
    return integral.value.standard_errors


def _integrate(postponed: Postponed) -> _Integral:
    with jax.enable_x64(True):
        profile = postponed.profile()
        axes = _Axes.of(profile, postponed)
        integrand = _Integrand(postponed, profile)
        count = _MOST_WEIGHTED
        while count >= _FEWEST_WEIGHTED and not postponed.affords(2 * count):
            count //= 2
        is_normal = all(own.is_nearly_normal for own in axes.slices)
        if is_normal or count < max(_FEWEST_WEIGHTED, 2 * len(axes.slices)):
            return integrand.by_pairs(axes)
        return integrand.by_importance(axes, count)


class _Integrand:
    """Gives the posterior at each node, and adds the nodes up."""

    def __init__(self, postponed: Postponed, profile: Profile) -> None:
        self._postponed, self._profile = postponed, profile
        self._at_mode = postponed.summary(profile, profile.mode)
        self._inverse_root = np.linalg.inv(self._at_mode.root)
        self._linear_sites = analyse(postponed.joint).sites("linear")
        self._population = self._at_mode.population.estimate(postponed.joint.units.coefficients)

    def by_importance(self, axes: _Axes, count: int) -> _Integral:
        profile, proposal = self._profile, Proposal.widened(axes.slices, count)
        settled = [profile.at(profile.centre + x, _COARSE) for x in proposal.points @ axes.of_sites]
        objectives = np.array([own.objective for own in settled])
        fractions, exponents = np.frexp(proposal.weights(objectives - profile.mode.objective))
        weights = np.ldexp(np.round(fractions * 2**_BITS), exponents)
        used = np.flatnonzero(weights > 1e-2 * weights.mean())
        weights = weights[used] / weights[used].sum()
        summaries = [self._summary(settled[index]) for index in used]
        labels = split_evenly(self._features(summaries), weights, _STRATUM_SPREAD, _MOST_STRATA)
        strata = [
            merged([_stacked([summaries[index] for index in own], weights[own])])
            for own in (np.flatnonzero(labels == label) for label in range(labels.max() + 1))
        ]
        return self._integral(summaries, weights, labels, strata, draws=None)

    def by_pairs(self, axes: _Axes) -> _Integral:
        profile, size = self._profile, len(axes.slices)
        count = _MOST_PAIRED if self._postponed.affords(10 * _MOST_PAIRED) else _FEWEST_PAIRED
        points = Proposal.of(axes.slices, balanced_levels(count, size)).points
        summaries: list[Summary] = []

        def batch(offset: Floats) -> Stratum:
            summary = self._summary(profile.at(profile.centre + offset, _COARSE))
            # The tasks may be many, so only one node's are in memory at a time.
            summaries.append(summary._replace(marginals=None, sufficient_stats=None))  # type: ignore[arg-type]
            return _stacked([summary], np.array([1 / count]))

        strata = [merged(map(batch, points @ axes.of_sites))]
        weights, labels = np.full(count, 1 / count), np.zeros(count, int)
        return self._integral(summaries, weights, labels, strata, self._draws(axes))

    def _draws(self, axes: _Axes) -> Nodes:
        """Return many points of the proposal, with the linear block following to first order."""
        profile = self._profile
        size = sum(map(np.size, self._at_mode.values.values()))
        count = max(_FEWEST_PAIRED, min(_DRAWS, _MOST_DRAWN_VALUES // size // 2 * 2))
        points = Proposal.of(axes.slices, balanced_levels(count, len(axes.slices))).points
        values = [
            self._at_mode.values | profile.values_at(profile.centre + offset) | self._linear(moved)
            for offset, moved in zip(points @ axes.of_sites, points @ axes.of_linear, strict=True)
        ]
        return self._nodes(values, np.full(count, 1 / count), np.zeros(count, int))

    def _linear(self, moved: Floats) -> Values:
        """Return the linear block so far from the mode, rounded to a fraction of its sd."""
        rounded = np.round(self._inverse_root @ moved * 2**_BITS) / 2**_BITS
        at_mode = self._profile.linear_block(self._at_mode.values)
        return unflatten(at_mode + self._at_mode.root @ rounded, self._linear_sites)

    def _summary(self, settled: Settled) -> Summary:
        as_vector = self._profile.linear_block
        rounded = self._linear(as_vector(settled.values) - as_vector(self._at_mode.values))
        # The variational state is the mode's, as it is for draws and for later tasks.
        settled = self._profile.mode._replace(values=settled.values | rounded)
        return self._postponed.summary(self._profile, settled)

    def _features(self, summaries: Sequence[Summary]) -> Floats:
        """Return what nodes of one stratum should agree in, which is mostly standard deviations."""
        postponed, processes = self._postponed, self._postponed.processes
        sds = [own.population.estimate(postponed.joint.units.coefficients).sd for own in summaries]
        of_tasks = processes.sum(
            np.array([np.einsum("ckff->f", np.asarray(x.marginals.cov)) for x in summaries])
        )
        features = [np.log(np.hstack([sds, np.sqrt(of_tasks)]) + np.finfo(float).tiny)]
        if not postponed.joint.likelihood.exact:
            # A cutpoint is correlated with the predictor, which only separate strata can show.
            for leaves in zip(*(jax.tree.leaves(own.params) for own in summaries), strict=True):
                params = np.reshape(leaves, (len(leaves), -1))
                spread = np.where(np.ptp(params, axis=0) > 0, params.std(axis=0), np.inf)
                features.append(2 * _STRATUM_SPREAD * params / spread)
        return np.hstack(features)

    def _nodes(self, values: Sequence[Values], weights: Floats, labels: np.ndarray) -> Nodes:
        stacked = {name: np.stack([own[name] for own in values]) for name in values[0]}
        return Nodes(parameters_of(self._postponed.joint, stacked), weights, labels)

    def _integral(
        self,
        summaries: Sequence[Summary],
        weights: Floats,
        labels: np.ndarray,
        strata: list[Stratum],
        draws: Nodes | None,
    ) -> _Integral:
        units, size = self._postponed.joint.units.coefficients, len(self._inverse_root)
        errors, covariances = 0 * self._population.sd, np.zeros((len(strata), size, size))
        for summary, weight, label in zip(summaries, weights, labels, strict=True):
            own = summary.population.estimate(units)
            errors += weight * (own.sd**2 + (own.mean - self._population.mean) ** 2)
            covariances[label] += weight * summary.root @ summary.root.T
        covariances /= np.bincount(labels, weights)[:, None, None]
        nodes = self._nodes([summary.values for summary in summaries], weights, labels)
        roots = np.stack(list(map(root_of, covariances)))
        return _Integral(SharedUncertainty(nodes, draws, roots, strata), np.sqrt(errors))


def _stacked(summaries: Sequence[Summary], weights: Floats) -> Stratum:
    """Return the nodes' posteriors along a first axis, with their weights."""
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(own.stratum for own in summaries))
    return stacked._replace(log_weight=np.log(weights))
