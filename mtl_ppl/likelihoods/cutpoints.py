"""The default prior of an ordinal response's cutpoints."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

_SCALE = 5.0


class _Centred(constraints.ParameterFreeConstraint):
    """The constraint on increasing vectors with mean zero.

    Its transform only produces vectors with mean zero. Its check ignores the mean, so that users
    may fix the cutpoints at any increasing values.
    """

    event_dim = 1

    def __call__(self, value: Array) -> Array:
        return constraints.ordered_vector(value)

    def feasible_like(self, prototype: Array) -> Array:
        return _from_gaps(jnp.ones_like(prototype[..., 1:]))


class _FromLogGaps(transforms.ParameterFreeTransform):
    """Maps the logarithms of the gaps between cutpoints to centred cutpoints.

    The Jacobian is that of the gaps, since the prior's density is defined on them.
    """

    domain = constraints.real_vector
    codomain = _Centred()

    def __call__(self, x: Array) -> Array:
        return _from_gaps(jnp.exp(x))

    def _inverse(self, y: Array) -> Array:
        return jnp.log(jnp.diff(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return x.sum(axis=-1)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)


transforms.biject_to.register(_Centred, lambda _: _FromLogGaps())


class Cutpoints(dist.Distribution):
    """Increasing values with HalfNormal(5) gaps. Their mean is 0 if `centred`, or Normal(0, 5)."""

    pytree_aux_fields = ("centred",)

    def __init__(self, size: int, centred: bool) -> None:
        self.centred = centred
        super().__init__(event_shape=(size,))

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return _FromLogGaps.codomain if self.centred else constraints.ordered_vector

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        normal = _SCALE * jax.random.normal(key, self.shape(sample_shape))
        return _from_gaps(jnp.abs(normal[..., 1:])) + (0.0 if self.centred else normal[..., :1])

    def log_prob(self, value: Array) -> Array:
        gaps = dist.HalfNormal(_SCALE).log_prob(jnp.diff(value)).sum(axis=-1)
        return gaps if self.centred else gaps + dist.Normal(0, _SCALE).log_prob(value.mean(axis=-1))


def _from_gaps(gaps: Array) -> Array:
    """Return the points with these gaps between them and a mean of zero."""
    points = jnp.cumulative_sum(gaps, axis=-1, include_initial=True)
    return points - points.mean(axis=-1, keepdims=True)
