"""Write tasks' names beside their points, so that they cover neither points nor one another."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.drawing import AS_TEXT
from mtl_ppl.plots._canvas import size_in_points
from mtl_ppl.plots._text import CHARACTER_WIDTH, LINE_HEIGHT, points_of

MAX_LABELLED = 20

# The vertical offsets to try, in lines of text above the point, from the nearest to the farthest.
_RISES = (0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6)
_GAP = 6.0  # in points
_LEADER = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}


def label_points(
    ax: Axes, points: Floats, names: Sequence[str], others: Floats | None = None
) -> None:
    """Name each point, and avoid the `others` too. The axis limits must already be final."""
    size = points_of("small")
    height = LINE_HEIGHT * size
    extent = size_in_points(ax)
    frame = Bbox.from_bounds(0, 0, extent.width, extent.height)
    marks = points if others is None else np.vstack([points, others])
    positions = ax.transLimits.transform(marks) * extent
    taken = [Bbox([position - 3, position + 3]) for position in positions]

    for point, (x, y), name in zip(points, positions, names, strict=False):
        width = CHARACTER_WIDTH * size * len(name)
        sides = (1, -1) if x > extent.width / 2 else (-1, 1)
        boxes = {
            (rise, side): Bbox.from_bounds(
                x + side * (_GAP + width / 2) - width / 2, y + (rise - 0.5) * height, width, height
            )
            for rise, side in product(_RISES, sides)
        }
        clashes = {
            key: box.count_overlaps(taken) + 3 * (2 - frame.count_contains(box.get_points()))
            for key, box in boxes.items()
        }
        rise, side = min(clashes, key=clashes.__getitem__)
        taken.append(boxes[rise, side])
        text = ax.annotate(
            name,
            tuple(point),
            (side * _GAP, rise * height),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize=size,
            arrowprops=_LEADER | {"relpos": (side < 0, 0.5)} if rise else None,
            **AS_TEXT,
        )
        # Otherwise the figure's layout would shrink the axes that these positions were chosen for.
        text.set_in_layout(False)
