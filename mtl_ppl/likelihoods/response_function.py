"""Run the user's function from a predictor to a distribution, and find out its properties."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Message, Messenger

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.likelihoods.rowwise import CodedCategorical
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.fingerprint import Watched
from mtl_ppl.support.types import AnyArray

EXAMPLE = "lambda eta: dist.Poisson(jnp.exp(eta))"

# Compiled code is called on this many values at a time, so one compilation serves all data.
_BATCH_SIZE = 1 << 13
_NUM_DRAWS = 1 << 15
# A response is ranked among so many simulated ones, and so many rows are ranked at a time.
_NUM_RANKED, _RANKED_AT_ONCE = 999, 256
# The predictors at which the function is tried out, and a wider grid for testing concavity.
_TRIAL_PREDICTORS = np.array([-2.5, -1.1, -0.3, 0.4, 0.9, 1.7, 2.6])
_CONCAVITY_GRID = np.sinh(np.linspace(-10, 10, 161))

# What can be evaluated at a predictor: "support" is whether the response is a possible value.
Quantity = Literal["log_density", "mean", "support", "cdf"]
# A value for each site that the function samples.
SiteValues = Mapping[str, AnyArray]


class ResponseTraits(NamedTuple):
    """The properties of the function, found by calling it on trial predictors."""

    start: dict[str, Floats]  # a typical value of each site
    is_additive: bool  # whether the response is the predictor plus noise
    is_concave: bool  # whether the log density is concave in the predictor
    has_mean: bool
    has_cdf: bool  # whether the response is continuous, and NumPyro knows its distribution function


class _Trial(NamedTuple):
    """The result of the compiled trial, from which `ResponseTraits` are read."""

    start: dict[str, Array]
    in_range: dict[str, Array]  # whether each argument of the distribution meets its constraint
    is_additive: Array
    is_concave: Array
    has_mean: Array
    has_cdf: Array


@dataclass(frozen=True)
class ResponseFunction:
    """The user's function, wrapped for the library's use. Equal ones share compiled code."""

    function: Watched

    def sample_sites(self) -> dict[str, Array]:
        """Run the function's NumPyro statements under the caller's handlers."""
        with _Recorder() as recorder:
            self.function(jnp.ones(1))
        return {name: site["value"] for name, site in recorder.sites.items()}

    def distribution(self, eta: Array, params: SiteValues) -> dist.Distribution:
        """Return the distribution at a vector of predictors, with the sites fixed at `params`."""
        with handlers.block(), handlers.substitute(data=jax.tree.map(jnp.asarray, params)):
            distribution = self.function(eta)
        is_categorical = isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs)
        return (
            CodedCategorical(distribution.logits, validate_args=False)
            if is_categorical
            else distribution
        )

    def log_density(self, eta: Array, y: Array, params: SiteValues) -> Array:
        return _log_prob(self.distribution(eta.ravel(), params), y.ravel()).reshape(eta.shape)

    @property
    def traits(self) -> ResponseTraits:
        return _traits(self)

    def check(self) -> None:
        """Raise if the function cannot be a likelihood, saying what to change."""
        try:
            inspect.signature(self.function.function).bind(None)
        except TypeError:
            _refuse(f"must take one argument, the linear predictor, as in {EXAMPLE}.")
        _traits(self)

    def evaluate(
        self,
        quantity: Quantity,
        params: SiteValues,
        component: Indices | int,
        eta: Floats,
        y: Floats | float = 0.0,
    ) -> Floats:
        """Return a quantity for each entry of `eta`, as a NumPy array.

        Each of `params` has a first axis of mixture components. `component` and `y` broadcast
        against `eta`, and `component` says which parameters each entry uses.
        """
        shape = eta.shape
        result = np.empty(eta.size)
        component, eta, y = (np.broadcast_to(x, shape).ravel() for x in (component, eta, y))
        with _eagerly():
            for start in range(0, eta.size, _BATCH_SIZE):
                entries = np.minimum(np.arange(start, start + _BATCH_SIZE), eta.size - 1)
                batch_params = {name: values[component[entries]] for name, values in params.items()}
                batch = np.asarray(
                    _evaluate(self, quantity, batch_params, eta[entries], y[entries])
                )
                result[start : start + _BATCH_SIZE] = batch[: eta.size - start]
        return result.reshape(shape)

    def draws(self, params: SiteValues, mean: Floats, variance: Floats) -> Iterator[Floats]:
        """Yield each row's simulated responses, as components by draws.

        All rows use the same random numbers, so no row's answer depends on the others.
        """
        # Additive noise is drawn once per call, so many rows at a time cost little more than one.
        count = max(_NUM_DRAWS // len(mean), 16)
        step = 4 if mean.shape[1] <= 16 else 64
        for start in range(0, mean.shape[1], step):
            rows = np.minimum(np.arange(start, start + step), mean.shape[1] - 1)
            with _eagerly():
                batch = _draw(self, count, params, mean.T[rows], np.sqrt(variance.T[rows]))
            yield from np.asarray(batch, dtype=float)[: mean.shape[1] - start]

    def ranks(
        self, params: SiteValues, eta: Floats, y: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return the shares of simulated responses that are below each `y`, and equal to it.

        The response itself counts among them, so that a level drawn between the two is uniform
        however few are simulated.
        """
        counts = np.empty((2, len(y)))
        for start in range(0, len(y), _RANKED_AT_ONCE):
            rows = np.minimum(np.arange(start, start + _RANKED_AT_ONCE), len(y) - 1)
            key = rng.integers(2**32, size=2, dtype=np.uint32)
            with _eagerly():
                counts[:, rows] = _count_below(self, params, eta[rows], y[rows], key)
        return counts[0] / (_NUM_RANKED + 1), (counts[1] + 1) / (_NUM_RANKED + 1)


class _Recorder(Messenger):
    """A NumPyro handler that records sample sites, and raises for those that are not allowed.

    It also records a site whose value an outer handler fixes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Message] = {}

    def __enter__(self) -> "_Recorder":
        super().__enter__()
        return self

    def process_message(self, msg: Message) -> None:
        name = msg.get("name")
        if msg["type"] == "param":
            _refuse(f"has the numpyro.param {name!r}. Give it a prior, with numpyro.sample.")
        if msg["type"] != "sample":
            return
        if msg["is_observed"] or name == "y":
            _refuse(f"samples the response, {name!r}. Return its distribution instead.")
        if name in self.sites or name in ("coef", "common", "task", "row"):
            _refuse(f"samples {name!r}, a name that is already in use. Rename the site.")
        if msg["fn"].is_discrete:
            _refuse(f"samples the discrete site {name!r}. Return a mixture distribution instead.")
        self.sites[msg["name"]] = msg


def _refuse(problem: str) -> None:
    raise ValueError(f"The function given to Likelihood {problem}")


@contextmanager
def _eagerly() -> Iterator[None]:
    """Compute in double precision, and eagerly even if a model is being traced."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


def _log_prob(distribution: dist.Distribution, y: Array) -> Array:
    # Some discrete distributions index by the value, and so need integers.
    return distribution.log_prob(y.astype(int) if distribution.is_discrete else y)


@partial(jit, static_argnums=(0, 1))
def _evaluate(
    function: ResponseFunction, quantity: Quantity, params: SiteValues, eta: Array, y: Array
) -> Array:
    def one_entry(params: SiteValues, eta: Array, y: Array) -> Array:
        distribution = function.distribution(eta[None], params)
        if quantity == "log_density":
            return _log_prob(distribution, y[None])[0]
        if quantity == "cdf":
            return distribution.cdf(y[None])[0]
        return jnp.ravel(
            distribution.mean if quantity == "mean" else distribution.support(y[None])
        )[0]

    return jax.vmap(one_entry)(params, eta, y)


@partial(jit, static_argnums=(0, 1))
def _draw(
    function: ResponseFunction, count: int, params: SiteValues, mean: Array, sd: Array
) -> Array:
    normal_quantiles = jax.scipy.special.ndtri((jnp.arange(count) + 0.5) / count)

    def component(key: Array, params: SiteValues, mean: Array, sd: Array) -> Array:
        return function.distribution(mean + sd * normal_quantiles, params).sample(key)

    keys = jax.random.split(jax.random.key(0), mean.shape[1])
    return jax.vmap(jax.vmap(component), (None, None, 0, 0))(keys, params, mean, sd)


@partial(jit, static_argnums=0)
def _count_below(
    function: ResponseFunction, params: SiteValues, eta: Array, y: Array, key: Array
) -> Array:
    simulated = function.distribution(eta, params).sample(key, (_NUM_RANKED,))
    return jnp.stack([(simulated < y).sum(axis=0), (simulated == y).sum(axis=0)])


@lru_cache(maxsize=64)
def _traits(function: ResponseFunction) -> ResponseTraits:
    try:
        with _eagerly():
            trial = jax.tree.map(np.asarray, _try_out(function))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The function given to Likelihood gets JAX arrays, which NumPy, math and 'if' cannot "
            f"read. Use jax.numpy, with jnp.where for a choice, as in {EXAMPLE}."
        ) from error
    for name, valid in trial.in_range.items():
        if not valid:
            _refuse(
                f"puts its distribution's {name!r} out of range. The predictor can be any real "
                "number, so pass it through a link such as jnp.exp or jax.nn.sigmoid."
            )
    return ResponseTraits(
        start=trial.start,
        is_additive=bool(trial.is_additive),
        is_concave=bool(trial.is_concave),
        has_mean=bool(trial.has_mean),
        has_cdf=bool(trial.has_cdf),
    )


@partial(jit, static_argnums=0)
def _try_out(function: ResponseFunction) -> _Trial:
    """Call the function on trial predictors, check its shapes, and measure its properties."""
    eta = jnp.asarray(_TRIAL_PREDICTORS)
    sites, distribution = _run(function, eta)
    sites_of_one_row, _ = _run(function, eta[:1])
    for name, site in sites_of_one_row.items():
        if site["fn"].shape() != sites[name]["fn"].shape():
            _refuse(
                f"samples {name!r} with a value per row, but its sites are shared by all rows "
                "and tasks. Make their shapes independent of the predictor."
            )
    if not isinstance(distribution, dist.Distribution):
        returned = "None" if distribution is None else "a value that is not one"
        raise TypeError(
            "The function given to Likelihood must return a NumPyro distribution, as in "
            f"{EXAMPLE}, but it returned {returned}."
        )
    if (distribution.batch_shape, distribution.event_shape) != (eta.shape, ()):
        _refuse(
            f"must return a distribution of one number per predictor, but for {len(eta)} "
            f"predictors it has batch shape {distribution.batch_shape} and event shape "
            f"{distribution.event_shape}. Apply it to the predictor element by element, without "
            ".to_event()."
        )
    start = {name: site["value"] for name, site in sites.items()}
    in_range = {
        name: jnp.all(constraint(vars(distribution)[name]))
        for name, constraint in distribution.arg_constraints.items()
        if name in vars(distribution) and not constraints.is_dependent(constraint)
    }

    # Make up a possible response for each trial predictor.
    support = distribution.support
    y = (
        jnp.arange(len(eta), dtype=float)
        if distribution.is_discrete
        else biject_to(support)(eta[::-1] / 3)
    )
    y = jnp.where(support(y), y, getattr(support, "lower_bound", 0))

    def slopes(point: Array) -> tuple[Array, Array]:
        return jax.jvp(
            lambda e: function.log_density(e, y, start), (point,), (jnp.ones_like(point),)
        )

    # With additive noise, shifting the predictor and the response together changes nothing.
    unshifted, shifted = (
        function.log_density(eta + shift, y + shift, start) for shift in (0.0, 37.0)
    )
    is_additive = (support is constraints.real) & jnp.allclose(
        unshifted, shifted, rtol=1e-9, atol=1e-9
    )
    values, slope = jax.vmap(slopes)(jnp.asarray(_CONCAVITY_GRID[:, None] + 0 * _TRIAL_PREDICTORS))
    # Far in the tails a density may be clipped, which would look like convexity.
    trusted = jnp.minimum(values[1:], values[:-1]) > jnp.nanmax(values, axis=0) - 25
    is_convex = trusted & (jnp.diff(slope, axis=0) > 1e-6 * jnp.abs(slope[1:]) + 1e-9)
    try:
        has_mean = jnp.isfinite(function.distribution(eta, start).mean).all()
    except NotImplementedError:
        has_mean = jnp.array(False)
    return _Trial(
        start=start,
        in_range=in_range,
        is_additive=is_additive,
        is_concave=~is_convex.any(),
        has_mean=has_mean,
        has_cdf=jnp.array(_has_cdf(distribution, y)),
    )


def _has_cdf(distribution: dist.Distribution, y: Array) -> bool:
    try:
        return not distribution.is_discrete and distribution.cdf(y) is not None
    except (NotImplementedError, ImportError):
        return False


def _run(function: ResponseFunction, eta: Array) -> tuple[dict[str, Message], object]:
    """Call the function with its sites at typical values. Return the sites and its result."""
    with (
        handlers.block(),
        handlers.substitute(substitute_fn=_typical_value),
        _Recorder() as recorder,
    ):
        return recorder.sites, function.function(eta)


def _typical_value(site: Message) -> Array | None:
    """Return the prior's mean, or else its median or the origin of unconstrained space."""
    if site["type"] != "sample":
        return None
    distribution = site["fn"]
    transform = biject_to(distribution.support)
    value = transform(jnp.zeros(transform.inverse_shape(distribution.shape())))
    for summary in (lambda: distribution.icdf(0.5), lambda: distribution.mean):
        try:
            better = jnp.broadcast_to(summary(), distribution.shape())
        except (NotImplementedError, ImportError):
            continue
        value = jnp.where(jnp.isfinite(transform.inv(better)).all(), better, value)
    return value
