"""From EM's modes to the coordinates that SVI and NUTS work in."""

from typing import Any

import jax
import numpy as np

from mtl_ppl.core.analysis import FreeSite, analyse, size_of
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.engines.em.restarts import Mode, find_modes
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.sampling.gauge import hold, turning_matrices
from mtl_ppl.engines.sampling.target import CHUNK, Target, Typical, draw_all
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.sampled.symmetries import may_turn, symmetries_at

# The mode only sets coordinates, so it need not be polished.
_ROUGH = EMSettings(True, "quadrature", max_steps=200, tolerance=1e-8)
# In nats, how far the density may fall one unit along an axis. A standard normal's falls by ½.
_STEEPEST = 1.0


def targets_of(
    problem: GramProblem, seed: int, progress: bool | None, count: int = 1
) -> tuple[list[Target], GaussianPosterior]:
    """Return up to `count` targets, each around a mode of its own, and EM's best posterior.

    They are one density in different coordinates, and share a compilation.
    """
    modes = find_modes(_ROUGH, problem, seed, progress and None, count)
    joint, values, state, _, blocks = modes[0]
    best = GaussianPosterior.at(joint, values, blocks, state, *_ROUGH[:2])
    joint, observed = jax.device_put((joint, problem.observed))
    modes, turning = [mode._replace(joint=joint) for mode in modes], []
    if may_turn(joint):
        # A draw, unlike the mode, has no zeros that would pass for symmetries.
        rng, target = np.random.default_rng(seed), _around(modes[0], observed, [])
        sample, shared = draw_all(target, rng.standard_normal((CHUNK, target.size)), rng)
        point = {n: x[0] for n, x in (shared.values | sample.reported | sample.local).items()}
        turning = turning_matrices(symmetries_at(joint, point), _plain_sites(joint))
    return [_around(mode, observed, turning) for mode in modes], best


def _plain_sites(joint: Joint) -> tuple[FreeSite, ...]:
    return tuple(site for site in analyse(joint).free if not site.integrated)


def _around(mode: Mode, observed: Any, turning: list[Indices]) -> Target:
    joint, values, state, _, blocks = mode
    free, sites = analyse(joint).free, _plain_sites(joint)
    point = np.asarray(flat.to_point(sites, blocks.joint, values))
    slope = flat.gradient(sites, *_ROUGH[:2], blocks, values, state, False)
    axes, gauge = hold(turning, point)

    def gradient(offset: Floats) -> Floats:
        return slope(point + axes @ offset) @ axes

    zero = np.zeros(axes.shape[1])
    own = flat.shortened(gradient, zero, flat.curvature_root(gradient, zero), _STEEPEST)

    # The curvature is with the atoms integrated out. The target whitens those itself.
    plain = np.repeat([not s.integrated for s in free], [size_of((s,)) for s in free]).astype(bool)
    identity = np.eye(len(plain))
    origin = identity[:, plain] @ gauge.cleared(point, axes @ own)
    root = np.hstack([identity[:, plain] @ axes @ own, identity[:, ~plain]])
    gauge = gauge._replace(pivots=gauge.pivots @ identity[plain])

    responsibilities = (
        np.ones((1, joint.num_tasks))
        if state.responsibilities is None
        else np.maximum(state.responsibilities, 0)
    )
    gram = state.gram and _averaged(state.gram, responsibilities / responsibilities.sum(axis=0))
    typical = None if plain.all() else _typical(gram or observed.gram, responsibilities)
    parts = VariationalState(None, gram, state.families), origin, root, np.linalg.slogdet(own)[1]
    return Target(joint, observed, *jax.device_put((*parts, gauge if turning else None, typical)))


def _averaged(gram: Gram, responsibilities: Any) -> Gram:
    """Give each task one set of sites for all components, which may then trade places freely."""
    tasks = jax.tree.map(
        lambda part: np.einsum("ck,ck...->k...", responsibilities, part)[None], gram.tasks
    )
    return Gram(tasks, gram.total[:1], gram.count[:1])


def _typical(gram: Gram, responsibilities: Any) -> Typical:
    count = responsibilities.sum(axis=1)
    weights = responsibilities / (count[:, None] + 1e-300)
    tasks = jax.tree.map(lambda part: np.tensordot(weights, part[0], 1)[:, None], gram.tasks)
    return Typical(gram._replace(tasks=tasks), count)
