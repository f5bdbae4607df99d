"""Which rows of a design are the alternatives of each choice."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices

# The utility of an alternative that only pads its set. An infinite one would give NaN gradients.
ABSENT = -1e30


class Alternatives(NamedTuple):
    """What each observation chose among. The design has a row for each, set after set."""

    sizes: Indices  # of each observation's set
    offset: Floats  # this and the next two have an entry for each row of the design
    rank: Indices  # an order within a set that does not depend on how the data was arranged
    place: Indices  # in the flattened results, which follow the input
    num_classes: int = 0  # if the alternatives are the classes of one row of the input

    @property
    def starts(self) -> Indices:
        """Each observation's first row of the design."""
        return self.sizes.cumsum() - self.sizes

    @property
    def observation(self) -> Indices:
        """The observation of each row of the design."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def stretch(self) -> Floats:
        """The factor by which `Table.as_compared` multiplies each row of the design."""
        squares = 2 * self.sizes / np.maximum(self.sizes - 1, 1)
        return np.sqrt(squares)[self.observation] ** (not self.num_classes)

    def only(self, chosen: NDArray[np.bool_]) -> "Alternatives":
        rows = chosen[self.observation]
        return self._replace(
            sizes=self.sizes[chosen],
            offset=self.offset[rows],
            rank=self.rank[rows],
            place=self.place[rows],
        )

    def members(self, observations: slice = slice(None), size: int = 0) -> Indices:
        """Return each set's rows of the design, padded with -1 to this size or to the largest."""
        within = np.arange(size or self.sizes.max())
        is_real = within < self.sizes[observations, None]
        return np.where(is_real, self.starts[observations, None] + within, -1)

    def is_chosen(self, y: Floats) -> NDArray[np.bool_]:
        """Mark the chosen rows of the design, given the coded response."""
        marks = np.zeros(len(self.place), dtype=bool)
        marks[self.starts + y.astype(np.intp)] = True
        return marks
