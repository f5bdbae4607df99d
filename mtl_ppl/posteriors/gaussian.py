"""EM's posterior: the mode of the shared quantities, and their uncertainty once it is asked for.

Estimates and predictions are those at the mode, with a joint Gaussian for all that is linear.
Standard deviations, intervals and draws also average over the other shared quantities.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse, unflatten
from mtl_ppl.core.draws import Sample
from mtl_ppl.core.e_step import (
    ObservedData,
    SufficientStats,
    VariationalState,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import round_up
from mtl_ppl.posteriors import gaussian_programs as programs
from mtl_ppl.posteriors.base import (
    EMEstimate,
    GramPosterior,
    described,
    in_double,
    is_drawn,
    random_keys,
)
from mtl_ppl.posteriors.joint_draws import JointDraws, SharedDraws, TasksToDraw, batches
from mtl_ppl.posteriors.last_e_step import Summary
from mtl_ppl.posteriors.marginals import Estimate, TaskMarginals
from mtl_ppl.posteriors.strata import Stratum, coef_error, merged
from mtl_ppl.posteriors.uncertainty import Nodes, SharedUncertainty
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.support.concurrency import Lazy, cached_property
from mtl_ppl.support.types import Values

_DRAWS_PER_CALL = 50
_NODES_PER_CALL = 16
# With this many tasks, the variances of a linear model add about 0.1% to a standard error.
MANY_TASKS = 1000


@dataclass(frozen=True, eq=False)
class GaussianPosterior(GramPosterior):
    """The posterior of an EM fit by the gram solver."""

    root: Float[np.ndarray, "linear linear"]  # of the linear block's covariance at the mode
    uncertainty: Lazy[SharedUncertainty] | None = None  # None if the mode is plugged in
    standard_errors: Lazy[Floats] | None = None  # None if `population` has them
    # The nodes that `uncertainty` draws from, if they can be had without its pass over the tasks.
    quick_draws: Lazy[Nodes | None] | None = None
    log_evidence: float = np.nan  # at the mode, for the engine to report

    @classmethod
    def of(cls, joint: Joint, summary: Summary, bound: str) -> "GaussianPosterior":
        """Return the posterior that plugs in the shared sites of this summary."""
        stratum = summary.stratum
        with jax.enable_x64(True):
            analysis = analyse(joint)
        return cls(
            joint=joint,
            em_estimate=EMEstimate(
                analysis=analysis.traits,
                values=parameters_of(joint, summary.values),
                bound=bound,
                atom_sites=summary.sites_for_new_task,
            ),
            sufficient_stats=summary.sufficient_stats,
            tasks=stratum.tasks,
            common=stratum.common,
            params=stratum.params,
            population=summary.population.estimate(joint.units.coefficients),
            reported=summary.reported,
            root=np.asarray(summary.root),
            log_evidence=float(summary.log_evidence),
        )

    def with_uncertainty(self, uncertainty: Lazy[SharedUncertainty]) -> "GaussianPosterior":
        """Return the posterior with this uncertainty, whose strata hold its tasks in order."""
        tasks = self.tasks._replace(place=np.arange(self.tasks.mean.shape[1])[None])
        return replace(self, tasks=tasks, uncertainty=uncertainty)

    def completed(self) -> "GaussianPosterior":
        """Return the posterior with nothing left to compute, and no strata of any other tasks."""
        population = self.population._replace(sd=self.population_sd)
        posterior = replace(self, population=population, standard_errors=None, quick_draws=None)
        if self.uncertainty is None:
            return posterior
        strata = self.strata(np.arange(self.tasks.mean.shape[1]))
        return posterior.with_uncertainty(Lazy.of(self.uncertainty.value._replace(strata=strata)))

    @property
    def population_sd(self) -> Floats:
        return self.population.sd if self.standard_errors is None else self.standard_errors.value

    @cached_property
    def coef_mean(self) -> Floats:
        means = self.tasks._replace(cov=None, with_common=None)
        return means.coef(self.common, self.joint.units).mean

    @cached_property
    def coef(self) -> Estimate:
        mean = self.coef_mean
        return Estimate(mean, coef_error(self.strata(np.arange(len(mean))), mean, self.joint.units))

    def strata(self, chosen: Indices) -> list[Stratum]:
        if self.uncertainty is None:
            return super().strata(chosen)
        assert self.tasks.place is not None
        place, fitted = self.tasks.place[0, chosen], self.uncertainty.value.strata
        if (place >= 0).all():
            return [stratum.of_tasks(place) for stratum in fitted]
        later = self._strata_from_statistics(chosen[place < 0])
        in_order = np.argsort(np.argsort(place < 0, kind="stable"))

        def joined(first: Stratum, second: Stratum) -> Stratum:
            both = first.of_tasks(place[place >= 0]).tasks, second.tasks
            tasks = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *both)
            return first._replace(tasks=tasks).of_tasks(in_order)

        return list(map(joined, fitted, later))

    def _strata_from_statistics(self, chosen: Indices) -> list[Stratum]:
        joint, stats, analysis = self.joint, self.sufficient_stats, self.analysis
        if analysis.paddable and not (analysis.coupled or analysis.reads):
            padded = np.resize(chosen, round_up(len(chosen)))
            joint = replace(joint, num_tasks=len(padded))
            stats, chosen = jax.tree.map(lambda x: x[:, padded], stats), np.arange(len(chosen))
        state = VariationalState(None, None, stats.families)
        return self.predict_strata(joint, stats.observed(), state, chosen)

    def predict_strata(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> list[Stratum]:
        if self.uncertainty is None:
            return super().predict_strata(joint, observed, state, chosen)
        nodes, roots = self.uncertainty.value.nodes, self.uncertainty.value.roots
        with jax.enable_x64(True):
            given = device_put((joint, observed, state, self.em_estimate.values))

        def batch(members: Indices) -> Stratum:
            padded = np.resize(members, _NODES_PER_CALL)
            values = {name: x[padded] for name, x in nodes.values.items()}
            root = roots[nodes.stratum[members[0]]]
            own = in_double(programs.tasks_at_nodes, self.em_estimate.bound, values, root, *given)
            own = jax.tree.map(lambda x: x[: len(members)], own)
            tasks = jax.tree.map(lambda x: x[:, :, chosen], own.tasks)
            return own._replace(log_weight=np.log(nodes.weights[members]), tasks=tasks)

        def of_stratum(index: int) -> Stratum:
            members = np.flatnonzero(nodes.stratum == index)
            cuts = np.arange(_NODES_PER_CALL, len(members), _NODES_PER_CALL)
            return merged(map(batch, np.split(members, cuts)))

        return list(map(of_stratum, range(len(roots))))

    @property
    def integrates(self) -> bool:
        return self.uncertainty is not None

    def plugged_in(self) -> "GaussianPosterior":
        return replace(self, uncertainty=None)

    def shared_draws(self, number: int, rng: np.random.Generator) -> Values:
        return self._drawn_nodes(number, rng).values

    def _drawn_nodes(self, number: int, rng: np.random.Generator) -> Nodes:
        """Return nodes of equal weight, with the linear block drawn around its mean at each."""
        nodes = Nodes(super().shared_draws(1, rng), np.ones(1), np.zeros(1, int))
        roots = self.root[None]
        if self.uncertainty and (quick := self.quick_draws and self.quick_draws.value):
            nodes = quick
        elif self.uncertainty is not None:
            uncertainty = self.uncertainty.value
            nodes, roots = uncertainty.draws or uncertainty.nodes, uncertainty.roots
        chosen = nodes.resampled(number, rng)
        errors = rng.standard_normal((len(self.root), number))
        for index, root in enumerate(roots):
            own = nodes.stratum[chosen] == index
            errors[:, own] = root @ errors[:, own]
        values = {name: x[chosen] for name, x in nodes.values.items()}
        with jax.enable_x64(True):
            sites = analyse(self.joint).sites("linear")
        for name, entries in unflatten(np.arange(len(errors), dtype=float), sites).items():
            values[name] = values[name] + errors.T[:, entries.astype(int)]
        return Nodes(values, np.full(number, 1 / number), nodes.stratum[chosen])

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        nodes = self._drawn_nodes(number, rng)
        own = described(self.joint, nodes.values, number)
        return SharedDraws(own.reported, own.population, own.params, nodes.stratum)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        pieces = [own.sample for own in self._samples(self.own_tasks, number, rng)]
        sample = jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
        coef = self.joint.units.varying(sample.common[:, None]).to_data(sample.coef)
        local = {name: value for name, value in sample.local.items() if is_drawn(name)}
        return {"coef": coef, **local, **sample.reported}

    def draw_tasks(
        self, tasks: TasksToDraw, number: int, rng: np.random.Generator
    ) -> Iterator[tuple[JointDraws, Values]]:
        for sample, params, values in self._samples(tasks, number, rng):
            coef, common, stats = map(np.asarray, (sample.coef, sample.common, sample.local_stats))
            yield JointDraws((coef,), common, params, stats), values

    def _samples(
        self, tasks: TasksToDraw, number: int, rng: np.random.Generator
    ) -> Iterator["_Drawn"]:
        joint, marginals = tasks.joint, self.tasks
        if tasks.names is not None:
            _, marginals = self.infer(joint, tasks.observed, tasks.state, ())
        with jax.enable_x64(True):
            inputs = device_put(
                programs.DrawInputs(
                    joint,
                    tasks.observed,
                    tasks.state,
                    self.em_estimate.values,
                    marginals.log_responsibilities,
                )
            )
        shared, keys = self.shared_draws(number, rng), random_keys(rng, number)
        size = batches(_DRAWS_PER_CALL, joint.num_tasks * len(joint.terms.varying))[0].stop
        size = size if size == _DRAWS_PER_CALL else min(size, number)
        for start in range(0, number, size):
            # Every call has as many draws, so that all share one compilation.
            own = np.arange(start, start + size) % number
            values = {name: x[own] for name, x in shared.items()}
            sample, params = in_double(programs.draw_tasks, inputs, values, keys[own])
            yield jax.tree.map(itemgetter(slice(number - start)), _Drawn(sample, params, values))

    @property
    def is_normal(self) -> bool:
        """Whether the coefficients are jointly normal, and independent given the linear block.

        With many tasks the variances are known so well that they are taken to be.
        """
        traits = self.analysis
        is_plain = traits.exact and traits.components == 1 and not traits.coupled
        return is_plain and (self.uncertainty is None or self.joint.num_tasks >= MANY_TASKS)

    def loadings(self) -> Float[np.ndarray, "tasks features linear"]:
        """Return how each task's mean follows the linear block's standard normal errors."""
        tasks, estimate, roots = self.own_tasks, self.em_estimate, (self.root, self.common.root)
        given = self.joint, estimate.values, *roots, tasks.observed, tasks.state
        return np.asarray(in_double(programs.loadings_of_tasks, *given))

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        estimate, roots = self.em_estimate, (self.root, self.common.root)
        stats, marginals = in_double(
            programs.infer_tasks, estimate.bound, joint, estimate.values, *roots, observed, state
        )
        if self.uncertainty is not None:
            marginals = marginals._replace(place=np.full((1, joint.num_tasks), -1))
        return stats, marginals

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        _, marginals = self.infer(joint, observed, state, ())
        return jax.tree.map(lambda x: x[:, chosen], marginals)


class _Drawn(NamedTuple):
    sample: Sample
    params: PyTree  # the likelihood's
    values: Values  # the learned quantities
