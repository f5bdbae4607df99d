"""Turn the varying columns into features whose inner products are kernels.

A Gaussian process is then a linear model with standard normal weights, at a cost linear in rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.table import Given, Mask, Purpose, Reader, Table, Terms

# Added to the kernel's eigenvalues, so that those lost in rounding give features near zero.
_NUGGET = 1e-6
_FARTHEST = 1e100  # whose square does not overflow
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Feature:
    """The name of a column that a kernel made."""

    kernel: str
    index: int


def squared_exponential(left: Floats, right: Floats) -> Floats:
    """Return exp(-½ ‖l - r‖²) for each pair of rows."""
    halves = (left**2).sum(axis=1)[:, None] / 2 + (right**2).sum(axis=1) / 2
    return np.exp(np.minimum(left @ right.T - halves, 0.0))


class Linear(NamedTuple):
    """The features of amplitude² ⟨x, x′⟩ / D, over D standardised inputs."""

    centre: Float[np.ndarray, " inputs"]
    scale: Float[np.ndarray, " inputs"]
    amplitude: float

    @property
    def names(self) -> tuple[Feature, ...]:
        return tuple(Feature("linear", index) for index in range(len(self.scale)))

    def __call__(self, x: Floats) -> Floats:
        return (x - self.centre) / self.scale * (self.amplitude / np.sqrt(len(self.scale)))


class Nystrom(NamedTuple):
    """The features of amplitude² exp(-½ Σ (x - x′)² / lengthscale²).

    All but the last are its leading eigenfunctions on some landmarks. Those vanish far from the
    landmarks, and intervals would close there. So the last is the root of the variance that they
    miss, which gives every input the kernel's own prior variance.
    """

    centre: Float[np.ndarray, " inputs"]
    lengthscale: Float[np.ndarray, " inputs"]
    amplitude: float
    landmarks: Float[np.ndarray, "landmarks inputs"]  # from the centre, in lengthscales
    projection: Float[np.ndarray, "landmarks rank"]

    @classmethod
    def on(cls, landmarks: Floats, lengthscale: Floats, amplitude: float, rank: int) -> "Nystrom":
        """Keep `rank` eigenfunctions. Any beyond the number of landmarks are zero."""
        centre = landmarks.mean(axis=0)
        scaled = (landmarks - centre) / lengthscale
        sizes, vectors = np.linalg.eigh(squared_exponential(scaled, scaled))
        # LAPACK's signs can turn on rounding, and samplers would follow them.
        signs = np.copysign(1.0, np.random.default_rng(0).normal(size=len(sizes)) @ vectors)
        leading = (vectors * signs / np.sqrt(sizes + _NUGGET))[:, ::-1][:, :rank]
        projection = np.pad(leading, ((0, 0), (0, rank - leading.shape[1])))
        return cls(centre, lengthscale, amplitude, scaled, projection)

    @property
    def names(self) -> tuple[Feature, ...]:
        return tuple(Feature("rbf", index) for index in range(self.projection.shape[1] + 1))

    def __call__(self, x: Floats) -> Floats:
        scaled = np.clip((x - self.centre) / self.lengthscale, -_FARTHEST, _FARTHEST)
        leading = squared_exponential(scaled, self.landmarks) @ self.projection
        missed = np.maximum(1 - (leading**2).sum(axis=1), 0.0)
        return self.amplitude * np.column_stack([leading, np.sqrt(missed)])

    def share_held(self, x: Floats) -> float:
        """Return the eigenfunctions' share of the kernel's variance at these inputs."""
        return 1 - float(np.mean((self(x)[:, -1] / self.amplitude) ** 2))


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Replaces the inputs, which are the varying columns but for the intercept, by features."""

    source: Terms
    kernels: tuple[Linear | Nystrom, ...]
    points: Float[np.ndarray, "points inputs"]  # some of the fitted inputs
    used: Mask  # clusters by varying columns, once mapped

    @property
    def inputs(self) -> tuple[Hashable, ...]:
        return tuple(self.source.varying[place] for place in self.source.inputs)

    @property
    def terms(self) -> Terms:
        source, varying = self.source, feature_names(self.source, self.kernels)
        moved = {old: old - len(source.varying) + len(varying) for old in source.common_places}
        intercept = moved.get(source.intercept, 0) if source.intercept is not None else None
        shown = tuple(moved[place] for place in source.display_order if place in moved)
        return Terms(varying, source.common, intercept, shown, mapped=True)

    def of_inputs(self, x: Floats) -> Floats:
        """Return the varying columns at these inputs: any intercept, then each kernel's."""
        ones = np.ones((len(x), int(self.source.varying_intercept is not None)))
        return np.hstack([ones, *(kernel(x) for kernel in self.kernels)])

    def __call__(self, table: Table) -> Table:
        design = np.empty((table.design.shape[0], len(self.terms.names)))
        for start in range(0, len(design), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            given = as_dense(table.design[rows])
            varying = self.of_inputs(given[:, self.source.inputs])
            design[rows] = np.hstack([varying, given[:, self.source.common_places]])
        return replace(table, design=design)


def feature_names(source: Terms, kernels: tuple[Linear | Nystrom, ...]) -> tuple[Hashable, ...]:
    intercept = [name for place, name in enumerate(source.varying) if place == source.intercept]
    return (*intercept, *(name for kernel in kernels for name in kernel.names))


def features_of(reader: Reader) -> FeatureMap | None:
    return reader.features if isinstance(reader, MappedReader) else None


class MappedReader(Reader):
    """Reads as another reader does, and returns features."""

    def __init__(self, source: Reader, features: FeatureMap) -> None:
        self.source, self.features = source, features
        self.terms, self.description = features.terms, source.description

    def read(self, given: Given, purpose: Purpose) -> Table:
        return self.mapped(self.source.read(given, purpose))

    def mapped(self, table: Table) -> Table:
        return self.features(table)

    def with_tasks(self, labels: pd.Index) -> Reader:
        return MappedReader(self.source.with_tasks(labels), self.features)
