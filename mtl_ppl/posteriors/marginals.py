"""Each task's marginal posterior as a mixture of Gaussians, and its summaries in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.support.types import AnyArray, Values


class Estimate(NamedTuple):
    """Posterior means and standard deviations, in the data's units."""

    mean: Floats
    sd: Floats


class Common(NamedTuple):
    """The posterior of the common coefficients, in standard units."""

    mean: Float[AnyArray, "#components common"]
    root: Float[Any, "common linear"]  # root @ root.T is their covariance in a component


class TaskMarginals(NamedTuple):
    """Each task's posterior, in standard units.

    Under EM a component is one of the prior's, such as a cluster. Under SVI and NUTS it is a draw.
    """

    log_responsibilities: Float[AnyArray, "components tasks"] | None  # None for equal weights
    mean: Float[AnyArray, "components tasks features"]
    cov: Float[AnyArray, "components tasks features features"] | None  # None for point masses
    # The covariance of the task's coefficients with the common ones.
    with_common: Float[AnyArray, "components tasks features common"] | None
    local_stats: Float[Any, "components tasks statistics"]  # the likelihood's
    local: Values  # the local sites, each with a first axis of draws, or of one estimate
    # Under EM, each task's place among the fitted tasks' strata, or -1 if it has had rows since.
    place: Int[np.ndarray, "1 tasks"] | None = None
    # The share of `cov` that predictions leave out. See `core.excess_variance`.
    excess_cov: Float[AnyArray, "components tasks features features"] | None = None

    def _log_responsibilities(self, task: Indices | slice) -> Floats:
        if self.log_responsibilities is None:
            return np.full(self.mean[:, task, 0].shape, -np.log(len(self.mean)))
        return np.asarray(self.log_responsibilities[:, task])

    @property
    def responsibilities(self) -> Float[np.ndarray, "components tasks"]:
        return np.exp(self._log_responsibilities(slice(None)))

    @property
    def overall_mean(self) -> Float[np.ndarray, "tasks features"]:
        """Each task's mean over the components."""
        mean: Floats = np.einsum("ck,ckf->kf", self.responsibilities, self.mean)
        return mean

    def coef(self, common: Common, units: Units) -> Estimate:
        """Return the means and standard deviations of the coefficients, in the data's units."""
        size = self.mean.shape[2]
        responsibilities = self.responsibilities[:, :, None]
        varying, of_all = units.coefficients.part(slice(size)), units.coefficients
        component_means = units.varying(common.mean[:, None]).to_data(np.asarray(self.mean))
        component_means = varying.between_classes(component_means)
        mean = (responsibilities * component_means).sum(axis=0)
        variance = (component_means - mean) ** 2
        # Undoing the centring of the features mixes the common coefficients into the intercept.
        of_common = -varying.products(varying.pivot, (of_all.centre * of_all.gain)[size:])
        of_varying, of_common = (
            varying.between_classes(x.T).T for x in (varying.matrix, of_common)
        )
        if self.cov is not None:
            variance += ((of_varying @ self.cov) * of_varying).sum(axis=3)
        if self.with_common is not None:
            variance += 2 * ((of_varying @ self.with_common) * of_common).sum(axis=3)
            variance += ((of_common @ common.root) ** 2).sum(axis=1)
        return Estimate(mean, np.sqrt(np.maximum((responsibilities * variance).sum(axis=0), 0)))

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        """Return draws by tasks by features, with each task drawn apart from the others."""
        assert self.cov is not None
        log_odds, tasks = self._log_responsibilities(slice(None)), np.arange(self.mean.shape[1])
        chosen = (log_odds + rng.gumbel(size=(number, *log_odds.shape))).argmax(axis=1), tasks
        variances, axes = np.linalg.eigh(self.cov)
        roots = np.broadcast_to(
            axes * np.sqrt(variances.clip(0))[..., None, :], (*self.mean.shape, axes.shape[-1])
        )
        noise = rng.standard_normal((number, *self.mean.shape[1:], 1))
        return np.asarray(self.mean)[chosen] + (roots[chosen] @ noise)[..., 0]

    @property
    def values_per_row(self) -> int:
        """About how many values `predictor` holds for each row and component."""
        of_tasks = (self.mean, self.cov, self.with_common, self.excess_cov)
        return 2 * sum(math.prod(array.shape[2:]) for array in of_tasks if array is not None)

    def predictor(self, common: Common, design: Floats, task: Indices) -> NormalMixture:
        """Return the distribution of each row's linear predictor. All is in standard units.

        If the design is rows by predictors by terms, the variances are each row's covariance.
        """
        if design.ndim == 3:
            return self._predictors(common, design, task)
        x, z = np.hsplit(design, [self.mean.shape[2]])
        mean = np.einsum("cnf,nf->cn", self.mean[:, task], x) + common.mean @ z.T
        variance = np.zeros_like(mean)
        if self.cov is not None:
            variance += np.einsum("nf,cnfg,ng->cn", x, self.cov[:, task], x)
        if self.excess_cov is not None:
            variance -= np.einsum("nf,cnfg,ng->cn", x, self.excess_cov[:, task], x)
        if self.with_common is not None:
            variance += 2 * np.einsum("nf,cnfz,nz->cn", x, self.with_common[:, task], z)
            variance += ((z @ common.root) ** 2).sum(axis=1)
        return NormalMixture(mean, np.maximum(variance, 0), self._log_responsibilities(task))

    def _predictors(self, common: Common, design: Floats, task: Indices) -> NormalMixture:
        x, z = np.dsplit(design, [self.mean.shape[2]])
        mean = np.einsum("cnf,npf->cnp", self.mean[:, task], x)
        mean += np.tensordot(common.mean, z, (1, 2))
        cov = np.broadcast_to(0.0, (*mean.shape, design.shape[1]))
        if self.cov is not None:
            cov = cov + x @ self.cov[:, task] @ x.mT
        if self.excess_cov is not None:
            cov = cov - x @ self.excess_cov[:, task] @ x.mT
        if self.with_common is not None:
            between, of_common = x @ self.with_common[:, task] @ z.mT, z @ common.root
            cov = cov + between + between.mT + of_common @ of_common.mT
        return NormalMixture(mean, cov, self._log_responsibilities(task))
