"""What a `Detector` holds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.unsupervised._counts import Vocabulary
from mtl_ppl.unsupervised._novelty.clusters import ClusterCounts, Rules


class DetectorSettings(NamedTuple):
    """The arguments of the `NoveltyDetector` that was fitted."""

    update: Literal["hard", "soft"]
    rate: Literal["fixed", "variable"]
    smoothing: Literal["validation", "evidence"] | float
    memory: int | None


@dataclass(frozen=True, eq=False)
class Learned:
    """What a detector learned from its history. The stream does not change it."""

    settings: DetectorSettings
    vocabulary: Vocabulary
    frequencies: Floats  # π
    rules: Rules
    validation: pd.DataFrame | None  # the cost of each γ that was tried


class DetectorState(NamedTuple):
    """A detector at one point of its stream."""

    learned: Learned
    num_seen: int  # documents, empty ones included
    clusters: ClusterCounts
