"""What the parts that scale standardised values have in common: `covariance` and `scales`.

Such a part is the matrix L in d = L u. Either u is the standard normal noise of a component, or
the component has no noise, and u is its sources.
"""

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import ComponentPosterior, Loadings
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.part import ComponentsByPath
from mtl_ppl.priors.warm_start import WarmStart

# The first size of noise around a basis, as a share of one that would explain the response.
_FIRST_NOISE = 0.3


def first_spread(placement: Placement, warm_start: WarmStart) -> Floats:
    """Return the size of each coefficient's variation to start from."""
    is_beside_sources = placement.has_noise and placement.has_sources
    return _FIRST_NOISE * warm_start.spread if is_beside_sources else warm_start.spread


def scales_sources(placement: Placement) -> bool:
    """Whether the sources are all that varies, and changing their signs would change nothing."""
    return not placement.has_noise and placement.symmetric_sources


def loadings_of(one: ComponentPosterior, placement: Placement) -> Loadings:
    """Return what the E-step says of L, in one component."""
    if not placement.has_noise:
        return Loadings.of_sources(one)
    if placement.has_sources:
        # The basis has just been updated, so the noise's posterior is found again.
        collapsed = one.family.collapse(one.inputs.potential)
        one = one._replace(
            posterior=one.family.complete(collapsed, one.inputs, one.posterior.sources)
        )
    return Loadings.of_noise(one)


def pooled_loadings(components: ComponentsByPath, placement: Placement) -> Loadings:
    """Return the same for an L that all the components of its stack have."""
    stack = components[placement.stack]
    if len(placement.stack) == 1:
        return loadings_of(component(stack), placement)
    return over(lambda one: loadings_of(one, placement), stack).pooled()
