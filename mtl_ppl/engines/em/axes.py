"""The shape of EM's objective around its mode: axes from its curvature, and a slice along each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.engines.em.postponed import Postponed
from mtl_ppl.engines.em.profile import Profile
from mtl_ppl.optimize.curvature import WEAK_CURVATURE, Derivatives
from mtl_ppl.optimize.importance import Slice, steady_axes

# In nats. How far the variational state settles at a node.
COARSE = 0.05
# A sample's own mode must be this near in every unconstrained coordinate, and along a weak axis the
# objective of all the tasks may fall by at most so many nats where the sample's falls by a half.
_NEAR, _MOST_FALL = 0.15, 2.0
# For differences. With so many tasks, the usual first step would be several standard deviations.
_SHORT_STEP = 3e-4


class Axes(NamedTuple):
    """Directions from the mode, along which the sites are taken to be independent."""

    of_sites: Floats  # a row for each axis, about one standard deviation long
    of_linear: Floats  # how far the linear block follows
    slices: list[Slice]

    @classmethod
    def of(cls, profile: Profile, postponed: Postponed) -> "Axes":
        thorough = postponed.affords(10 * len(profile.centre))
        derivatives = postponed.derivatives(
            profile, lambda own: profile.linear_block(own.values), central=thorough
        )
        axes, is_weak = _axes_of(derivatives)
        return cls._probed(profile, derivatives, axes, is_weak | thorough)

    @classmethod
    def of_sample(cls, profile: Profile, sample: Profile) -> "Axes | None":
        """Take the curvature from a sample of many tasks, unless it does not stand for them all.

        It does not if a few tasks that it lacks decide a variance, or if one is nearly zero.
        """
        derivatives = sample.derivatives_by_gradient(
            lambda own: sample.linear_block(own.values), central=False, first_step=_SHORT_STEP
        )
        axes, is_weak = _axes_of(derivatives)
        to_mode = axes.T @ (axes @ sample.gradient(sample.centre, sample.mode))
        falls = (_fall_along(profile, axis)(side) for axis in axes[is_weak] for side in (-1, 1))
        if np.abs(to_mode).max() < _NEAR and all(fall < _MOST_FALL for fall in falls):
            return cls._probed(profile, derivatives, axes, is_weak)
        return None

    @classmethod
    def _probed(
        cls, profile: Profile, derivatives: Derivatives, axes: Floats, is_probed: Mask
    ) -> "Axes":
        slices = [
            Slice.probed(_fall_along(profile, axis)) if probed else Slice.normal()
            for axis, probed in zip(axes, is_probed, strict=True)
        ]
        axes = axes[[own is not None for own in slices]]
        of_linear = axes @ derivatives.jacobian[:, len(profile.centre) :]
        return cls(axes, of_linear, [own for own in slices if own is not None])


def _axes_of(derivatives: Derivatives) -> tuple[Floats, Mask]:
    """Return axes of unit curvature, and mark those that may follow a ridge."""
    scale, directions, eigenvalues = derivatives.decomposed()
    is_weak = eigenvalues < WEAK_CURVATURE
    return scale * steady_axes(directions, eigenvalues, is_weak), is_weak


def _fall_along(profile: Profile, axis: Floats) -> Callable[[float], float]:
    return lambda t: (
        profile.mode.objective - profile.at(profile.centre + t * axis, COARSE).objective
    )
