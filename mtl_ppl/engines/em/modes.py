"""The distinct local optima that EM can find, which a sampler then weighs."""

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import learned_mean_scales
from mtl_ppl.engines.em.restarts import NEGLIGIBLE, WORTHWHILE, Mode, are_alike, search
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.starts import num_starts


def find_modes(
    settings: EMSettings, problem: GramProblem, seed: int, progress: bool | None, count: int
) -> list[Mode]:
    """Return up to `count` distinct modes that have any mass, the highest first.

    A prior that has several starts gives its modes in one search. Any other that may have local
    optima has `count` searches.
    """
    first, *others = search(settings, problem, seed, progress, count)
    joint = first.joint
    if has_local_optima(joint) and not _has_several_starts(joint):
        fresh = problem._replace(joint=joint, init=None)
        for own in np.random.default_rng(seed).integers(2**32, size=count - 1):
            others += search(settings, fresh, int(own), progress, 1)
    # In a tie the first wins, so that clusters have the labels that EM gives with this seed.
    found = sorted([first, *others], key=lambda x: -x.objective - WORTHWHILE * (x is first))
    modes: list[Mode] = []
    for mode in found:
        has_mass = mode.objective >= found[0].objective - NEGLIGIBLE
        if has_mass and not any(are_alike(mode.ascent, earlier.ascent) for earlier in modes):
            modes.append(mode)
    return modes[:count]


def _has_several_starts(joint: Joint) -> bool:
    return num_starts(joint) > 1 or analyse(joint).components > 1


def has_local_optima(joint: Joint) -> bool:
    """Whether searches from other seeds may end elsewhere."""
    if _has_several_starts(joint):
        return True
    # Nothing is known of a user's own sites, or of a part that a user's function changes.
    analysis = analyse(joint)
    placed = {name for part, placement in analysis.parts if placement.role for name in part.sites}
    placed |= {part.name for part in learned_mean_scales(joint)}
    unknown = [s for s in analysis.free if s.of_prior and not s.linear and s.name not in placed]
    return joint.prior.is_custom and (analysis.generic or analysis.has_local or bool(unknown))
