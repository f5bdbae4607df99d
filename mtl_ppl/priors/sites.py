"""Shared sites: how users replace them, and how they are reported in the data's units."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.primitives import Messenger, apply_stack

from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.discrete import states_of
from mtl_ppl.priors.part import Part
from mtl_ppl.runtime.backend import NUMPYRO_LOCK
from mtl_ppl.runtime.tracing import without_validation
from mtl_ppl.support.types import Values

# The prior standard deviation of an average or common coefficient, in standard units.
COEFFICIENT_SD = 5.0

TASK_PLATE = "task"

Dims = tuple[str, ...]
# A statement as NumPyro's handlers and traces hold it, with keys such as "name", "fn" and "value".
Site = Mapping[str, Any]
# What `priors=` gives for a site: a distribution that replaces its prior, or a value that fixes it.
Override: TypeAlias = dist.Distribution | np.ndarray


class Quantity(NamedTuple):
    """A shared quantity that users see, and may replace, in the data's units."""

    dims: Dims
    shape: tuple[int, ...]
    support: constraints.Constraint
    to_data: Callable[[Array], Array]
    to_standard: Callable[[Array], Array]
    marks: Mapping[str, bool] = MappingProxyType({})  # see `SiteHandler`


class SiteHandler(Messenger):
    """A NumPyro handler that checks each site, and swaps in the user's distributions and values.

    A site's `infer` dictionary may name its last axes by `dims`, and give it any of these marks:

    - `linear`: it moves only the tasks' means or the common coefficients, and linearly, so EM
      solves for it and reports its uncertainty.
    - `integrated`: it holds atoms, which EM integrates out.
    - `sticks`: it breaks a stick into a mixture's weights, whose order means nothing.
    - `hidden`: it is in standard units, and is not reported.
    """

    def __init__(
        self,
        overrides: Mapping[str, Override],
        parameters: Values | None = None,
        truncations: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.overrides = overrides
        self.parameters = parameters or {}  # of a finished fit; see `quantity`
        self.learned: Values = {}  # those of them that took the place of their ingredients
        self.truncations = truncations or {}  # see `Joint.truncations`
        self.dims: dict[str, Dims] = {}  # every shared site
        self.replaceable: set[str] = set()
        self.ingredients: set[str] = set()  # sites in standard units, which are not reported
        self.supports: dict[str, constraints.Constraint] = {}  # what each override must respect
        self.task_axes: dict[str, int] = {}  # every site in the plate over tasks
        self.reads: set[str] = set()  # the facts of the tasks that the prior asked for
        self.reads_numeric = False  # whether those include the numeric covariates
        self.categories_read: set[Hashable] = set()  # and which of the categorical ones
        self.counts_tasks = False  # whether it asked for their number
        self.reserved: frozenset[str] = frozenset()
        self.parts: dict[Part, Array] = {}  # each with the value that it returned
        self.of_parts: set[str] = set()  # the sites that the library's parts sampled
        self.of_prior: set[str] = set()  # the shared sites of the prior, with or without parts
        self._in_part = False

    @contextmanager
    def sampling_part(self) -> Iterator[None]:
        """Mark the sites inside as those of one of the library's parts."""
        outer, self._in_part = self._in_part, True
        try:
            with without_validation():
                yield
        finally:
            self._in_part = outer

    def ingredient_prefix(self, name: str, ingredients: Iterable[str]) -> str:
        """Return what to put before the names of a quantity's ingredients, to keep them unique.

        The first part of its kind in a prior has the plain names, such as `slope_scale`.
        """
        in_use = {site for part in self.parts for site in part.sites}
        is_first = in_use.isdisjoint(map(full_name, ingredients))
        return "" if is_first else f"{name}_"

    def process_message(self, msg: dict[str, Any]) -> None:
        name, kind = msg.get("name"), msg["type"]
        if kind == "full_name":
            # With no name left, a trace on the way back does not record it.
            msg.update(stop=True, value=msg.pop("name"))
        if kind not in ("sample", "deterministic") or name is None:
            return
        self._require_new(name)
        if self._in_part:
            if msg.get("cond_indep_stack"):
                raise ValueError(
                    f"The site {name!r} belongs to a part, which all tasks share, but is inside a "
                    "plate. Call the part, or the zoo's prior, outside it. For a value per "
                    "cluster, give the part clusters=."
                )
            self.of_parts.add(name)
        latent = kind == "sample" and not msg["is_observed"]
        _unscope_task_plate(msg)
        if latent and msg["fn"].is_discrete:
            _require_summable(msg)
        if kind == "sample":
            shape = msg["fn"].shape(msg["kwargs"].get("sample_shape", ()))
        else:
            shape = jnp.shape(msg["value"])
        dims = _declared_dims(msg, len(shape))
        if (axis := _task_axis(msg)) is not None:
            self.task_axes[name] = axis
        elif latent or kind == "deterministic":
            self.dims[name] = _scoped(name, dims)
        if latent and msg["infer"].get("hidden"):
            self.ingredients.add(name)
        if latent and axis is None and not msg["infer"].get("integrated"):
            self.replaceable.add(name)
            if name in self.overrides:
                self._replace(msg, self.overrides[name])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        # A value that is substituted may be NumPy's, which `space.codes` could not index.
        is_latent = msg["type"] == "sample" and not msg["is_observed"]
        if is_latent and isinstance(msg["value"], np.ndarray):
            msg["value"] = jnp.asarray(msg["value"])

    def _require_new(self, name: str) -> None:
        if name in self.reserved:
            raise ValueError(f"The name {name!r} is reserved by the model. Rename the site.")
        if name in self.dims or name in self.task_axes:
            raise ValueError(
                f"Two sites are named {name!r}; the likelihood and the zoo's priors have sites of "
                "their own. Rename one, or call a prior under numpyro.handlers.scope."
            )

    def _replace(self, msg: dict[str, Any], override: Override) -> None:
        name, default = msg["name"], msg["fn"]
        self.supports[name] = default.support
        if isinstance(override, dist.Distribution):
            _require_shape(name, override.shape(), default.shape(), override.event_dim == 0)
            batch = default.shape()[: len(default.shape()) - override.event_dim]
            msg["fn"] = override.expand(batch).to_event(len(batch))
        else:
            _require_shape(name, jnp.shape(override), default.shape(), True)
            msg.update(type="deterministic", value=jnp.broadcast_to(override, default.shape()))

    def quantity(self, name: str, kind: Quantity, default: Callable[[], Array]) -> Array:
        """Return a quantity in standard units, and record it under `name` in the data's.

        `default` samples its ingredients. It is not called if the user replaced the quantity.
        Going only from standard units to the data's avoids an ill-conditioned round trip.

        A finished fit keeps the quantity itself, under `parameter_name`, and not its ingredients.
        """
        own_name = full_name(name)
        with self.sampling_part():
            if own_name in self.overrides:
                placeholder = dist.ImproperUniform(kind.support, (), kind.shape)
                infer = {"dims": kind.dims, **kind.marks}
                return kind.to_standard(numpyro.sample(name, placeholder, infer=infer))
            before = set(self.dims)
            value = default()
            ingredients = set(self.dims) - before
            self.ingredients |= ingredients
            if (kept := parameter_name(own_name)) not in ingredients:
                self._require_new(kept)
                self.reserved |= {kept}
                if kept in self.parameters:
                    value = self.learned[kept] = jnp.asarray(self.parameters[kept])
            self.report(name, kind.to_data(value), kind.dims)
        self.replaceable.add(own_name)
        return value

    def report(self, name: str, value: Array, dims: Dims) -> Array:
        """Record a deterministic site that has these dimensions."""
        own_name = full_name(name)
        numpyro.deterministic(name, value)
        self.dims[own_name] = _scoped(own_name, dims)
        return value

    def coefficients(
        self, name: str, dims: Dims, units: CoefficientMap, distribution: dist.Distribution
    ) -> Array:
        """Return coefficients that tasks share, drawn from a distribution in standard units."""
        marks = {"linear": True}
        support = constraints.independent(constraints.real, len(dims))
        kind = Quantity(
            dims, distribution.shape(), support, units.to_data, units.to_standard, marks
        )
        distribution = distribution.to_event(len(distribution.batch_shape))
        infer = {"dims": dims, **marks}
        return self.quantity(
            name, kind, lambda: numpyro.sample(parameter_name(name), distribution, infer=infer)
        )


def parameter_name(quantity: str) -> str:
    """Return the name of a quantity's value in standard units."""
    return f"{quantity}_std"


def is_traced() -> bool:
    """Whether some NumPyro handler is active. NumPyro has no public way to ask."""
    with NUMPYRO_LOCK:
        return bool(numpyro.primitives._PYRO_STACK)


def full_name(name: str) -> str:
    """Return the name as the enclosing scopes make it. They rename any message that passes."""
    return apply_stack({"type": "full_name", "name": name, "value": name})["value"]


def require_outside_scan(site: Site) -> None:
    """Refuse a site in NumPyro's `scan`, where a handler sees only one step's shape."""
    if "_scan_current_index" in site["infer"]:
        raise ValueError(
            f"The site {site['name']!r} is sampled inside scan. Sample all its steps' innovations "
            "as one site and pass them to jax.lax.scan, or use dist.GaussianRandomWalk or "
            "dist.GaussianStateSpace."
        )


def _require_summable(site: Site) -> None:
    if _task_axis(site) is None:
        raise ValueError(
            f"The site {site['name']!r} is discrete and shared by all tasks, so it cannot be "
            "summed out for each. Put it under space.plate, or fit a model for each of its values "
            "and compare them."
        )
    if not states_of(site["fn"]):
        raise ValueError(
            f"The site {site['name']!r} is discrete, but has no fixed, finite list of values to "
            "sum over. Use Bernoulli, Categorical, or a Binomial whose total is a Python number."
        )


def _unscope_task_plate(msg: dict[str, Any]) -> None:
    """Give the plate over tasks its own name back. A scope renames it, with any divider."""
    plates = [h for h in numpyro.primitives._PYRO_STACK if isinstance(h, numpyro.plate)]
    dims = {plate.dim for plate in plates if plate.name == TASK_PLATE}
    if frames := msg.get("cond_indep_stack"):
        msg["cond_indep_stack"] = [
            frame._replace(name=TASK_PLATE) if frame.dim in dims else frame for frame in frames
        ]


def _task_axis(site: Site) -> int | None:
    """Return the axis of a site's value that runs over tasks, if it is in their plate."""
    for frame in site.get("cond_indep_stack", ()):
        if re.split(r"[./]", frame.name)[-1] == TASK_PLATE:
            return len(site["fn"].batch_shape) + frame.dim if site["type"] == "sample" else 0
    return None


def tasks_first(site: Site) -> Array:
    axis = _task_axis(site)
    return jnp.moveaxis(site["value"], axis, 0) if axis else site["value"]


def any_value(site: Site) -> Array:
    """Return a value of a sample site's shape and type, within its support if that is known."""
    distribution = site["fn"]
    value = jnp.zeros(distribution.shape(site["kwargs"].get("sample_shape", ())))
    with suppress(NotImplementedError):
        value = distribution.support.feasible_like(value)
    return jnp.asarray(value, int if distribution.is_discrete else float)


def is_variable(site: Site) -> bool:
    """Whether a traced statement has a value to show, unlike a plate or a factor."""
    return site["type"] == "deterministic" or (site["type"] == "sample" and not site["is_observed"])


def unnamed_dims(name: str, ndim: int) -> Dims:
    """Return the dimensions of a site about whose axes nothing is known."""
    return tuple(f"{name}_dim_{axis}" for axis in range(ndim))


def _declared_dims(site: Site, ndim: int) -> Dims:
    """Return a site's dimensions, of which its `infer` dictionary may name the last."""
    name, given = site["name"], site.get("infer", {}).get("dims", ())
    are_names = isinstance(given, tuple | list) and all(isinstance(dim, str) for dim in given)
    if not are_names or len(given) > ndim:
        raise ValueError(
            f"The dims of the site {name!r} must be a list of names, with at most one for each of "
            f"its axes. It has {ndim}, and was given {given!r}."
        )
    return (*unnamed_dims(name, ndim - len(given)), *given)


def _scoped(name: str, dims: Dims) -> Dims:
    """Give a mixture's members their own clusters and sources, since their numbers differ."""
    scope = name[: name.rfind(".") + 1]
    return tuple(scope + dim if dim in ("cluster", "source") else dim for dim in dims)


def _require_shape(
    name: str, given: tuple[int, ...], needed: tuple[int, ...], elementwise: bool
) -> None:
    # A scalar is repeated along a vector, but for a matrix it could mean c or c·I.
    repeatable = given == () and elementwise and (len(needed) == 1 or set(needed) == {1})
    if given != needed and not repeatable:
        raise ValueError(f"The site {name!r} has shape {needed}, but was given shape {given}.")
