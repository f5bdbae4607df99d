"""What the plots of several results have in common. Importing it does not import matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    # `plt.subplots(1, 2)` returns its axes in an array of objects.
    AxesPair = Sequence[Axes] | NDArray[np.object_]

# A scatter plot with more points than this is rasterised, to keep vector files small.
RASTER_FROM = 2000
# Keywords for any text that holds a user's label, which must not be read as TeX.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def require_axes_pair(axes: AxesPair) -> tuple[Axes, Axes]:
    """Return the left and the right axes, or refuse anything that is not a pair."""
    if np.asarray(axes, dtype=object).shape != (2,):
        raise ValueError("axes must be a pair of matplotlib axes, as from plt.subplots(1, 2).")
    left, right = axes
    return left, right


def brief(name: object, most: int = 30) -> str:
    """Return a name on one line, in at most so many characters.

    A long name keeps both its ends, since either may be what tells it from another.
    """
    text = " ".join(str(name).splitlines())
    tail = most // 3
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"
