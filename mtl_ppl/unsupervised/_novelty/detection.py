"""The normalised detection cost (Zhang 2006, 9.25 and 9.26), and the DET plot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from mtl_ppl.data.columns import ColumnLike, as_column, as_floats, require_same_order
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.evaluation.drawing import AS_TEXT
from mtl_ppl.support.messages import require_choice, require_positive
from mtl_ppl.unsupervised._counts import read_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TICKS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9)


@dataclass(frozen=True, eq=False, repr=False)
class DetectionCost:
    """The errors of calling a document new when its novelty is at least a threshold."""

    _curve: pd.DataFrame
    _weighting: str

    @property
    def curve(self) -> pd.DataFrame:
        """The `miss` and `false_alarm` rates and the `cost`, by falling threshold."""
        return self._curve.copy()

    @property
    def minimum(self) -> float:
        """The cost at the best threshold. 0 is perfect, and 1 is no better than a fixed answer."""
        return float(self._curve["cost"].min())

    @property
    def threshold(self) -> float:
        """The highest threshold that reaches the minimum."""
        return float(self._curve["cost"].idxmin())

    def at(self, threshold: float) -> float:
        """Return the cost at a threshold, such as one chosen on another stream."""
        if np.isnan(threshold):
            raise ValueError("threshold must be a number, not NaN.")
        return float(self._curve["cost"][self._curve.index >= threshold].iloc[-1])

    def plot(self, ax: Axes | None = None, label: str = "") -> Axes:
        """Draw misses against false alarms on normal scales, mark the minimum, and return `ax`.

        Lower and further left is better. Rates off the scales, such as 0, are drawn at the edge.
        Pass the same `ax` again to compare detectors.
        """
        from matplotlib import pyplot as plt  # noqa: PLC0415 (it is slow to import)

        if ax is None:
            _, ax = plt.subplots(figsize=(5.5, 5.0), layout="constrained")
        limits = _TICKS[0], _TICKS[-1]
        rates = self._curve[["false_alarm", "miss"]].clip(*limits)
        name = f"{label}: minimum" if label else "minimum"
        ax.plot(
            rates["false_alarm"].to_numpy(),
            rates["miss"].to_numpy(),
            label=f"{name} cost {self.minimum:.3f}",
            marker="o",
            markevery=[int(self._curve["cost"].argmin())],
            clip_on=False,
        )
        scale = (lambda rate: ndtri(np.clip(rate, 1e-9, 1 - 1e-9))), ndtr
        ax.set_xscale("function", functions=scale)
        ax.set_yscale("function", functions=scale)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(_TICKS, [f"{100 * rate:g}" for rate in _TICKS])
        ax.set(xlabel=f"false alarms, {self._weighting}-weighted (%)", ylabel="misses (%)")
        ax.set(xlim=limits, ylim=limits)
        ax.grid(color="0.9")
        legend = ax.legend(ax.lines, [""] * len(ax.lines), loc="upper right", fontsize="small")
        for text, line in zip(legend.get_texts(), ax.lines, strict=True):
            text.set(text=line.get_label(), **AS_TEXT)
        return ax

    def __repr__(self) -> str:
        best = self._curve.iloc[self._curve["cost"].argmin()]
        return (
            f"Minimum {self._weighting}-weighted cost {self.minimum:.3f} at threshold "
            f"{self.threshold:.4g}: {best['miss']:.1%} missed, {best['false_alarm']:.1%} false "
            "alarms"
        )


def detection_cost(
    novelty: ArrayLike,
    labels: ColumnLike,
    weighting: Literal["topic", "story"] = "topic",
    *,
    miss_cost: float = 1.0,
    false_alarm_cost: float = 0.1,
    target_rate: float = 0.02,
) -> DetectionCost:
    """Score a detector at finding the first story of each topic, at every threshold.

    The cost is miss_cost · target_rate · P(miss) + false_alarm_cost · (1 - target_rate) ·
    P(false alarm), over that of the better of always and never saying "new".

    Args:
        novelty: A score per document, in order of arrival; higher is newer.
        labels: Each document's true topic. Those with a missing label are not scored.
        weighting: Whether each "topic" or each "story" counts alike in the false alarms. A topic
            has one first story, so the misses are the same.
        miss_cost: The cost of missing a first story.
        false_alarm_cost: The cost of calling a later story new.
        target_rate: The fraction of first stories that the cost assumes.

    Example:
        >>> detection_cost([9, 1, 2, 3, 0], ["a", "a", "b", "a", "b"])
        Minimum topic-weighted cost 0.500 at threshold 9: 50.0% missed, 0.0% false alarms
    """
    require_choice("weighting", weighting, ("topic", "story"))
    require_positive("miss_cost", miss_cost)
    require_positive("false_alarm_cost", false_alarm_cost)
    if not 0 < target_rate < 1:
        raise ValueError(f"target_rate must lie between 0 and 1, not {target_rate!r}.")
    if np.ndim(novelty) != 1:
        raise ValueError("novelty must be one score per document, such as a stream's 'novelty'.")
    require_same_order(novelty=novelty, labels=labels)
    scores = as_floats(as_column(novelty, "novelty", np.size(novelty)), "novelty")
    if np.isnan(scores).any():
        raise ValueError(f"novelty is missing at row position {np.isnan(scores).argmax()}.")
    topics = read_labels(labels, len(scores))
    scores, topics = scores[topics >= 0], topics[topics >= 0]
    first = first_stories(topics)
    if first.all():
        raise ValueError(
            "No label occurs twice, so there could be no false alarm. labels must name each "
            "document's topic."
        )

    later = ~first / (np.maximum(np.bincount(topics) - 1, 1)[topics] if weighting == "topic" else 1)
    levels, level = np.unique(-scores, return_inverse=True)
    hits = np.append(0, np.bincount(level, first).cumsum())
    alarms = np.append(0, np.bincount(level, later).cumsum())
    miss = 1 - hits / hits[-1]
    false_alarm = alarms / alarms[-1]
    miss_weight = miss_cost * target_rate
    alarm_weight = false_alarm_cost * (1 - target_rate)
    cost = (miss_weight * miss + alarm_weight * false_alarm) / min(miss_weight, alarm_weight)
    thresholds = pd.Index(np.append(np.inf, -levels), name="threshold")
    curve = pd.DataFrame({"miss": miss, "false_alarm": false_alarm, "cost": cost}, thresholds)
    return DetectionCost(curve, weighting)


def first_stories(topics: Indices) -> Mask:
    """Return whether each document is the first of its topic."""
    first = np.zeros(len(topics), bool)
    first[np.unique(topics, return_index=True)[1]] = True
    return first
