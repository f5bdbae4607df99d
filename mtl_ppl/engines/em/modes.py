"""The distinct local optima that EM can find, which a sampler then weighs."""

from collections.abc import Iterator

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import learned_mean_scales
from mtl_ppl.engines.em.restarts import WORTHWHILE, Mode, find_mode, warm_start_of
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.starts import num_starts

# A mode this many nats below another has too little of the posterior for a sampler to see.
_NEGLIGIBLE = 10.0
# Full searches that end at one optimum agree to within this many nats.
_SAME_HEIGHT = 0.01
# A mixture's other modes are sought from so many rough groupings, with so many steps from each.
_GROUPINGS, _STEPS = 10, 40


def find_modes(
    settings: EMSettings, problem: GramProblem, seed: int, progress: bool | None, count: int
) -> list[Mode]:
    """Return up to `count` distinct modes that have any mass, the highest first."""
    first = find_mode(settings, problem, seed, progress)
    joint, modes = first.joint, [first]
    if count == 1 or not has_local_optima(joint):
        return modes
    for mode in _others(settings, problem._replace(joint=joint, init=None), seed, count - 1):
        has_mass = mode.objective >= first.objective - _NEGLIGIBLE
        is_new = not any(_are_alike(mode, earlier) for earlier in modes)
        if has_mass and is_new and mode.joint.truncations == joint.truncations:
            modes.append(mode)
    # In a tie the first wins, so that clusters have the labels that EM gives with this seed.
    modes.sort(key=lambda mode: -mode.objective - WORTHWHILE * (mode is first))
    return [mode for mode in modes if mode.objective >= modes[0].objective - _NEGLIGIBLE][:count]


def _others(settings: EMSettings, problem: GramProblem, seed: int, count: int) -> Iterator[Mode]:
    """Yield the ends of further searches, which may be at modes that are already known."""
    rng, analysis = np.random.default_rng(seed), analyse(problem.joint)
    if analysis.components == 1 or analysis.has_atoms or (analysis.discrete and analysis.one_mean):
        for own in rng.integers(2**32, size=count):
            yield find_mode(settings, problem, int(own), progress=False)
        return
    # EM's own groupings are each the best of several, and so would all lead to one mode.
    warm_start, brief = warm_start_of(problem), settings._replace(max_steps=_STEPS)
    drawn = (warm_start.rough_clusters(analysis.components, rng) for _ in range(5 * _GROUPINGS))
    seen: set[bytes] = set()
    for groups in drawn:
        if (labels := groups.argmax(axis=0).tobytes()) not in seen:
            seen.add(labels)
            yield find_mode(brief, problem, int(rng.integers(2**32)), False, groups)
        if len(seen) == _GROUPINGS:
            return


def _are_alike(a: Mode, b: Mode) -> bool:
    """Whether two searches ended at one optimum, but for its labels and signs."""
    gap = abs(a.objective - b.objective)
    if a.state.responsibilities is None or b.state.responsibilities is None:
        return gap < _SAME_HEIGHT
    # The squared distance between the matrices of the chances that two tasks are together.
    left, right = np.asarray(a.state.responsibilities), np.asarray(b.state.responsibilities)
    pairs = (left, left, 1), (right, right, 1), (left, right, -2)
    distance = sum(factor * ((x @ y.T) ** 2).sum() for x, y, factor in pairs)
    return gap < WORTHWHILE and bool(distance < left.shape[1] / len(left))


def has_local_optima(joint: Joint) -> bool:
    """Whether searches from other seeds may end elsewhere."""
    analysis = analyse(joint)
    if num_starts(joint) > 1 or analysis.components > 1:
        return True
    # Nothing is known of a user's own sites, or of a part that a user's function changes.
    placed = {name for part, placement in analysis.parts if placement.role for name in part.sites}
    placed |= {part.name for part in learned_mean_scales(joint)}
    unknown = [s for s in analysis.free if s.of_prior and not s.linear and s.name not in placed]
    return joint.prior.is_custom and (analysis.generic or analysis.has_local or bool(unknown))
