"""Run EM, and use its modes to choose the coordinates that SVI and NUTS work in."""

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.core.analysis import FreeSite, analyse, coordinates_where, size_of
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import site_values
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em import objective
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.em.modes import find_modes
from mtl_ppl.engines.em.posterior import posterior_at
from mtl_ppl.engines.em.restarts import Mode, find_mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.sampling.effects import BlockMap
from mtl_ppl.engines.sampling.mean_scales import gradient_before, scaled_slopes
from mtl_ppl.engines.sampling.partition import can_hold_labels
from mtl_ppl.engines.sampling.rotations import fix_rotations, rotated_matrices
from mtl_ppl.engines.sampling.target import (
    DRAWS_PER_CALL,
    Adjustment,
    AverageTask,
    Target,
    draw_all,
)
from mtl_ppl.families.elementwise import SourceSites
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.sampled.symmetries import may_rotate, symmetries_at
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

# The mode only sets the coordinates, so EM need not converge tightly.
_EM = EMSettings(hyperprior=True, bound="quadrature", max_steps=200, tolerance=1e-8)
# How far the log density may fall one unit along a whitened axis. A standard normal's falls by ½.
LARGEST_DROP = 1.0


def targets_of(
    problem: GramProblem,
    seed: int,
    progress: bool | None,
    count: int = 1,
    hold_labels: bool = False,
) -> tuple[list[Target], GaussianPosterior]:
    """Return up to `count` targets, each centred on another mode, and EM's best posterior.

    The targets are one density in different coordinates, so they share a compilation. With
    `hold_labels`, that of a Dirichlet process is given the tasks' labels, which NUTS then moves.
    """
    if problem.design is not None:
        return _weighted_target(problem, seed, progress)
    modes, posterior = modes_of(problem, seed, progress, count)
    return targets_around(modes, problem, seed, hold_labels), posterior


def settings_for(*joints: Joint) -> EMSettings:
    """Return EM's settings. It converges tightly only if parameters stay where it leaves them."""
    if any(analyse(joint).sites("parameter") for joint in joints):
        return _EM._replace(max_steps=EM.max_steps, tolerance=EM.tolerance)
    return _EM


def modes_of(
    problem: GramProblem, seed: int, progress: bool | None, count: int
) -> tuple[list[Mode], GaussianPosterior]:
    """Return up to `count` of EM's modes, and the posterior at the first, which is the best."""
    if analyse(problem.joint).sites("parameter"):
        count = 1  # These stay where EM leaves them, which has to be one place for all the chains.
    if can_hold_labels(problem.joint):
        count = 1  # The sampler regroups the tasks itself.
    modes = find_modes(settings_for(problem.joint), problem, seed, progress and None, count)
    return modes, posterior_at(problem, modes[0], _EM)


def targets_around(
    modes: list[Mode], problem: GramProblem, seed: int, hold_labels: bool
) -> list[Target]:
    joint, observed = device_put((modes[0].joint, problem.observed))
    modes = [mode._replace(joint=joint) for mode in modes]
    hold_labels = hold_labels and can_hold_labels(joint)
    rotated = _find_rotations(modes[0], observed, seed, hold_labels) if _may_turn(joint) else []
    return [_target_around(mode, observed, rotated, hold_labels) for mode in modes]


def _weighted_target(
    problem: GramProblem, seed: int, progress: bool | None
) -> tuple[list[Target], GaussianPosterior]:
    """Return the target without the tasks' weights, with its `Adjustment` for them.

    There is one target, because the adjustment holds for one labelling of clusters and factors.
    """
    (target,), plain = targets_of(problem.unweighted, seed, progress)
    joint = plain.joint
    start = site_values(joint, plain.em_estimate.values)
    problem = problem._replace(joint=joint, init=start)
    mode = find_mode(_EM, problem, seed, progress and None)
    weighted = posterior_at(problem, mode, _EM)

    free = analyse(joint).free
    sites = tuple(site for site in free if not site.integrated)
    is_linear = coordinates_where(free, lambda site: site.linear)
    is_estimated = coordinates_where(free, lambda site: site in sites)
    centres = np.zeros((2, size_of(free)))
    centres[:, is_estimated] = [objective.to_point(sites, joint, x) for x in (start, mode.values)]
    before, after = centres
    matrix = np.eye(size_of(free))
    matrix[np.ix_(is_linear, is_linear)] = weighted.root @ np.linalg.pinv(plain.root)
    adjustment = Adjustment(offset=after - matrix @ before, matrix=matrix)
    return [target._replace(adjustment=device_put(adjustment))], weighted


def _may_turn(joint: Joint) -> bool:
    """Whether the prior has a matrix that a rotation might leave as likely as it was."""
    matrices = [site for site in analyse(joint).sites("scattered") if len(site.shape) > 1]
    return may_rotate(joint) and any(not (site.linear or site.parameter) for site in matrices)


def _find_rotations(
    mode: Mode, observed: ObservedData, seed: int, hold_labels: bool
) -> list[Indices]:
    """Return `rotated_matrices` for the model's symmetries.

    They are sought at a draw, because the mode may have zeros that would pass for symmetries.
    """
    rng = np.random.default_rng(seed)
    target = _target_around(mode, observed, [], hold_labels)
    sample, shared = draw_all(target, rng.standard_normal((DRAWS_PER_CALL, target.size)), rng)
    draws = shared.values | sample.reported | sample.local
    symmetries = symmetries_at(mode.joint, {name: values[0] for name, values in draws.items()})
    return rotated_matrices(symmetries, _estimated_sites(mode.joint, hold_labels))


def _estimated_sites(joint: Joint, hold_labels: bool) -> tuple[FreeSite, ...]:
    """Return the sites that are whitened by the curvature at the mode.

    The target whitens atoms and a block of random effects itself, and parameters do not move.
    Given labels, sticks are integrated out.
    """
    in_block = _maps_block(joint)
    return tuple(
        site
        for site in analyse(joint).free
        if not (site.integrated or site.parameter or (site.solvable and in_block))
        and not (site.sticks and hold_labels)
    )


def _maps_block(joint: Joint) -> bool:
    analysis = analyse(joint)
    return bool(analysis.sites("effect")) and not analysis.has_atoms


def _target_around(
    mode: Mode, observed: ObservedData, rotated: list[Indices], hold_labels: bool
) -> Target:
    """Return the target that is whitened at this mode, with these matrices' rotations fixed."""
    joint, state = mode.joint, mode.state
    sites = _estimated_sites(joint, hold_labels)
    point = np.asarray(objective.to_point(sites, mode.blocks.joint, mode.values))
    gradient = objective.gradient(sites, _EM.hyperprior, _EM.bound, mode.blocks, mode.values, state)
    # That gradient has the other sites integrated out, and they only get columns of the identity.
    free = analyse(joint).free
    estimated = coordinates_where(free, lambda site: site in sites)
    is_held = coordinates_where(free, lambda site: site.parameter)
    is_absent = coordinates_where(free, lambda site: site.sticks and hold_labels)
    identity = np.eye(len(estimated))
    embedding = identity[:, estimated]

    def of_free(vector: Floats) -> Floats:
        return embedding @ gradient(vector[estimated])

    maps = (
        () if _maps_block(joint) else scaled_slopes(joint, mode.values, of_free, embedding @ point)
    )
    before_maps = gradient_before(maps, of_free)
    axes, jacobian = fix_rotations(rotated, point)

    def gradient_on_axes(offset: Floats) -> Floats:
        return np.asarray(before_maps(embedding @ (point + axes @ offset)))[estimated] @ axes

    root = objective.standard_axes(gradient_on_axes, np.zeros(axes.shape[1]), LARGEST_DROP)
    origin = embedding @ jacobian.shift_mode(point, axes @ root)
    if parameters := analyse(joint).sites("parameter"):
        origin[is_held] = objective.to_point(parameters, mode.blocks.joint, mode.values)
    jacobian = jacobian._replace(diagonal=jacobian.diagonal @ embedding.T)

    responsibilities = np.ones((1, joint.num_tasks))
    if state.responsibilities is not None:
        responsibilities = np.maximum(state.responsibilities, 0)
    gram = state.gram and _average_components(state.gram, responsibilities)
    average_task = None
    if analyse(joint).has_atoms and not hold_labels:
        gram_of_rows = gram or observed.gram
        assert gram_of_rows is not None
        average_task = AverageTask.of(gram_of_rows, responsibilities)

    families = state.families
    if _has_sites(families):
        held = VariationalState(None, gram, families)
        families = _states_for_draws(joint, mode.values, observed, held)
    target = Target(
        joint=joint,
        observed=observed,
        state=VariationalState(None, gram, families),
        origin=origin,
        root=np.hstack([embedding @ axes @ root, identity[:, ~(estimated | is_held | is_absent)]]),
        log_det_root=np.linalg.slogdet(root).logabsdet,
        rotation_jacobian=jacobian if rotated else None,
        average_task=average_task,
        labels=responsibilities.argmax(axis=0) if hold_labels else None,
        scaled_slopes=maps,
        block_map=BlockMap(state.responsibilities) if _maps_block(joint) else None,
    )
    return device_put(target)


def _has_sites(families: PyTree) -> bool:
    return any(isinstance(own, SourceSites) for own in families or ())


@jit
def _states_for_draws(
    joint: Joint, values: Values, observed: ObservedData, state: VariationalState
) -> list[PyTree]:
    shared = joint.shared_at(values)
    inputs = Factorisation.pending(joint, shared, observed, state).e_step_inputs(shared)
    return shared.mixture.map(lambda family, own: family.state_for_draws(own), inputs)


def _average_components(gram: Gram, responsibilities: Floats) -> Gram:
    """Average each task's Gaussian sites over the components.

    With the same sites under every component, the coordinates stay good if labels are swapped.
    """
    weights = responsibilities / responsibilities.sum(axis=0)
    tasks = jax.tree.map(lambda x: np.einsum("ck,ck...->k...", weights, x)[None], gram.tasks)
    return Gram(tasks, gram.total[:1], gram.count[:1])
