"""The E-step: a mixture of families meets the rows, component by component.

Fitting, adapting, predicting new tasks and drawing are all this one step. They differ in what is
observed, and in whether the linear quantities move.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.families.base import EStepInputs, TaskPosterior
from mtl_ppl.families.expansion import ComponentPosterior
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.kernels.linalg import multiply, scaled
from mtl_ppl.kernels.potential import Gram, Moments, Potential, TaskGram
from mtl_ppl.kernels.rows import RowSites, task_gram_of_sites, total_of_sites
from mtl_ppl.likelihoods.adaptive import TaskSites, expect_rows_of
from mtl_ppl.priors.part import ComponentsByPath
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.marks import PerTask, over_all
from mtl_ppl.support.types import AnyArray


class ObservedData(NamedTuple):
    """What is known of the tasks. Arrays lead with an axis of components, which broadcasts."""

    gram: Gram | None  # of rows that are not read again
    rows: ChunkedRows | None = None  # of an inexact likelihood
    # The log-likelihood of the rows in `gram`, less what their potential gives.
    level: Float[AnyArray, "components tasks"] | None = None
    local_stats: Float[Any, "components tasks statistics"] = None  # of those rows
    atom_sites: PyTree = None  # per stack; see `ComponentState.atom_sites`
    # Each task's weight in sums over tasks: 0 if it only pads a block, or else a sampling weight.
    present: Float[Any, "1 tasks"] = None
    # Of the rows in `gram`, after adaptive quadrature. See `core.excess_variance`.
    extra_precision: Float[AnyArray, "components tasks features features"] | None = None

    def total(self, values: Float[Array, "components tasks"]) -> Array:
        """Add up over the components and all the tasks."""
        return over_all((values if self.present is None else self.present * values).sum())

    def with_sites(self, sites: Gram | None) -> Gram:
        """Return the Gram form of all the rows, given that of the sites of `rows`."""
        grams = [gram for gram in (self.gram, sites) if gram is not None]
        if any(gram.total is None for gram in grams):
            grams = [gram.without_total() for gram in grams]
        return jax.tree.map(lambda first, *rest: sum(rest, first), *grams)


class VariationalState(NamedTuple):
    """The variational parameters."""

    # Only while a mixture is being fitted. In `marked` it is wrapped in `PerTask`.
    responsibilities: Float[Any, "components tasks"] | None
    gram: Gram | None  # of the rows' sites: `tasks` per component, and one `total` for all
    families: PyTree  # per stack, or None if none has any

    @property
    def marked(self) -> PyTree:
        """The state with its arrays per task marked, for a `BlockRunner`."""
        return VariationalState(
            PerTask(self.responsibilities), self.gram and self.gram.marked, PerTask(self.families)
        )


class SufficientStats(NamedTuple):
    """All that a fit keeps of the tasks' rows. Tasks are the second axis."""

    tasks: TaskGram
    level: Float[AnyArray, "components tasks"]  # these three are as in `ObservedData`
    local_stats: Float[AnyArray, "components tasks statistics"]
    atom_sites: PyTree
    families: PyTree  # as in `VariationalState`
    extra_precision: Float[AnyArray, "components tasks features features"] | None = None

    def observed(self, rows: ChunkedRows | None = None) -> ObservedData:
        gram = Gram(self.tasks, total=None, count=0 * self.level[:1, 0])
        return ObservedData(
            gram=gram,
            rows=rows,
            level=self.level,
            local_stats=self.local_stats,
            atom_sites=self.atom_sites,
            extra_precision=self.extra_precision,
        )


@partial(jit, optimise="if large")
def _first_families(joint: Joint) -> list[PyTree]:
    return joint.shared_at({}).mixture.map(lambda family: family.start(joint.num_tasks))


def first_state(
    joint: Joint, responsibilities: AnyArray | None, gram: Gram | None
) -> VariationalState:
    """Return a start, given the Gram form of the rows' first sites if they have any."""
    analysis = analyse(joint)
    if gram is not None:
        gram = jax.tree.map(lambda x: np.asarray(x)[None], gram)
        tasks = jax.tree.map(
            lambda x: np.broadcast_to(x, (analysis.components, *x.shape[1:])), gram.tasks
        )
        gram = gram._replace(tasks=tasks)
    return VariationalState(
        responsibilities, gram, None if analysis.exact else _first_families(joint)
    )


class Factorisation(NamedTuple):
    """The part of the E-step that holds for any values of the linear quantities."""

    potential: Potential
    component_states: list[ComponentState]
    absorbed: list[PyTree]  # per stack, the result of `Family.absorb`
    responsibilities: Array | None

    @classmethod
    def of(
        cls, joint: Joint, shared: Shared, observed: ObservedData, state: VariationalState
    ) -> "Factorisation":
        factorisation = cls.pending(joint, shared, observed, state)
        stacks = zip(shared.mixture.families, factorisation.e_step_inputs(shared), strict=True)
        absorbed = [
            over(lambda family, inputs: family.absorb(inputs), *own, compact=True) for own in stacks
        ]
        return factorisation._replace(absorbed=absorbed)

    @classmethod
    def pending(
        cls, joint: Joint, shared: Shared, observed: ObservedData, state: VariationalState
    ) -> "Factorisation":
        """Return one that has the E-step's inputs, but has factorised nothing yet."""
        mixture, responsibilities = shared.mixture, state.responsibilities
        if responsibilities is not None:
            # An extrapolated step may have left the simplex.
            responsibilities = jnp.maximum(responsibilities, 0.0) + 1e-300
            responsibilities /= responsibilities.sum(axis=0)
        gram = observed.with_sites(state.gram)
        nothing = [None] * len(mixture.families)
        stacks = zip(
            state.families or nothing,
            mixture.split(responsibilities),
            observed.atom_sites or nothing,
            strict=True,
        )
        component_states = [
            ComponentState(variational, own, atom_sites, observed.present)
            for variational, own, atom_sites in stacks
        ]
        return cls(potential_of(joint, gram, shared.params), component_states, [], responsibilities)

    def e_step_inputs(self, shared: Shared) -> list[EStepInputs]:
        potentials = shared.mixture.split(self.potential)
        return [
            EStepInputs(p, shared.common[None], s)
            for p, s in zip(potentials, self.component_states, strict=True)
        ]

    def map(
        self, shared: Shared, function: Callable[..., PyTree], *per_stack: Sequence[PyTree]
    ) -> list[PyTree]:
        """Call `function(family, absorbed, inputs, ...)` for each component."""
        return shared.mixture.map(function, self.absorbed, self.e_step_inputs(shared), *per_stack)


def potential_of(joint: Joint, gram: Gram, params: PyTree) -> Potential:
    """Return the potential of each component's Gram form."""
    one = joint.likelihood.potential(component(gram), params)
    return Potential(gram, jnp.asarray(one.scale)[None], jnp.asarray(one.constant)[None])


class EStepResult(NamedTuple):
    """The outcome of the E-step."""

    posteriors: list[TaskPosterior]  # per stack
    moments: Moments
    log_responsibilities: Float[Array, "components tasks"]
    log_evidence: Array
    log_likelihood: Array  # its expectation, in all
    fits: Float[Array, "components tasks"]  # the same, but for a constant
    local_stats: Float[Array, "components tasks statistics"]
    sites: RowSites | None  # the Gaussian sites that approximate an inexact likelihood
    task_sites: TaskSites | None  # what adaptive quadrature adds to those
    # That of `ObservedData`, until `with_extra_precision` adds that of its `rows`.
    extra_precision: AnyArray | None


def expect(
    joint: Joint,
    shared: Shared,
    observed: ObservedData,
    factorisation: Factorisation,
    bound: str,
    hold_responsibilities: Array | bool = False,
) -> EStepResult:
    """Return the tasks' posteriors and the evidence, or its bound."""
    mixture, params, likelihood = shared.mixture, shared.params, joint.likelihood
    posteriors = factorisation.map(shared, lambda family, *given: family.posterior(*given))
    moments, divergence = mixture.join([(p.moments, p.divergence) for p in posteriors])

    fits, constant = jnp.zeros_like(divergence), jnp.zeros(())
    sites, task_sites, local_stats = None, None, observed.local_stats
    if local_stats is None:
        local_stats = jnp.zeros((1, joint.num_tasks, likelihood.local_stats_size))
    if observed.gram is not None:
        potential = potential_of(joint, observed.gram, params)
        fits += over(Potential.expected_gain, potential, moments)
        constant = component(potential).log_at_zero(shared.common)
    if observed.level is not None:
        fits += observed.level
    if (rows := observed.rows) is not None:
        new, task_sites = over(
            lambda m, t: expect_rows_of(likelihood, rows, params, m, bound, t), moments, local_stats
        )
        fits, sites, local_stats = fits + new.values, new.sites, local_stats + new.local_stats

    log_odds = mixture.log_weights + fits - divergence
    log_responsibilities = (
        jax.nn.log_softmax(log_odds, axis=0) if mixture.size > 1 else 0 * log_odds
    )
    if factorisation.responsibilities is not None:
        log_responsibilities = jnp.where(
            hold_responsibilities, jnp.log(factorisation.responsibilities), log_responsibilities
        )
    responsibilities = jnp.exp(log_responsibilities) if mixture.size > 1 else 1.0
    # A component of no weight has log odds of minus infinity, and no responsibility.
    gains = jnp.where(responsibilities > 0, log_odds - log_responsibilities, 0.0)
    log_evidence = constant + observed.total(responsibilities * gains)
    log_evidence -= mixture.join([p.shared_divergence for p in posteriors]).sum()
    local_stats = jnp.broadcast_to(local_stats, (mixture.size, *local_stats.shape[1:]))
    return EStepResult(
        posteriors=posteriors,
        moments=moments,
        log_responsibilities=log_responsibilities,
        log_evidence=log_evidence,
        log_likelihood=constant + observed.total(responsibilities * fits),
        fits=fits,
        local_stats=local_stats,
        sites=sites,
        task_sites=task_sites,
        extra_precision=observed.extra_precision,
    )


def next_state(
    shared: Shared, observed: ObservedData, factorisation: Factorisation, expected: EStepResult
) -> VariationalState:
    """Return the variational parameters that this E-step proposes."""
    responsibilities, gram = None, None
    if factorisation.responsibilities is not None:
        responsibilities = jnp.exp(expected.log_responsibilities)
    if (rows := observed.rows) is not None:
        has_total = factorisation.potential.gram.total is not None
        gram = _gram_of_components(rows, observed.present, expected, has_total)
    tangents = shared.mixture.split(
        factorisation.potential._replace(gram=observed.with_sites(gram))
    )
    families = factorisation.map(
        shared, lambda family, *given: family.improve(*given), expected.posteriors, tangents
    )
    return VariationalState(responsibilities, gram, families if jax.tree.leaves(families) else None)


def _gram_of_components(
    rows: ChunkedRows, present: Array | None, expected: EStepResult, has_total: bool
) -> Gram:
    """Return the Gram form of each component's sites. The total averages over the components."""
    num_components, K, F = expected.moments.mean.shape
    weights = jnp.ones((1, K)) if present is None else present
    of_chunks = weights[:, rows.task, None]
    tasks = over(lambda sites: task_gram_of_sites(rows, sites, K, F), expected.sites)
    if (task_sites := expected.task_sites) is not None:
        cross = over(multiply, task_sites.precision, task_sites.others)
        tasks = TaskGram(tasks.square + task_sites.precision, tasks.cross + cross)
    count = over_all((of_chunks * rows.weights).sum(axis=(1, 2)))
    if not has_total:
        return Gram(tasks, None, count)
    if num_components > 1:
        weights = weights * jnp.exp(expected.log_responsibilities)
        of_chunks = weights[:, rows.task, None]
    sites = jax.tree.map(lambda x: scaled(of_chunks, x).sum(axis=0), expected.sites)
    summed = jax.tree.map(lambda x: jnp.tensordot(weights, x, 2), tasks)
    total = total_of_sites(rows, sites, summed)
    if task_sites is not None:
        rest = over_all(jnp.einsum("ck,ckfa,ckfb->ab", weights, task_sites.others, cross))
        # As with the rows' sites, the constant term is left out.
        total += jnp.pad(rest * (1 - np.pad([[1.0]], (len(rest) - 1, 0))), (F, 0))
    return Gram(tasks, total[None], count)


def component_posteriors(
    shared: Shared,
    observed: ObservedData,
    expected: EStepResult,
    potential: Potential,
    state: VariationalState,
) -> ComponentsByPath:
    """Return what a prior's M-step needs, under the next potential and responsibilities."""
    mixture, common = shared.mixture, shared.common[None]
    component_states = (
        ComponentState(None, own, None, observed.present)
        for own in mixture.split(state.responsibilities)
    )
    e_step_inputs = map(EStepInputs, mixture.split(potential), repeat(common), component_states)
    stacks = map(ComponentPosterior, mixture.families, expected.posteriors, e_step_inputs)
    return dict(zip(mixture.paths, stacks, strict=True))


def remember(
    factorisation: Factorisation, expected: EStepResult, atom_sites: PyTree
) -> SufficientStats:
    """Return what is needed to take these tasks up again without their rows."""
    level = expected.fits - over(Potential.expected_gain, factorisation.potential, expected.moments)
    states = [component_state.state for component_state in factorisation.component_states]
    return SufficientStats(
        tasks=factorisation.potential.gram.tasks,
        level=level,
        local_stats=expected.local_stats,
        atom_sites=atom_sites,
        families=states,
        extra_precision=expected.extra_precision,
    )
