"""`numpyro.param`, and the neural networks that are built on it, as shared sites with no prior."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import PyTree
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from mtl_ppl.priors.sites import Site, any_value


class Parameter(dist.Distribution):
    """The stand-in for a parameter's prior. It is flat, and its draws are the initial value."""

    pytree_data_fields = ("start", "_support")

    def __init__(self, start: Array, constraint: constraints.Constraint) -> None:
        self.start = jnp.asarray(start, float)
        self._support = constraints.independent(constraint, self.start.ndim - constraint.event_dim)
        super().__init__((), self.start.shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return self._support

    @property
    def mean(self) -> Array:
        return self.start

    @property
    def variance(self) -> Array:
        """The start's mean square, which says how large the parameter is likely to be."""
        return jnp.full(self.start.shape, (self.start**2).mean())

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.start, sample_shape + self.start.shape)

    def log_prob(self, value: Array) -> Array:
        return jnp.zeros(jnp.shape(value)[: jnp.ndim(value) - self.start.ndim])


class Parameters(Messenger):
    """A NumPyro handler that makes a site of each array in a `numpyro.param`.

    NumPyro's Flax modules ask for a parameter before they say what it is. So at the first
    parameter, the prior is run once more by `rehearse`, which shows them all.
    """

    def __init__(self, rehearse: Callable[[], object]) -> None:
        super().__init__()
        self._values: dict[str, PyTree] = {}

        @cache
        def rehearsal() -> dict[str, Site]:
            with handlers.block(), handlers.trace() as trace, handlers.seed(rng_seed=0):
                handlers.substitute(rehearse, substitute_fn=_value_if_latent)()
            return trace

        self._rehearsal = rehearsal

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "mutable":
            raise ValueError(
                f"{msg['name']!r} is a network's mutable state, such as that of batch "
                "normalisation or dropout. A prior must be a fixed function of its sites."
            )
        if msg["type"] != "param":
            return
        if (name := msg["name"]) not in self._values:
            with self._outside():
                self._values[name] = _as_sites(name, self._rehearsal())
        msg.update(value=self._values[name], stop=True)

    @contextmanager
    def _outside(self) -> Iterator[None]:
        """Set aside this handler and those inside it, such as a scope that has named the site."""
        stack = numpyro.primitives._PYRO_STACK
        inner = stack[stack.index(self) :]
        del stack[-len(inner) :]
        try:
            yield
        finally:
            stack.extend(inner)


def _value_if_latent(site: Site) -> Array | None:
    return any_value(site) if site["type"] == "sample" and not site["is_observed"] else None


def _as_sites(name: str, rehearsal: dict[str, Site]) -> PyTree:
    """Sample each array of a parameter. Those that a network's prior replaces get no site."""
    statement, prefix = rehearsal[name], name.removesuffix("$params")
    constraint = statement["kwargs"].get("constraint", constraints.real)
    if statement["value"] is None:
        raise ValueError(f"The parameter {name!r} needs an initial value.")

    def site(path: tuple[object, ...], start: Array) -> Array:
        # Flax leaves no array in the place of one that is replaced, but Equinox does.
        if f"{prefix}/{jax.tree_util.keystr(path).lstrip('.')}" in rehearsal:
            return start
        within = jax.tree_util.keystr(path, simple=True, separator=".")
        return numpyro.sample(
            ".".join(filter(None, [prefix, within])), Parameter(start, constraint)
        )

    return jax.tree.map_with_path(site, statement["value"])
