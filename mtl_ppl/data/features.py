"""Map the varying columns to features whose inner products approximate a kernel.

A Gaussian process is then a linear model in those features with standard normal weights, and its
cost is linear in the number of rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.landmarks import landmarks_for, points_like
from mtl_ppl.data.table import Given, Mask, Purpose, Reader, Table, Terms

# Added to the kernel's eigenvalues, so that one at the level of rounding gives a feature near 0.
_NUGGET = 1e-6
_RELATIVE_NUGGET = 1e-11  # for a least-squares fit, as a fraction of the largest singular value
_MAX_DISTANCE = 1e100  # scaled inputs are clipped to this, so that their squares do not overflow
_ROWS_AT_ONCE = 4096
# For moving features to other landmarks.
_NEW_LANDMARKS, _PROBES = 200, 1000


@dataclass(frozen=True)
class Feature:
    """The name of a feature: the kernel that it comes from, and its position there."""

    kernel: str
    index: int
    of_class: int | None = None  # if each class has a copy of it


def squared_exponential(left: Floats, right: Floats) -> Floats:
    """Return exp(-½ ‖l - r‖²) for each pair of rows."""
    half_norms = (left**2).sum(axis=1)[:, None] / 2 + (right**2).sum(axis=1) / 2
    return np.exp(np.minimum(left @ right.T - half_norms, 0.0))


class Linear(NamedTuple):
    """Features of the linear kernel, amplitude² ⟨x, x′⟩ / D, over D standardised inputs."""

    centre: Float[np.ndarray, " inputs"]
    scale: Float[np.ndarray, " inputs"]
    amplitude: float

    @property
    def names(self) -> tuple[Feature, ...]:
        return tuple(Feature("linear", index) for index in range(len(self.scale)))

    def __call__(self, x: Floats) -> Floats:
        return (x - self.centre) / self.scale * (self.amplitude / np.sqrt(len(self.scale)))


class Nystrom(NamedTuple):
    """Nyström features of the kernel amplitude² exp(-½ Σ (x - x′)² / lengthscale²).

    All features but the last are the kernel's leading eigenfunctions, computed on a set of landmark
    points. They vanish far from the landmarks, where intervals would then shrink to nothing. So the
    last feature is the square root of the variance that the others miss, which gives every input
    the kernel's full prior variance.
    """

    centre: Float[np.ndarray, " inputs"]
    lengthscale: Float[np.ndarray, " inputs"]
    amplitude: float
    landmarks: Float[np.ndarray, "landmarks inputs"]  # centred, and divided by the lengthscales
    projection: Float[np.ndarray, "landmarks rank"]

    @classmethod
    def on(cls, landmarks: Floats, lengthscale: Floats, amplitude: float, rank: int) -> "Nystrom":
        """Build the features from `rank` eigenfunctions. Any beyond the landmarks' number are 0."""
        centre = landmarks.mean(axis=0)
        scaled = (landmarks - centre) / lengthscale
        eigenvalues, vectors = np.linalg.eigh(squared_exponential(scaled, scaled))
        # Rounding can flip the sign of an eigenvector, which would change a sampler's draws.
        signs = np.copysign(1.0, np.random.default_rng(0).normal(size=len(eigenvalues)) @ vectors)
        leading = (vectors * signs / np.sqrt(eigenvalues + _NUGGET))[:, ::-1][:, :rank]
        projection = np.pad(leading, ((0, 0), (0, rank - leading.shape[1])))
        return cls(centre, lengthscale, amplitude, scaled, projection)

    @property
    def names(self) -> tuple[Feature, ...]:
        return tuple(Feature("rbf", index) for index in range(self.projection.shape[1] + 1))

    def __call__(self, x: Floats) -> Floats:
        scaled = np.clip((x - self.centre) / self.lengthscale, -_MAX_DISTANCE, _MAX_DISTANCE)
        leading = squared_exponential(scaled, self.landmarks) @ self.projection
        missed = np.maximum(1 - (leading**2).sum(axis=1), 0.0)
        return self.amplitude * np.column_stack([leading, np.sqrt(missed)])

    def moved_to(self, landmarks: Floats, probes: Floats) -> "Nystrom":
        """Return the features on other landmarks that are nearest to these, at the probes."""
        scaled, at = ((x - self.centre) / self.lengthscale for x in (landmarks, probes))
        target = squared_exponential(at, self.landmarks) @ self.projection
        projection = np.linalg.lstsq(squared_exponential(at, scaled), target, _RELATIVE_NUGGET)[0]
        return self._replace(landmarks=scaled, projection=projection)

    def share_held(self, x: Floats) -> float:
        """Return the fraction of the kernel's variance at `x` that the eigenfunctions explain."""
        return 1 - float(np.mean((self(x)[:, -1] / self.amplitude) ** 2))


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Replaces the inputs (the varying terms other than the intercept) by kernel features."""

    source: Terms  # before the mapping
    kernels: tuple[Linear | Nystrom, ...]
    points: Float[np.ndarray, "points inputs"]  # spread as the training inputs are
    used: Mask  # which of the mapped varying columns (second axis) each cluster (first) uses

    def __post_init__(self) -> None:
        if self.source.bars:
            raise ValueError(
                "The formula makes some varying terms uncorrelated, by '||' or a second bar, but "
                "this prior replaces them by a kernel's features. Put them in one bar, with '|'."
            )

    @property
    def inputs(self) -> tuple[Hashable, ...]:
        """The names of the inputs."""
        return tuple(self.source.varying[position] for position in self.source.inputs)

    @property
    def terms(self) -> Terms:
        """The terms after the mapping: any varying intercept, the features, the common terms."""
        source = self.source
        varying = feature_names(source, self.kernels)
        new_position = {
            old: old - len(source.varying) + len(varying) for old in source.common_places
        }
        intercept = new_position.get(source.intercept, 0) if source.intercept is not None else None
        display_order = tuple(
            new_position[position] for position in source.display_order if position in new_position
        )
        indicators = tuple(
            tuple(new_position[position] for position in factor)
            for factor in source.indicators
            if factor[0] in new_position
        )
        zero_mean = (0,) if source.intercept in source.zero_mean else ()
        return Terms(
            varying,
            source.common,
            intercept,
            display_order,
            mapped=True,
            zero_mean=zero_mean,
            indicators=indicators,
            groups=source.groups,
            are_pooled=source.are_pooled,
        )

    def of_inputs(self, x: Floats) -> Floats:
        """Return the varying columns at these inputs: any intercept, then the features."""
        ones = np.ones((len(x), int(self.source.varying_intercept is not None)))
        return np.hstack([ones, *(kernel(x) for kernel in self.kernels)])

    def on_other_landmarks(self) -> tuple["FeatureMap", float]:
        """Return a map that holds none of these points, and the most that a feature differs."""
        points = landmarks_for(self.points, np.zeros(len(self.points), dtype=bool), _NEW_LANDMARKS)
        probes = np.vstack([self.points, points_like(self.points, _PROBES)])
        kernels = tuple(
            kernel.moved_to(points, probes) if isinstance(kernel, Nystrom) else kernel
            for kernel in self.kernels
        )
        moved = replace(self, kernels=kernels, points=points)
        return moved, float(np.abs(moved.of_inputs(probes) - self.of_inputs(probes)).max())

    def __call__(self, table: Table) -> Table:
        design = np.empty((table.design.shape[0], len(self.terms.names)))
        for start in range(0, len(design), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            original = as_dense(table.design[rows])
            varying = self.of_inputs(original[:, self.source.inputs])
            design[rows] = np.hstack([varying, original[:, self.source.common_places]])
        return replace(table, design=design)


def feature_names(source: Terms, kernels: tuple[Linear | Nystrom, ...]) -> tuple[Hashable, ...]:
    """Return the names of the varying columns after the mapping."""
    intercept = [
        name for position, name in enumerate(source.varying) if position == source.intercept
    ]
    return (*intercept, *(name for kernel in kernels for name in kernel.names))


def features_of(reader: Reader) -> FeatureMap | None:
    """Return the feature map that a reader applies, if it has one."""
    return reader.features if isinstance(reader, MappedReader) else None


class MappedReader(Reader):
    """Wraps another reader, and applies a feature map to the rows that it reads."""

    def __init__(self, source: Reader, features: FeatureMap) -> None:
        self.source = source
        self.features = features
        self.terms = features.terms
        self.description = source.description

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        return self.mapped(self.source.read(arguments, purpose))

    def mapped(self, table: Table) -> Table:
        return self.features(table)

    def with_tasks(self, labels: pd.Index) -> Reader:
        return MappedReader(self.source.with_tasks(labels), self.features)
