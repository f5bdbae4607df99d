"""Each task's coefficients as a mixture of Gaussians, and what follows from that in NumPy."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.priors.base import Values


class Estimate(NamedTuple):
    """Posterior means and standard deviations, in the data's units."""

    mean: Floats
    sd: Floats


class Common(NamedTuple):
    """The common coefficients, in standard units."""

    mean: Float[Any, "#components common"]
    root: Float[Any, "common linear"]  # of their covariance within a component


class TaskMarginals(NamedTuple):
    """A component is a cluster under EM, and a draw otherwise. Tasks are the second axis."""

    log_responsibilities: Float[Any, "components tasks"] | None  # None if they are equal
    mean: Float[Any, "components tasks features"]
    cov: Float[Any, "components tasks features features"] | None
    with_common: Float[Any, "components tasks features common"] | None  # their covariance
    local_stats: Float[Any, "components tasks statistics"]
    local: Values  # each with a first axis of draws, or of one estimate

    def _log_responsibilities(self, task: Indices | slice) -> Floats:
        if self.log_responsibilities is None:
            return np.full(self.mean[:, task, 0].shape, -np.log(len(self.mean)))
        return self.log_responsibilities[:, task]

    def coef(self, common: Common, units: Units) -> Estimate:
        size, responsibilities = (
            self.mean.shape[2],
            np.exp(self._log_responsibilities(slice(None)))[:, :, None],
        )
        each = units.varying(common.mean[:, None]).to_data(self.mean)
        mean = (responsibilities * each).sum(axis=0)
        variance = (each - mean) ** 2
        own, moved = np.hsplit(units.coefficients.matrix[:size], [size])
        if self.cov is not None:
            variance += ((own @ self.cov) * own).sum(axis=3)
        if self.with_common is not None:
            variance += 2 * ((own @ self.with_common) * moved).sum(axis=3)
            variance += ((moved @ common.root) ** 2).sum(axis=1)
        return Estimate(mean, np.sqrt(np.maximum((responsibilities * variance).sum(axis=0), 0)))

    def predictor(self, common: Common, design: Floats, task: Indices) -> NormalMixture:
        """Return the predictor of rows, all in standard units."""
        x, z = np.hsplit(design, [self.mean.shape[2]])
        mean = np.einsum("cnf,nf->cn", self.mean[:, task], x) + common.mean @ z.T
        variance = np.zeros_like(mean)
        if self.cov is not None:
            variance += np.einsum("nf,cnfg,ng->cn", x, self.cov[:, task], x)
        if self.with_common is not None:
            variance += 2 * np.einsum("nf,cnfz,nz->cn", x, self.with_common[:, task], z)
            variance += ((z @ common.root) ** 2).sum(axis=1)
        return NormalMixture(mean, np.maximum(variance, 0), self._log_responsibilities(task))
