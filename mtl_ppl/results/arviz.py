"""A fit as the groups that ArviZ reads, with the large ones built only when they are wanted."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.numpyro_model import draw_from_prior
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.posteriors.base import Posterior, in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.priors.base import Values
from mtl_ppl.results.labelled import Axes
from mtl_ppl.results.pointwise import Pointwise
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted

# The most cells in a group that is built unasked: 80 MB.
SMALL = 10_000_000
# What `chains` returns for an engine that keeps no draws.
_FRESH_DRAWS = 1000
_LARGEST_COUNT = 2.0**62
_SAMPLE_DIMS = ("chain", "draw")

Groups = dict[str, "xr.Dataset"]


class Wanted(NamedTuple):
    """For each optional group: True to build it, False not to, and None to do so if it is small."""

    log_likelihood: bool | None
    posterior_predictive: bool | None
    prior: bool | None


@dataclass(frozen=True, eq=False)
class Exporter:
    """Builds every group from one set of posterior draws."""

    posterior: Posterior
    engine: Engine
    outcome: Outcome
    record: TrainingRows
    axes: Axes

    def groups(self, wanted: Wanted, seed: int) -> Groups:
        """Return the groups by ArviZ's names for them."""
        chosen = self._choose(wanted)
        # A stream each, so that no group's draws depend on which others are built.
        for_posterior, for_prior = np.random.default_rng(seed).spawn(2)
        builders: dict[str, Callable[[], Groups]] = {
            "prior": lambda: self._prior(for_prior),
            "posterior_predictive": lambda: self._posterior_predictive(for_posterior),
            "log_likelihood": self._log_likelihood,
        }
        optional: Groups = {}
        for name in filter(chosen.__contains__, builders):
            try:
                optional |= builders[name]()
            except NotImplementedError as error:  # NumPyro's word for a law with no sampler
                if getattr(wanted, name):
                    reason = str(error) or "a distribution in the model has no sample method"
                    raise ValueError(
                        f"{name}=True needs draws that cannot be made: {reason}. Leave the "
                        "argument out, or refit with proper distributions that can be sampled."
                    ) from None
        return self._basics() | optional

    def _choose(self, wanted: Wanted) -> list[str]:
        """Return the optional groups to build, having refused any that would not fit in memory."""
        of_sites, num_rows = self.posterior.cells_per_draw, len(self.record)
        num_draws = self.engine.num_draws or _FRESH_DRAWS
        checks.require_room_to_keep(num_draws, len(self.axes.labels), of_sites)
        cells = {}
        for name, choice in wanted._asdict().items():
            if not isinstance(choice, bool | np.bool_ | None):
                raise ValueError(f"{name} must be True, False or None, not {choice!r}.")
            if choice and name != "prior":
                self.record.require_rows(f"{name}=True")
            size = num_draws * (max(num_rows, of_sites) if name == "prior" else num_rows)
            if choice or (choice is None and size <= SMALL and not self.record.forgotten):
                cells[name] = size
        # One group at a time is copied, if it turns out to hold integers.
        require_memory(
            sum(cells.values()) + max(cells.values(), default=0) + 2 * num_draws * of_sites,
            f"Building {' and '.join(cells) or 'the posterior'} for "
            f"{counted(num_draws, 'draw')} of {counted(num_rows, 'row')}",
            "Ask for fewer groups, or use log_predictive and predict_interval on some of the rows.",
        )
        return list(cells)

    def _basics(self) -> Groups:
        record, decode = self.record, self.posterior.joint.likelihood.decode
        posterior = self.axes.dataset(self._chains, _SAMPLE_DIMS)
        groups = groups_of_run(posterior, self.engine, self.outcome)
        if not record.forgotten:
            groups["observed_data"] = self._by_row(self._typed(decode(record.y)))
        return groups

    def _log_likelihood(self) -> Groups:
        return {"log_likelihood": self._by_row(self._in_chains(self._pointwise.log_likelihood()))}

    def _posterior_predictive(self, rng: np.random.Generator) -> Groups:
        y = self._typed(self._pointwise.responses(rng))
        return {"posterior_predictive": self._by_row(self._in_chains(y))}

    def _prior(self, rng: np.random.Generator) -> Groups:
        joint, analysis = self.posterior.joint, self.posterior.analysis
        if analysis is None:
            raise NotImplementedError("a fit to wide data, or of a penalty, has no prior draws")
        if not self.engine.uses_hyperprior and analyse(joint).free:
            raise NotImplementedError(f"{self.engine.name} makes the shared priors improper")
        # As many as the posterior has, so that both are served by one compilation.
        keys = random_keys(rng, len(self._draws["coef"]))
        sites = in_double(draw_from_prior, joint, keys)
        shown = {name: sites[name] for name in self._draws if name in sites}
        groups = {"prior": self.axes.dataset({n: x[None] for n, x in shown.items()}, _SAMPLE_DIMS)}
        if not self.record.forgotten:
            y = self._typed(Pointwise(joint, self.record, self.axes.labels, shown).responses(rng))
            groups["prior_predictive"] = self._by_row(y[None])
        return groups

    @cached_property
    def _chains(self) -> Values:
        return self.posterior.chains()

    @cached_property
    def _draws(self) -> Values:
        """The same draws, chain after chain."""
        count = np.prod(self._chains["coef"].shape[:2])
        return {name: x.reshape(count, *x.shape[2:]) for name, x in self._chains.items()}

    @cached_property
    def _pointwise(self) -> Pointwise:
        return Pointwise(self.posterior.joint, self.record, self.axes.labels, self._draws)

    def _in_chains(self, values: Floats) -> Floats:
        return values.reshape(*self._chains["coef"].shape[:2], -1)

    def _typed(self, y: Floats) -> Any:
        """Return discrete responses as integers, which is how ArviZ knows to draw them as bars."""
        # Ordinal's classes may be fractions, and a wide prior's counts may be past any integer.
        if self._pointwise.discrete and all((part % 1 == 0).all() for part in np.atleast_2d(y)):
            return np.minimum(y, _LARGEST_COUNT, out=y).astype(np.int64)
        return y

    def _by_row(self, y: Any) -> xr.Dataset:
        """Label values whose last axis runs over the rows, after any chains and draws."""
        dims = (*_SAMPLE_DIMS, "row")[-y.ndim :]
        coords: dict[str, Any] = {d: np.arange(n) for d, n in zip(dims, y.shape, strict=True)}
        coords["row_task"] = "row", self.axes.labels.to_numpy()[self.record.task(self.axes.labels)]
        coords["row_position"] = "row", self.record.position
        return xr.Dataset({"y": (dims, y)}, coords)


def groups_of_run(posterior: xr.Dataset, engine: Engine, outcome: Outcome) -> Groups:
    """Return the posterior, marked with how the run went, and the sampler's statistics."""
    described = posterior.assign_attrs(
        inference_library="mtl_ppl",
        engine=engine.name,
        stop_reason=outcome.stop_reason.value,
        **{_netcdf_name(name): x for name, x in outcome.diagnostics.items()},
    )
    groups = {"posterior": described}
    if outcome.sample_stats:
        stats = {name: (_SAMPLE_DIMS, np.array(x)) for name, x in outcome.sample_stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, {dim: posterior[dim] for dim in _SAMPLE_DIMS})
    return groups


def _netcdf_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
