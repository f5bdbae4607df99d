"""The last E-step of a fit, and all that the fit keeps from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import ObservedData, SufficientStats, VariationalState, expect, remember
from mtl_ppl.core.joint import Joint
from mtl_ppl.posteriors.joint_draws import repeated
from mtl_ppl.posteriors.linearised import LinearisedEStep
from mtl_ppl.posteriors.marginals import Common, TaskMarginals
from mtl_ppl.posteriors.population import Population, population_of
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.runtime.marks import PerTask
from mtl_ppl.support.types import Values

# The least log-likelihood of a task under an atom, in place of one that overflows.
_WORST_FIT = -1e30


class Settings(NamedTuple):
    """What the last E-step needs of EM's settings. They are hashable, for compiled code."""

    hyperprior: bool
    bound: str


def summary_at(
    blocks: Blocks,
    settings: Settings,
    values: Values,
    state: VariationalState,
    widening: Float[np.ndarray, "linear linear"] | None,
    root: Float[np.ndarray, "linear linear"] | None = None,
) -> "Summary":
    """Return the posterior at these shared sites.

    `widening` multiplies the root of the linear block's covariance from the left, unless that is
    given as `root`.
    """
    with jax.enable_x64(True):
        summary = blocks.run(_summarise, settings, values, state.marked, widening, root)
        if not analyse(blocks.joint).has_atoms:
            return summary
        # During EM a task's own rows draw its atom toward it, which overstates its
        # responsibility. So it is recomputed from what the other tasks say of each atom.
        stats = PerTask(summary.sufficient_stats._replace(families=state.families))
        roots = summary.root, summary.population.common_root
        marginals, level = blocks.run(
            _marginals_given_others, settings.bound, summary.values, *roots, stats
        )
    sufficient_stats = summary.sufficient_stats._replace(level=level)
    return summary._replace(marginals=marginals, sufficient_stats=sufficient_stats)


def prepare_summary(
    settings: Settings, blocks: Blocks, values: Values, state: VariationalState
) -> None:
    """Start compiling `summary_at` in the background, for arguments of these shapes."""
    if not blocks.is_float32:
        blocks.prepare(_summarise, settings, values, state.marked, None, None)


class Summary(NamedTuple):
    """Everything that a fit keeps from the last E-step."""

    values: Values
    reported: Values
    params: PyTree
    log_evidence: Array
    root: Array
    sites_for_new_task: PyTree
    sufficient_stats: SufficientStats
    marginals: TaskMarginals
    population: Population

    @property
    def marked(self) -> "Summary":
        """The summary with its arrays per task marked, so that blocks of tasks can be joined."""
        return Summary._make(
            PerTask(value) if name in ("sufficient_stats", "marginals") else value
            for name, value in self._asdict().items()
        )

    @property
    def stratum(self) -> Stratum:
        """The tasks' posterior, as if these shared sites were certain."""
        population, (num_components, _, num_varying) = self.population, self.marginals.mean.shape
        return Stratum(
            log_weight=0.0,
            tasks=self.marginals,
            common=Common(population.mean[None, num_varying:], np.asarray(population.common_root)),
            params=repeated(num_components, self.params),
        )


def _summarise(
    settings: Settings,
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    widening: Array | None,
    root: Array | None,
) -> Summary:
    """Run the last E-step of a fit, on a block of tasks."""
    e_step = LinearisedEStep.at(joint, values, observed, state, settings.hyperprior, settings.bound)
    shared, factorisation = e_step.linearised.shared, e_step.factorisation
    if root is None:
        root = e_step.root(joint, observed)
        root = root if widening is None else widening @ root
    atom_sites = factorisation.map(
        shared, lambda family, absorbed, inputs: family.atom_sites(absorbed, inputs)
    )
    evaluation = joint.evaluate(values | e_step.atoms(joint))
    population = population_of(e_step, joint, observed, root, settings.hyperprior)
    marginals: Any = None  # under atoms, `_marginals_given_others` finds them
    if not analyse(joint).has_atoms:
        marginals = e_step.marginals(joint, root, population.common_root)
    return Summary(
        values=evaluation.values,
        reported=evaluation.reported,
        params=shared.params,
        log_evidence=e_step.result.log_evidence,
        root=root,
        sites_for_new_task=[for_new for _, for_new in atom_sites],
        sufficient_stats=remember(
            factorisation, e_step.result, [for_fitted for for_fitted, _ in atom_sites]
        ),
        marginals=marginals,
        population=population,
    ).marked


def _marginals_given_others(
    bound: str,
    joint: Joint,
    fitted: ObservedData,
    values: Values,
    root: Array,
    common_root: Array,
    sufficient_stats: SufficientStats,
) -> PerTask:
    """Return a block's marginals and `level`, with each task's prior for an atom set by others."""
    observed = sufficient_stats.observed()
    state = VariationalState(None, None, sufficient_stats.families)
    e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound=bound)
    if fitted.rows is not None:
        # A task's sites were fitted at each atom as EM left it. Drawn toward the task, a far atom
        # leaves the range in which they hold, so the rows themselves say how well it fits.
        fits = expect(joint, e_step.linearised.shared, fitted, e_step.factorisation, bound).fits
        level = sufficient_stats.level + jnp.fmax(fits, _WORST_FIT) - e_step.result.fits
        observed = observed._replace(level=level)
        e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound=bound)
    return PerTask((e_step.marginals(joint, root, common_root), observed.level))
