"""From EM's modes to the coordinates that SVI and NUTS work in."""

from functools import partial
from typing import Any

import jax
import numpy as np

from mtl_ppl.expectation import State
from mtl_ppl.inference import flat
from mtl_ppl.inference.climb import Settings
from mtl_ppl.inference.engine import Problem
from mtl_ppl.inference.restarts import Mode, find_modes
from mtl_ppl.inference.target import Target, Typical
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.outline import outline_of, size_of
from mtl_ppl.posteriors.gaussian import GaussianPosterior

# The mode only sets coordinates, so it need not be polished.
_ROUGH = Settings(True, "quadrature", max_steps=200, tolerance=1e-8)
# In nats, how far the density may fall one unit along an axis. A standard normal's falls by ½.
_STEEPEST = 1.0


def targets_of(
    problem: Problem, seed: int, progress: bool | None, count: int = 1
) -> tuple[list[Target], GaussianPosterior]:
    """Return up to `count` targets, each around a mode of its own, and EM's best posterior.

    They are one density in different coordinates, and share a compilation.
    """
    modes = find_modes(_ROUGH, problem, seed, progress and None, count)
    joint, values, state, _ = modes[0]
    best = GaussianPosterior.at(joint, values, problem.observed, state, *_ROUGH[:2])
    joint, observed = jax.device_put((joint, problem.observed))
    return [_around(mode._replace(joint=joint), observed) for mode in modes], best


def _around(mode: Mode, observed: Any) -> Target:
    joint, values, state, _ = mode
    free = outline_of(joint).free
    sites = tuple(site for site in free if not site.integrated)
    point = np.asarray(flat.to_point(sites, joint, values))
    fixed = jax.device_put((joint, values, observed, state))
    gradient = partial(flat.gradient, sites, *_ROUGH[:2], *fixed, False)
    own = flat.shortened(gradient, point, flat.curvature_root(gradient, point), _STEEPEST)

    # The curvature is with the atoms integrated out. The target whitens those itself.
    plain = np.repeat([not s.integrated for s in free], [size_of((s,)) for s in free]).astype(bool)
    origin, root = np.zeros(len(plain)), np.eye(len(plain))
    origin[plain], root[np.ix_(plain, plain)] = point, own

    shares = np.ones((1, joint.num_tasks)) if state.shares is None else np.maximum(state.shares, 0)
    gram = state.gram and _averaged(state.gram, shares / shares.sum(axis=0))
    typical = None if plain.all() else _typical(gram or observed.gram, shares)
    parts = State(None, gram, state.families), origin, root, np.linalg.slogdet(root)[1], typical
    return Target(joint, observed, *jax.device_put(parts))


def _averaged(gram: Gram, shares: Any) -> Gram:
    """Give each task one set of sites for all components, which may then trade places freely."""
    tasks = jax.tree.map(lambda part: np.einsum("ck,ck...->k...", shares, part)[None], gram.tasks)
    return Gram(tasks, gram.total[:1], gram.count[:1])


def _typical(gram: Gram, shares: Any) -> Typical:
    count = shares.sum(axis=1)
    weights = shares / (count[:, None] + 1e-300)
    tasks = jax.tree.map(lambda part: np.tensordot(weights, part[0], 1)[:, None], gram.tasks)
    return Typical(gram._replace(tasks=tasks), count)
