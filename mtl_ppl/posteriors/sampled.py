"""The posterior of SVI and NUTS: joint draws of the shared quantities and the coefficients."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.units import Units
from mtl_ppl.joint import Shared
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import Estimate, in_double
from mtl_ppl.prior import Values


@partial(jax.jit, static_argnames="likelihood")
def _infer(likelihood: BaseLikelihood, draws: Shared, gram: Gram, white: Array) -> Array:
    def draw(given: tuple[Shared, Array]) -> Array:
        (family, common, params), noise = given
        return family.unwhiten(likelihood.potential(gram, params), common, noise)[0]

    return jax.lax.map(draw, (draws, white))


@dataclass(frozen=True, eq=False)
class SampledPosterior:
    likelihood: BaseLikelihood
    units: Units
    shared: Shared  # with a leading axis of draws, chain after chain
    quantities: Values
    tasks: Float[np.ndarray, "tasks draws features"]
    num_chains: int
    seed: int

    @property
    def num_components(self) -> int:
        return self.tasks.shape[1]

    @property
    def params(self) -> Any:
        return self.shared.params

    @cached_property
    def centre(self) -> Shared:
        return jax.tree.map(lambda draws: draws.mean(axis=0), self.shared)

    def coef(self) -> Estimate:
        coef = self.units.varying(self.shared.common).to_data(self.tasks)
        return Estimate(coef.mean(axis=1), coef.std(axis=1))

    def population(self) -> Estimate:
        average = self.shared.family.mean if "mean" in self.quantities else self.tasks.mean(axis=0)
        draws = self.units.coefficients.to_data(np.hstack([average, self.shared.common]))
        return Estimate(draws.mean(axis=0), draws.std(axis=0))

    def reported(self) -> Values:
        return {name: draws.mean(axis=0) for name, draws in self.quantities.items()}

    def predictor(self, design: Floats, task: Indices) -> NormalMixture:
        (family, common, _), new = self.shared, task < 0
        x, z = np.hsplit(design, [self.tasks.shape[2]])
        mean = np.einsum("nsf,nf->sn", self.tasks[task], x)
        variance = np.zeros_like(mean)
        mean[:, new] = family.mean @ x[new].T
        variance[:, new] = ((x[new] @ family.factor) ** 2).sum(axis=2)
        return NormalMixture(mean + common @ z.T, variance)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        return self._take(np.resize(rng.permutation(self.num_components), number))

    def chains(self) -> Values:
        return self._take(np.arange(self.num_components).reshape(self.num_chains, -1))

    def _take(self, chosen: Indices) -> Values:
        coef = self.units.varying(self.shared.common[chosen]).to_data(self.tasks[:, chosen])
        shared = {name: draws[chosen] for name, draws in self.quantities.items()}
        return {"coef": np.moveaxis(coef, 0, -2), **shared}

    def infer(self, gram: Gram, names: Sequence[str]) -> Floats:
        white = np.zeros((self.num_components, len(gram.tasks.square), self.shared.family.rank))
        # Noise tied to the label makes a task's draws independent of how its rows arrived.
        for index, name in enumerate(names):
            rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
            white[:, index] = rng.standard_normal(white[:, index].shape)
        coef = in_double(_infer, self.likelihood, self.shared, gram, white)
        return coef.swapaxes(0, 1)[: len(names)]

    def with_tasks(self, tasks: Floats) -> Self:
        return replace(self, tasks=tasks)
