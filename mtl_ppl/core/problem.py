"""A model and its rows, ready for an engine that works on the rows themselves."""

from dataclasses import dataclass
from functools import cached_property

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import Cells
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units
from mtl_ppl.likelihoods.base import Classes
from mtl_ppl.priors.wide_form import Layers
from mtl_ppl.runtime.processes import Team


@dataclass(frozen=True, eq=False)
class WideProblem:
    joint: Joint
    table: Table
    y: Floats  # as the likelihood codes it
    classes: Classes
    standardized: bool
    layers: Layers | None  # None unless the data is wide and the model has a wide form
    team: Team = Team()

    @cached_property
    def natural(self) -> Units:
        """The standard units, whether or not the model uses them."""
        if self.standardized:
            return self.joint.units
        measured = self.y if self.joint.likelihood.has_units else None
        return Units.measure(self.table, self.joint.terms, measured, self.team)

    @property
    def spread(self) -> Floats:
        """A size of each varying coefficient that would explain the response."""
        ratio = self.natural.coefficients.gain / self.joint.units.coefficients.gain
        return ratio[: len(self.joint.terms.varying)]

    @cached_property
    def cells(self) -> Cells:
        return Cells.of(self.table, self.y, self.joint.units)
