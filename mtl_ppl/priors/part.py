"""What EM is told about a part of a prior: where to start it, and its closed-form M-step.

A function in `mtl.parts` samples its sites, and records a `Part` beside the value that it returns.
`core.placement` then finds where that value went. So the start and the closed form follow the part
into whichever function calls it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_ppl.families.expansion import ComponentPosterior
from mtl_ppl.families.mixture import Path
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.types import Values

# What the E-step found for each stack of components, under the paths to those components.
ComponentsByPath = dict[tuple[Path, ...], ComponentPosterior]
# The key under which an M-step finds `Space.slope_unit` among its values.
SLOPE_UNIT = "slope unit"


class MStep(NamedTuple):
    values: Values
    components: ComponentsByPath  # as the parts that are updated next should see them


@dataclass(frozen=True)
class Part(ABC):
    """Subclasses hold no arrays, because compiled code is cached under them."""

    @property
    @abstractmethod
    def sites(self) -> tuple[str, ...]:
        """The full names of the sites that `start` and `m_step` give values for."""

    @abstractmethod
    def start(
        self,
        placement: Placement,
        warm_start: WarmStart,
        rng: np.random.Generator | None,
    ) -> Values:
        """Return first values. The first start gets no `rng`, and is the same for any seed."""

    def num_starts(self, placement: Placement) -> int:
        """Return how many starts EM should try at least."""
        return 1

    def has_closed_form(self, placement: Placement) -> bool:
        """Whether `m_step` is right if the value is used there, and nowhere else."""
        return False

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        """Return values of the part's sites that do not lower EM's objective."""
        return MStep({}, components)

    def to_parameters(self, values: Values) -> Values:
        """Return what a fit keeps in place of the part's sites. Values may have an axis of draws.

        A fit keeps the quantity that a part stands for, and not the hyperparameters that its
        default prior happens to build it from.
        """
        return {name: values[name] for name in self.sites}

    def to_sites(self, known: Values) -> Values:
        """Undo `to_parameters`, with the likeliest values of any sites that are not known."""
        return {name: known[name] for name in self.sites}
