"""Tasks that are functions from a mixture of Gaussian processes (thesis 7.2.2)."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, get_args

import numpy as np
import numpyro.distributions as dist

from mtl_ppl.data.features import Feature, FeatureMap, Linear, Nystrom, feature_names
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.priors import parts
from mtl_ppl.priors.base import FeaturePrior, Working
from mtl_ppl.priors.kernel_fit import LANDMARKS, KernelFit
from mtl_ppl.priors.parts.covariance_prior import CovarianceForm
from mtl_ppl.priors.parts.covariances import require_form
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_tasks_for
from mtl_ppl.support.limits import FitSize, require_memory
from mtl_ppl.support.messages import counted, listing, require_whole, warn

Kernel = Literal["rbf", "linear", "random_subsets"]

_RANK_OF_A_CURVE, _RANK = 20, 40
_MOST_INPUTS = 1000
_LEAST_SHARE_HELD = 0.75
# What is left of a feature that a cluster does not use. At 0 it would have no density.
_UNUSED = 1e-6


@dataclass(frozen=True, repr=False)
class ProcessClusters(FeaturePrior):
    """Each task is a function from one of `n` Gaussian processes: fₖ ~ Σ weights[c] · GP(m_c, K_c).

    Each cluster learns its mean function m_c, and a covariance function K_c that is drawn toward
    its kernel (Zhang 2006, 7.2.2 and Algorithm 6). The inputs are the varying terms; a varying
    intercept adds a constant to every kernel. A kernel is replaced by a fixed number of features,
    so the cost is linear in rows and tasks. Lengthscales are learned first, by marginal
    likelihood, and every engine then holds them.

    A fit has predictions and `local["membership"]`, but no `coef`. `fit.shared` has each
    cluster's `mean` and `covariance` at points that are spread as the fitted inputs are. If the
    tasks are linear and you want their coefficients, use `Clusters`.

    Args:
        n: The number of clusters.
        kernel: "rbf" is squared-exponential, with a lengthscale per input (7.21). "linear" is the
            inner product. "random_subsets" is linear, and each cluster but the first keeps each
            input with probability ½ (7.25). A list gives a kernel per cluster.
        covariance: How K_c may depart from the kernel: by its amplitude alone ("isotropic"), by
            that of each eigenfunction ("diagonal"), or freely ("full"). The default is
            "diagonal" if any kernel is "rbf", whose many features make "full" slow to sample,
            and otherwise "full".
        rank: The number of eigenfunctions of "rbf". The default is 20 for one input and 40 for
            more. A fit warns if the functions are too wiggly for it.
        seed: The same seed gives the same random subsets.

    Example:
        >>> import mtl_ppl as mtl
        >>> mtl.ProcessClusters(2, ["rbf", "linear"])
        ProcessClusters(n=2, kernel=['rbf', 'linear'])
    """

    n: int
    kernel: Kernel | Sequence[Kernel] = "rbf"
    _: KW_ONLY
    covariance: CovarianceForm | None = None
    rank: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_whole("n", self.n, 1)
        require_whole("seed", self.seed, 0)
        if isinstance(self.kernel, list | tuple):
            object.__setattr__(self, "kernel", tuple(self.kernel))
        names = self.kernel if isinstance(self.kernel, tuple) else [self.kernel]
        if not all(isinstance(name, str) and name in get_args(Kernel) for name in names):
            raise ValueError(
                f"kernel must be one of {listing(get_args(Kernel))}, or a list with one of them "
                f"for each cluster, not {self.kernel!r}."
            )
        if len(self._kernels) != self.n:
            raise ValueError(
                f"kernel lists {counted(len(self._kernels), 'kernel')}, but n is {self.n}. Give "
                "one for each cluster."
            )
        require_form(self._form)
        if self.rank is not None:
            require_whole("rank", self.rank, 1)
            if "rbf" not in self._kernels or self.rank > LANDMARKS:
                raise ValueError(f"rank is for the kernel 'rbf' alone, and at most {LANDMARKS}.")

    def __repr__(self) -> str:
        kernel = self.kernel if isinstance(self.kernel, str) else list(self.kernel)
        changed = (f.name for f in fields(self) if f.kw_only and getattr(self, f.name) != f.default)
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"ProcessClusters(n={self.n}, kernel={kernel!r}{settings})"

    def __call__(self, space: Space) -> dist.Distribution:
        if not any(isinstance(name, Feature) for name in space.features):
            raise ValueError(
                f"{self} cannot be part of a Mixture or a custom prior, because it replaces the "
                "columns by features of its own. Use it alone, with a kernel per cluster."
            )
        in_use = np.where(self._used(space.features), 1.0, _UNUSED)
        weights = parts.weights(space, self.n)
        # The features carry the amplitude, so weights of 1 give functions of the size seen.
        of_means = parts.cluster_prior(space, self.n, slope_sd=1.0, between_sd=0.5**0.5)
        means = parts.mean(space, of_means, clusters=self.n)
        scale_tril = parts.covariance(space, self._form, clusters=self.n, multipliers=in_use)
        clusters = dist.MultivariateNormal(in_use * means, scale_tril=scale_tril)
        return space.from_standard(dist.MixtureSameFamily(dist.Categorical(weights), clusters))

    @property
    def _kernels(self) -> tuple[str, ...]:
        if not isinstance(self.kernel, str):
            return tuple(self.kernel)
        first = "linear" if self.kernel == "random_subsets" else self.kernel
        return (first, *[self.kernel] * (self.n - 1))

    @property
    def _form(self) -> CovarianceForm:
        if self.covariance is None:
            return "diagonal" if "rbf" in self._kernels else "full"
        return self.covariance

    def _used(self, features: Sequence[Hashable]) -> Mask:
        """Mark the features that each cluster's kernel has. All have the intercept."""
        kinds = np.array([name.kernel if isinstance(name, Feature) else "" for name in features])
        used = np.empty((self.n, len(kinds)), dtype=bool)
        for cluster, kernel in enumerate(self._kernels):
            own = kinds == ("rbf" if kernel == "rbf" else "linear")
            if kernel == "random_subsets":
                own[own] = np.random.default_rng([self.seed, cluster]).random(own.sum()) < 0.5
            used[cluster] = own | (kinds == "")
        return used

    def feature_map(self, table: Table, terms: Terms, working: Working | None) -> FeatureMap:
        self._require_means(terms)
        num_inputs = len(terms.inputs)
        rank = self.rank or (_RANK_OF_A_CURVE if num_inputs == 1 else _RANK)
        is_smooth, is_linear = "rbf" in self._kernels, set(self._kernels) != {"rbf"}
        self._require_room(table, terms, 1 + is_smooth * (rank + 1) + is_linear * num_inputs)
        kernel_fit = KernelFit.of(table, terms, working)
        kernels: tuple[Linear | Nystrom, ...] = (kernel_fit.linear(),) if is_linear else ()
        if is_smooth:
            kernels += (smooth := kernel_fit.squared_exponential(rank),)
            if (share := smooth.share_held(kernel_fit.probes)) < _LEAST_SHARE_HELD:
                warn(
                    f"The {counted(rank, 'eigenfunction')} of {self} hold only {share:.0%} of the "
                    "kernel's variance, so its functions are smoother than the data suggest. "
                    "Raise rank=, or let fewer terms vary."
                )
        return FeatureMap(
            terms, kernels, kernel_fit.landmarks, self._used(feature_names(terms, kernels))
        )

    def _require_means(self, terms: Terms) -> None:
        """Refuse a term that varies around zero, unless it is an intercept beside a factor's."""
        if inputs := [terms.varying[place] for place in terms.inputs if place in terms.zero_mean]:
            raise ValueError(
                f"{self} learns mean functions of its inputs, so {listing(inputs)} cannot vary "
                "around zero. Write every term of the bar outside it too, as in y ~ x + (x | g)."
            )
        if terms.zero_mean and not terms.constant:
            raise ValueError(
                f"{self} learns the level of its mean functions, so the intercept cannot vary "
                "around zero. Remove the '0 +' outside the bar, as in y ~ x + (x | g)."
            )

    def _require_room(self, table: Table, terms: Terms, size: int) -> None:
        """Refuse tasks that cannot be fitted, before the kernels are learned."""
        if not terms.inputs:
            raise ValueError(
                f"{self} needs an input, but only the intercept varies. Put the inputs in the "
                "bar, as in y ~ x + (x | task), or use Clusters(n)."
            )
        if len(terms.inputs) > _MOST_INPUTS:
            raise ValueError(
                f"{self} takes at most {_MOST_INPUTS:,} inputs, but {len(terms.inputs):,} terms "
                "vary. Reduce them first, or use a prior for wide data, such as Subspace(rank)."
            )
        require_tasks_for(self.n, len(table.labels))
        FitSize(len(table.labels), size, len(terms.common), components=self.n).require_room_to_fit()
        require_memory(
            4 * table.design.shape[0] * (len(terms.names) + size),
            f"Mapping {counted(table.design.shape[0], 'row')} to {counted(size, 'feature')}",
            "Use fewer rows or inputs, or a lower rank.",
        )
