"""Tasks that select their features together (thesis, chapter 6)."""

import math
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space

_LOG_STRENGTH_SD = 1.5
_INTERCEPT_SD = 5.0  # in standard units


@dataclass(frozen=True)
class JointSparse(Prior):
    """Tasks use the same few features, chosen by the penalty strength · Σ_f ‖θ[:, f]‖ₚ.

    Under `MAP()` the fit minimises the summed loss, ½ (y - η)² or the logistic one, plus that
    penalty, and a feature that is left out has exactly zero coefficients (Zhang 2006, 6.3).
    Intercepts and common terms are not penalised. Under `NUTS()` the prior's density is
    proportional to exp(-penalty). `selection_path` gives the fits at many strengths.

    Args:
        p: From 1, a separate lasso for each task, to `float("inf")`, where a feature that one
            task uses is free for the others. Lower it if the tasks' features only overlap.
        strength: The penalty's weight, in standard units unless the model has
            `standardize=False`. None is cross-validated by `MAP()`, and sampled by `NUTS()`.
    """

    p: float = 2.0
    strength: float | None = None

    def __post_init__(self) -> None:
        if not (_is_number(self.p) and self.p >= 1):
            raise ValueError(f"p must be a number from 1 to float('inf'), not {self.p!r}.")
        object.__setattr__(self, "p", float(self.p))
        if self.strength is not None:
            if not (_is_number(self.strength) and 0 < self.strength < math.inf):
                raise ValueError(
                    "strength must be a positive number, or None to let the data choose, not "
                    f"{self.strength!r}."
                )
            object.__setattr__(self, "strength", float(self.strength))

    @property
    def learns_slopes(self) -> bool:
        return False

    @property
    def intercept_sd(self) -> float:
        return _INTERCEPT_SD

    def __call__(self, space: Space) -> dist.Distribution:
        K, F = space.num_tasks, space.num_features
        if self.strength is None:
            # At the median a slope is about 1/√F, so together they would explain the response.
            median = K ** (1 - 1 / self.p) * math.sqrt(F)
            strength = numpyro.sample("strength", dist.LogNormal(np.log(median), _LOG_STRENGTH_SD))
        else:
            strength = numpyro.deterministic("strength", jnp.asarray(self.strength))
        return space.from_standard(NormPenalised(strength, self.p, (K, F), space.intercepts))

    def check(self, space: Space) -> None:
        if set(space.intercepts) & set(space.zero_mean):
            raise ValueError(
                f"The intercept is only in the bar, so it should vary around zero, but {self} "
                "leaves each task's intercept free. Remove the '0 +' outside the bar, as in "
                "y ~ f + x + (x | g), or write (0 + x | g)."
            )


class NormPenalised(dist.Distribution):
    """Tasks by features, with each column's density proportional to exp(-strength · its norm).

    A column's norm is then Gamma(K, strength). The `intercepts` are wide and normal instead.
    """

    support = constraints.real_matrix
    pytree_data_fields = ("strength",)
    pytree_aux_fields = ("p", "intercepts")

    def __init__(
        self, strength: Array, p: float, shape: tuple[int, int], intercepts: tuple[int, ...]
    ) -> None:
        self.strength, self.p, self.intercepts = strength, p, intercepts
        super().__init__((), shape)

    @property
    def _penalised(self) -> np.ndarray:
        return ~np.isin(np.arange(self.event_shape[1]), self.intercepts)

    def _norms(self, value: Array) -> Array:
        sizes = jnp.abs(value) + 1e-30  # so that a column of zeros has a gradient
        if self.p == math.inf:
            return sizes.max(axis=-2)
        peak = jax.lax.stop_gradient(sizes.max(axis=-2))
        return peak * ((sizes / peak[..., None, :]) ** self.p).sum(axis=-2) ** (1 / self.p)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys, shape, (K, F) = jax.random.split(key, 4), self.shape(sample_shape), self.event_shape
        # Generalised normal entries, written so that a huge p does not underflow.
        entries = jax.random.gamma(keys[0], 1 + 1 / self.p, shape) ** (1 / self.p)
        entries *= jax.random.uniform(keys[1], shape, minval=-1)
        norms = jax.random.gamma(keys[2], K, (*sample_shape, F)) / self.strength
        slopes = entries * (norms / self._norms(entries))[..., None, :]
        return jnp.where(self._penalised, slopes, _INTERCEPT_SD * jax.random.normal(keys[3], shape))

    def log_prob(self, value: Array) -> Array:
        K, inverse = self.event_shape[0], 1 / self.p
        log_ball = K * (math.log(2) + math.lgamma(1 + inverse)) - math.lgamma(1 + K * inverse)
        constant = K * jnp.log(self.strength) - math.lgamma(K + 1) - log_ball
        slopes = constant - self.strength * self._norms(value)
        intercepts = dist.Normal(0.0, _INTERCEPT_SD).log_prob(value).sum(axis=-2)
        return jnp.where(self._penalised, slopes, intercepts).sum(axis=-1)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
