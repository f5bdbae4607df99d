"""EM's posterior: variances at a point, and everything linear jointly Gaussian.

The linear quantities are γ = γ̂ + R ε, and a task's coefficients are θₖ = mₖ + Aₖ ε + eₖ, with
ε standard normal and eₖ ~ Normal(0, Vₖ). R is `root` and Aₖ is `loading`. Without ε, pooled
tasks would claim no uncertainty at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.units import Units
from mtl_ppl.families.gaussian import Absorbed
from mtl_ppl.joint import Shared
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.posteriors.base import Estimate, in_double
from mtl_ppl.prior import Values

_CHAINS = (4, 250)


class Beliefs(NamedTuple):
    mean: Float[Any, "tasks features"]
    cov: Float[Any, "tasks features features"]
    loading: Float[Any, "tasks features linear"]

    @classmethod
    def of(cls, absorbed: Absorbed, shared: Shared, root: Any) -> "Beliefs":
        mean, cov, _ = absorbed.posterior(shared.family, shared.common).moments
        return cls(mean, cov, absorbed.sensitivity() @ root)


@partial(jax.jit, static_argnames="likelihood")
def _infer(likelihood: BaseLikelihood, shared: Shared, root: Any, gram: Gram) -> Beliefs:
    return Beliefs.of(shared.family.absorb(likelihood.potential(gram, shared.params)), shared, root)


@dataclass(frozen=True, eq=False)
class GaussianPosterior:
    likelihood: BaseLikelihood
    units: Units
    centre: Shared
    root: Float[np.ndarray, "terms linear"]
    estimates: Values
    tasks: Beliefs

    num_components = 1

    @property
    def params(self) -> Any:
        return jax.tree.map(lambda value: value[None], self.centre.params)

    @property
    def _num_features(self) -> int:
        return self.tasks.mean.shape[1]

    def coef(self) -> Estimate:
        size, (mean, cov, loading) = self._num_features, self.tasks
        own, moved = np.hsplit(self.units.coefficients.matrix[:size], [size])
        variance = ((own @ cov) * own).sum(axis=2)
        variance += ((own @ loading + moved @ self.root[size:]) ** 2).sum(axis=2)
        in_data_units = self.units.varying(self.centre.common).to_data(mean)
        return Estimate(in_data_units, np.sqrt(np.maximum(variance, 0)))

    def population(self) -> Estimate:
        size, matrix = self._num_features, self.units.coefficients.matrix
        average, root, own = self.centre.family.mean, self.root, np.zeros((size, size))
        if "mean" not in self.estimates:
            average, own, loading = (part.mean(axis=0) for part in self.tasks)
            root, own = np.vstack([loading, root[size:]]), own / len(self.tasks.mean)
        variance = ((matrix @ root) ** 2).sum(axis=1)
        variance += ((matrix[:, :size] @ own) * matrix[:, :size]).sum(axis=1)
        mean = self.units.coefficients.to_data(np.concatenate([average, self.centre.common]))
        return Estimate(mean, np.sqrt(variance))

    def reported(self) -> Values:
        return self.estimates

    def predictor(self, design: Floats, task: Indices) -> NormalMixture:
        size, (family, common, _) = self._num_features, self.centre
        mean, cov, loading = (part[task] for part in self.tasks)
        new = task < 0
        mean[new], loading[new] = family.mean, self.root[:size]
        cov[new] = family.factor @ family.factor.T
        x, z = design[:, :size], design[:, size:]
        linear = np.einsum("nf,nfr->nr", x, loading) + z @ self.root[size:]
        variance = np.maximum(np.einsum("nf,nfg,ng->n", x, cov, x), 0) + (linear**2).sum(axis=1)
        return NormalMixture(((x * mean).sum(axis=1) + z @ common)[None], variance[None])

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        size, (mean, cov, loading) = self._num_features, self.tasks
        epsilon = rng.standard_normal((number, self.root.shape[1]))
        linear = (
            np.concatenate([self.centre.family.mean, self.centre.common]) + epsilon @ self.root.T
        )
        variances, axes = np.linalg.eigh(cov)
        own = rng.standard_normal((len(mean), number, size)) * np.sqrt(variances.clip(0))[:, None]
        coef = mean[:, None] + epsilon @ loading.mT + own @ axes.mT

        units = self.units.varying(linear[:, size:])
        varying = {
            "mean": units.to_data(linear[:, :size]),
            "common": self.units.common(size).to_data(linear[:, size:]),
        }
        shared = {
            name: varying.get(name, np.repeat(value[None], number, axis=0))
            for name, value in self.estimates.items()
        }
        return {"coef": units.to_data(coef).swapaxes(0, 1), **shared}

    def chains(self) -> Values:
        draws = self.draws(_CHAINS[0] * _CHAINS[1], np.random.default_rng(0))
        return {name: value.reshape(_CHAINS + value.shape[1:]) for name, value in draws.items()}

    def infer(self, gram: Gram, names: Sequence[str]) -> Beliefs:
        beliefs = in_double(_infer, self.likelihood, self.centre, self.root, gram)
        return Beliefs(*(part[: len(names)] for part in beliefs))

    def with_tasks(self, tasks: Beliefs) -> Self:
        return replace(self, tasks=tasks)
