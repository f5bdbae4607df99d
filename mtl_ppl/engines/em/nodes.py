"""Integrate over the shared sites outside the linear block.

The curvature of EM's objective gives axes, and a few evaluations along each give its shape there.
If that is far from normal, as with few tasks, the nodes are an importance sample. Otherwise a few
nodes in opposite pairs give the first-order correction of Kass and Steffey (1989).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import analyse, unflatten
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.axes import COARSE, Axes
from mtl_ppl.engines.em.postponed import Postponed
from mtl_ppl.engines.em.profile import Profile, Settled
from mtl_ppl.optimize.importance import Proposal, balanced_levels
from mtl_ppl.posteriors.last_e_step import Summary
from mtl_ppl.posteriors.strata import Stratum, merged, root_of, split_evenly
from mtl_ppl.posteriors.uncertainty import Nodes, SharedUncertainty
from mtl_ppl.support.concurrency import Lazy
from mtl_ppl.support.types import Values

_FEWEST_WEIGHTED, _MOST_WEIGHTED = 64, 512
_FEWEST_PAIRED, _MOST_PAIRED = 16, 64
_DRAWS, _MOST_DRAWN_VALUES = 500, 1_000_000
# Strata are split until the log of each standard deviation has at most this sd within them.
_STRATUM_SPREAD, _MOST_STRATA = 0.12, 24
# Weights keep this many bits, and the linear block this many below its sd. In full they would be
# hundreds of exact equations in the rows of any task that a file leaves out.
_BITS = 8


class Integral(NamedTuple):
    uncertainty: SharedUncertainty
    standard_errors: Floats


class Sampled(NamedTuple):
    """What a sample of very many tasks gives of the integral, with one pass over the others."""

    axes: Axes
    draws: Nodes


def from_sample(postponed: Postponed) -> Sampled | None:
    """Return it, unless the tasks are too few or the sample does not stand for them."""
    with jax.enable_x64(True):
        if (sample := postponed.of_sample()) is None:
            return None
        profile = postponed.profile()
        axes = Axes.of_sample(profile, sample.profile())
        return axes and Sampled(axes, _Integrand(postponed, profile).draws(axes))


def integrate(postponed: Postponed, sampled: Lazy[Sampled | None]) -> Integral:
    with jax.enable_x64(True):
        profile = postponed.profile()
        axes = Axes.of(profile, postponed) if sampled.value is None else sampled.value.axes
        integrand = _Integrand(postponed, profile)
        count = _MOST_WEIGHTED
        while count >= _FEWEST_WEIGHTED and not postponed.affords(3 * count // 2):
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

    def by_importance(self, axes: Axes, count: int) -> Integral:
        profile, proposal = self._profile, Proposal.widened(axes.slices, count)
        settled = [profile.at(profile.centre + x, COARSE) for x in proposal.points @ axes.of_sites]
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

    def by_pairs(self, axes: Axes) -> Integral:
        profile, size = self._profile, len(axes.slices)
        count = _MOST_PAIRED if self._postponed.affords(10 * _MOST_PAIRED) else _FEWEST_PAIRED
        points = Proposal.of(axes.slices, balanced_levels(count, size)).points
        summaries: list[Summary] = []

        def batch(offset: Floats) -> Stratum:
            summary = self._summary(profile.at(profile.centre + offset, COARSE))
            # The tasks may be many, so only one node's are in memory at a time.
            summaries.append(summary._replace(marginals=None, sufficient_stats=None))  # type: ignore[arg-type]
            return _stacked([summary], np.array([1 / count]))

        strata = [merged(map(batch, points @ axes.of_sites))]
        weights, labels = np.full(count, 1 / count), np.zeros(count, int)
        return self._integral(summaries, weights, labels, strata, self.draws(axes))

    def draws(self, axes: Axes) -> Nodes:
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
        # The generic family's state does not follow the noise, and gives a root only at the mode.
        root = np.asarray(self._at_mode.root) if analyse(self._postponed.joint).generic else None
        return self._postponed.summary(self._profile, settled, root)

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
    ) -> Integral:
        units, size = self._postponed.joint.units.coefficients, len(self._inverse_root)
        errors, covariances = 0 * self._population.sd, np.zeros((len(strata), size, size))
        for summary, weight, label in zip(summaries, weights, labels, strict=True):
            own = summary.population.estimate(units)
            errors += weight * (own.sd**2 + (own.mean - self._population.mean) ** 2)
            covariances[label] += weight * summary.root @ summary.root.T
        covariances /= np.bincount(labels, weights)[:, None, None]
        nodes = self._nodes([summary.values for summary in summaries], weights, labels)
        roots = np.stack(list(map(root_of, covariances)))
        return Integral(SharedUncertainty(nodes, draws, roots, strata), np.sqrt(errors))


def _stacked(summaries: Sequence[Summary], weights: Floats) -> Stratum:
    """Return the nodes' posteriors along a first axis, with their weights."""
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(own.stratum for own in summaries))
    return stacked._replace(log_weight=np.log(weights))
