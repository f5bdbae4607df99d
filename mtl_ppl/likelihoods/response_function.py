"""A user's function from the predictor to a distribution: running it, and finding what it is."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from mtl_ppl.data.columns import Floats
from mtl_ppl.likelihoods.rowwise import Coded
from mtl_ppl.support.fingerprint import Watched

EXAMPLE = "lambda eta: dist.Poisson(jnp.exp(eta))"

# Every call has this size, so one compilation serves all data.
_CELLS = 1 << 13
_NUM_DRAWS = 1 << 15
_TRIAL_PREDICTORS = np.array([-2.5, -1.1, -0.3, 0.4, 0.9, 1.7, 2.6])
_LADDER = np.sinh(np.linspace(-10, 10, 161))


class ResponseTraits(NamedTuple):
    """What trying the function out has shown."""

    start: dict[str, Floats]  # a typical value of each site
    location: bool  # whether the response is the predictor plus noise
    concave: bool  # whether the log density is concave in the predictor
    has_mean: bool


@dataclass(frozen=True)
class ResponseFunction:
    """The function, as the engines and a fit call it. Equal ones share compiled code."""

    function: Watched

    def sample_sites(self) -> dict[str, Array]:
        """Run the function's NumPyro statements under the caller's handlers."""
        with _Recorder() as recorder:
            self.function(jnp.ones(1))
        return {name: site["value"] for name, site in recorder.sites.items()}

    def distribution(self, eta: Array, params: dict[str, Any]) -> dist.Distribution:
        """Return the distribution at a vector of predictors, with the sites held."""
        with handlers.block(), handlers.substitute(data=jax.tree.map(jnp.asarray, params)):
            distribution = self.function(eta)
        is_categorical = isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs)
        return Coded(distribution.logits, validate_args=False) if is_categorical else distribution

    def log_density(self, eta: Array, y: Array, params: dict[str, Any]) -> Array:
        return _log_prob(self.distribution(eta.ravel(), params), y.ravel()).reshape(eta.shape)

    @property
    def traits(self) -> ResponseTraits:
        return _traits(self)

    def check(self) -> None:
        """Refuse a function that cannot be a likelihood, saying what to change."""
        try:
            inspect.signature(self.function.function).bind(None)
        except TypeError:
            _refuse(f"must take one argument, the linear predictor, as in {EXAMPLE}.")
        _traits(self)

    def evaluate(
        self, what: str, params: dict[str, Floats], component: Any, eta: Floats, y: Any = 0.0
    ) -> Floats:
        """Return the `log_density`, `mean` or `support` test of each cell, as a NumPy array.

        `params` have a first axis, in which `component` is each cell's position.
        """
        shape, result = eta.shape, np.empty(eta.size)
        component, eta, y = (np.broadcast_to(x, shape).ravel() for x in (component, eta, y))
        with _at_once():
            for start in range(0, eta.size, _CELLS):
                cells = np.minimum(np.arange(start, start + _CELLS), eta.size - 1)
                own = {name: values[component[cells]] for name, values in params.items()}
                part = np.asarray(_evaluate(self, what, own, eta[cells], y[cells]))
                result[start : start + _CELLS] = part[: eta.size - start]
        return result.reshape(shape)

    def draws(self, params: dict[str, Floats], mean: Floats, variance: Floats) -> Iterator[Floats]:
        """Yield each row's simulated responses, as components by draws.

        All rows use the same random numbers, so no row's answer depends on the others.
        """
        # Additive noise is drawn once per call, so many rows at a time cost little more than one.
        count, step = max(_NUM_DRAWS // len(mean), 16), 4 if mean.shape[1] <= 16 else 64
        for start in range(0, mean.shape[1], step):
            rows = np.minimum(np.arange(start, start + step), mean.shape[1] - 1)
            with _at_once():
                part = _draw(self, count, params, mean.T[rows], np.sqrt(variance.T[rows]))
            yield from np.asarray(part, dtype=float)[: mean.shape[1] - start]


class _Recorder(Messenger):
    """Keeps the sample sites, even those that an outer handler fixes, and refuses other kinds."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, dict[str, Any]] = {}

    def __enter__(self) -> "_Recorder":
        super().__enter__()
        return self

    def process_message(self, msg: dict[str, Any]) -> None:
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


def _refuse(fault: str) -> None:
    raise ValueError(f"The function given to Likelihood {fault}")


@contextmanager
def _at_once() -> Iterator[None]:
    """Compute in double precision, and now, even if a model is being traced."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


def _log_prob(distribution: dist.Distribution, y: Array) -> Array:
    # Some discrete distributions index by the value, and so need integers.
    return distribution.log_prob(y.astype(int) if distribution.is_discrete else y)


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate(function: ResponseFunction, what: str, params: Any, eta: Array, y: Array) -> Array:
    def cell(params: Any, eta: Array, y: Array) -> Array:
        distribution = function.distribution(eta[None], params)
        if what == "log_density":
            return _log_prob(distribution, y[None])[0]
        return jnp.ravel(distribution.mean if what == "mean" else distribution.support(y[None]))[0]

    return jax.vmap(cell)(params, eta, y)


@partial(jax.jit, static_argnums=(0, 1))
def _draw(function: ResponseFunction, count: int, params: Any, mean: Array, sd: Array) -> Array:
    scores = jax.scipy.special.ndtri((jnp.arange(count) + 0.5) / count)

    def component(key: Array, params: Any, mean: Array, sd: Array) -> Array:
        return function.distribution(mean + sd * scores, params).sample(key)

    keys = jax.random.split(jax.random.key(0), mean.shape[1])
    return jax.vmap(jax.vmap(component), (None, None, 0, 0))(keys, params, mean, sd)


@lru_cache(maxsize=64)
def _traits(function: ResponseFunction) -> ResponseTraits:
    try:
        with _at_once():
            start, ranges, findings = jax.tree.map(np.asarray, _try_out(function))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The function given to Likelihood gets JAX arrays, which NumPy, math and 'if' cannot "
            f"read. Use jax.numpy, with jnp.where for a choice, as in {EXAMPLE}."
        ) from error
    for name, valid in ranges.items():
        if not valid:
            _refuse(
                f"puts its distribution's {name!r} out of range. The predictor can be any real "
                "number, so pass it through a link such as jnp.exp or jax.nn.sigmoid."
            )
    return ResponseTraits(start, *map(bool, findings))


@partial(jax.jit, static_argnums=0)
def _try_out(function: ResponseFunction) -> Any:
    """Return the sites' start, whether each argument is in range, and the other `ResponseTraits`."""
    eta = jnp.asarray(_TRIAL_PREDICTORS)
    sites, distribution = _run(function, eta)
    for name, site in _run(function, eta[:1])[0].items():
        if site["fn"].shape() != sites[name]["fn"].shape():
            _refuse(
                f"samples {name!r} with a value per row, but its sites are shared by all rows "
                "and tasks. Make their shapes independent of the predictor."
            )
    if not isinstance(distribution, dist.Distribution):
        raise TypeError(
            "The function given to Likelihood must return a NumPyro distribution, as in "
            f"{EXAMPLE}, but it returned {'None' if distribution is None else 'a value that is not one'}."
        )
    if (distribution.batch_shape, distribution.event_shape) != (eta.shape, ()):
        _refuse(
            f"must return a distribution of one number per predictor, but for {len(eta)} "
            f"predictors it has batch shape {distribution.batch_shape} and event shape {distribution.event_shape}. "
            "Apply it to the predictor element by element, without .to_event()."
        )
    start = {name: site["value"] for name, site in sites.items()}
    ranges = {
        name: jnp.all(constraint(vars(distribution)[name]))
        for name, constraint in distribution.arg_constraints.items()
        if name in vars(distribution) and not constraints.is_dependent(constraint)
    }

    support = distribution.support
    y = (
        jnp.arange(len(eta), dtype=float)
        if distribution.is_discrete
        else biject_to(support)(eta[::-1] / 3)
    )
    y = jnp.where(support(y), y, getattr(support, "lower_bound", 0))

    def slopes(at: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda e: function.log_density(e, y, start), (at,), (jnp.ones_like(at),))

    here, there = (function.log_density(eta + shift, y + shift, start) for shift in (0.0, 37.0))
    location = (support is constraints.real) & jnp.allclose(here, there, rtol=1e-9, atol=1e-9)
    values, slope = jax.vmap(slopes)(jnp.asarray(_LADDER[:, None] + 0 * _TRIAL_PREDICTORS))
    # Far out, a density may be clipped, which looks like a bend.
    trusted = jnp.minimum(values[1:], values[:-1]) > jnp.nanmax(values, axis=0) - 25
    bends = trusted & (jnp.diff(slope, axis=0) > 1e-6 * jnp.abs(slope[1:]) + 1e-9)
    try:
        has_mean = jnp.isfinite(function.distribution(eta, start).mean).all()
    except NotImplementedError:
        has_mean = jnp.array(False)
    return start, ranges, (location, ~bends.any(), has_mean)


def _run(function: ResponseFunction, eta: Array) -> tuple[dict[str, Any], Any]:
    with handlers.block(), handlers.substitute(substitute_fn=_typical), _Recorder() as recorder:
        return recorder.sites, function.function(eta)


def _typical(site: dict[str, Any]) -> Array | None:
    """Return the prior's mean, or else its median or the origin of unconstrained space."""
    if site["type"] != "sample":
        return None
    distribution, transform = site["fn"], biject_to(site["fn"].support)
    value = transform(jnp.zeros(transform.inverse_shape(distribution.shape())))
    for summary in (lambda: distribution.icdf(0.5), lambda: distribution.mean):
        try:
            better = jnp.broadcast_to(summary(), distribution.shape())
        except (NotImplementedError, ImportError):
            continue
        value = jnp.where(jnp.isfinite(transform.inv(better)).all(), better, value)
    return value
