"""What the engines need from a prior."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpyro.distributions as dist

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.gaussian import TaskPosterior
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.space import Space

Values = dict[str, Any]


class Prior(ABC):
    """A NumPyro function that says how tasks are related, with an optional closed-form M-step.

    Subclasses are frozen dataclasses, because compiled code is cached under them. The call
    alone defines the model. `m_step` is a faster way to the same optimum, which EM takes
    unless the user has replaced one of the sites that it updates.
    """

    has_fixed_scale: ClassVar[bool] = False
    """Whether the prior assumes standard units even under maximum likelihood."""

    @abstractmethod
    def __call__(self, space: Space) -> dist.Distribution:
        """Sample what the tasks share, and return the distribution of a task's coefficients."""

    def initial_values(self, space: Space, spread: Floats) -> Values:
        """Return a start for each site that `m_step` updates, given each coefficient's size."""
        return {}

    def m_step(
        self,
        space: Space,
        values: Values,
        posterior: TaskPosterior,
        potential: Potential,
        hyperprior: bool,
    ) -> Values:
        """Return values of those sites that do not lower the EM objective."""
        return {}
