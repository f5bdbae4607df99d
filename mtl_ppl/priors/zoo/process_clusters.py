"""Tasks that are functions from a mixture of Gaussian processes (thesis 7.2.2)."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Literal, get_args

import numpy as np
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import Feature, FeatureMap, Linear, Nystrom, feature_names
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.families.expansion import ComponentPosterior, Loadings
from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, FeaturePrior, Rng, Values, Working
from mtl_ppl.priors.kernel_fit import LANDMARKS, KernelFit
from mtl_ppl.priors.parts.covariance import SITES, Covariance, CovarianceForm, require_form
from mtl_ppl.priors.parts.weights import best_weights, sample_weights
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.clusters import INTERCEPT_SD, Clusters, require_tasks_for, scattered_means
from mtl_ppl.support.limits import require_memory, require_room_to_fit
from mtl_ppl.support.messages import counted, listing, require_whole, warn
from mtl_ppl.support.refusals import no_coefficients

Kernel = Literal["rbf", "linear", "random_subsets"]

_RANK_OF_A_CURVE, _RANK = 20, 40
_MOST_INPUTS = 1000
_LEAST_SHARE_HELD = 0.75
# What is left of a feature that a cluster does not use. At 0 its law would have no density.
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
    cluster's `mean` and `covariance` at some of the fitted inputs. If the tasks are linear and
    you want their coefficients, use `Clusters`.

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
        self._require_own_features(space)
        weights, gain = sample_weights(space, self.n), self._gain(space)
        # The features carry the amplitude, so weights of 1 give functions of the size seen.
        is_intercept = np.arange(space.num_features) == space.intercept
        own = np.where(is_intercept, INTERCEPT_SD, np.sqrt(0.5))
        means = space._mean(scattered_means(self.n, own, np.where(is_intercept, COEFFICIENT_SD, 1)))
        factors = Covariance(space, self._form).sample(batch=(self.n,))
        clusters = dist.MultivariateNormal(gain * means, scale_tril=gain[..., None] * factors)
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

    def _gain(self, space: Space) -> Floats:
        return np.where(self._used(space.features), 1.0, _UNUSED)

    def _require_own_features(self, space: Space) -> None:
        if not any(isinstance(name, Feature) for name in space.features):
            raise ValueError(
                f"{self} cannot be part of a Mixture or a custom prior, because it replaces the "
                "columns by features of its own. Use it alone, with a kernel per cluster."
            )
        if given := sorted(space._sites.overrides.keys() & {"mean", "covariance"}):
            raise no_coefficients(f"{listing(given)} cannot be given")

    @property
    def has_fixed_scale(self) -> bool:
        return True

    def feature_map(self, table: Table, terms: Terms, working: Working | None) -> FeatureMap:
        num_inputs = len(terms.inputs)
        rank = self.rank or (_RANK_OF_A_CURVE if num_inputs == 1 else _RANK)
        is_smooth, is_linear = "rbf" in self._kernels, set(self._kernels) != {"rbf"}
        self._require_room(table, terms, 1 + is_smooth * (rank + 1) + is_linear * num_inputs)
        warm_start = KernelFit.of(table, terms, working)
        kernels: tuple[Linear | Nystrom, ...] = (warm_start.linear(),) if is_linear else ()
        if is_smooth:
            kernels += (smooth := warm_start.squared_exponential(rank),)
            if (share := smooth.share_held(warm_start.probes)) < _LEAST_SHARE_HELD:
                warn(
                    f"The {counted(rank, 'eigenfunction')} of {self} hold only {share:.0%} of the "
                    "kernel's variance, so its functions are smoother than the data suggest. "
                    "Raise rank=, or let fewer terms vary."
                )
        return FeatureMap(
            terms, kernels, warm_start.landmarks, self._used(feature_names(terms, kernels))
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
        require_room_to_fit(len(table.labels), size, size + len(terms.common), 0, self.n)
        require_memory(
            4 * table.design.shape[0] * (len(terms.names) + size),
            f"Mapping {counted(table.design.shape[0], 'row')} to {counted(size, 'feature')}",
            "Use fewer rows or inputs, or a lower rank.",
        )

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        values = Clusters(self.n, self._form)._initial_values(space, warm_start, rng)
        # The kernel's scale is shared out among its features already.
        return values | {"slope_scale": np.ones(self.n)}

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        return Clusters(self.n, self._form)._closed_forms(names)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        (part,), covariance = parts.values(), Covariance(space, self._form)
        loadings = over(_loadings_before, self._gain(space), part)
        own = {name: values[name] for name in SITES if name in values}
        update = over(partial(covariance.m_step, hyperprior=hyperprior), own, loadings)
        return update | best_weights(values, loadings.count, hyperprior)


def _loadings_before(gain: Array, part: ComponentPosterior) -> Loadings:
    """Return the loadings of L, in a cluster whose factor is diag(gain) L."""
    after, both = Loadings.of_noise(part), gain[:, None] * gain
    return after._replace(
        factor=after.factor / gain[:, None],
        target=after.target * gain[:, None],
        square=after.square * both,
        total_square=after.total_square * both,
    )
