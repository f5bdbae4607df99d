"""A fit as the groups that ArviZ reads, with the large ones built only when they are wanted."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.numpyro_model import draw_from_prior
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.posteriors.base import Posterior, in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.labelled import Axes
from mtl_ppl.results.pointwise import Pointwise
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted
from mtl_ppl.support.types import Values

# An optional group is built by default if it has at most this many values, which take 80 MB.
MOST_DEFAULT_VALUES = 10_000_000
# How many draws `Posterior.chains` makes for an engine that keeps none.
_FRESH_DRAWS = 1000
_LARGEST_COUNT = 2.0**62  # that is safe to convert to int64
_SAMPLE_DIMS = ("chain", "draw")

Groups = dict[str, "xr.Dataset"]


class RequestedGroups(NamedTuple):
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
    training_rows: TrainingRows
    axes: Axes
    levels: Mapping[str, pd.Index]  # of each further grouping factor

    def groups(self, wanted: RequestedGroups, seed: int) -> Groups:
        """Return the groups by ArviZ's names for them."""
        chosen = self._choose_groups(wanted)
        # Each has its own random stream, so that no group's draws depend on which others are built.
        posterior_rng, prior_rng = np.random.default_rng(seed).spawn(2)
        builders: dict[str, Callable[[], Groups]] = {
            "prior": lambda: self._prior(prior_rng),
            "posterior_predictive": lambda: self._posterior_predictive(posterior_rng),
            "log_likelihood": self._log_likelihood,
        }
        optional: Groups = {}
        for name, build in builders.items():
            if name not in chosen:
                continue
            try:
                optional |= build()
            except NotImplementedError as error:
                # NumPyro raises this for a distribution that cannot be sampled. The group is then
                # left out, unless the user asked for it.
                if getattr(wanted, name):
                    reason = str(error) or "a distribution in the model has no sample method"
                    raise ValueError(
                        f"{name}=True needs draws that cannot be made: {reason}. Leave the "
                        "argument out, or refit with proper distributions that can be sampled."
                    ) from None
        return self._required_groups() | optional

    def _choose_groups(self, wanted: RequestedGroups) -> list[str]:
        """Return the optional groups to build, having refused any that would not fit in memory."""
        values_per_draw = self.posterior.values_per_draw
        num_rows = len(self.training_rows)
        num_draws = self.engine.num_draws or _FRESH_DRAWS
        checks.require_room_to_keep(num_draws, len(self.axes.labels), values_per_draw)
        sizes = {}
        for name, choice in wanted._asdict().items():
            if not isinstance(choice, bool | np.bool_ | None):
                raise ValueError(f"{name} must be True, False or None, not {choice!r}.")
            if choice and name != "prior":
                self.training_rows.require_rows(f"{name}=True")
            size = num_draws * (max(num_rows, values_per_draw) if name == "prior" else num_rows)
            by_default = size <= MOST_DEFAULT_VALUES and not self.training_rows.sizes_left_out
            if choice or (choice is None and by_default):
                sizes[name] = size
        # One group at a time is copied, if it turns out to hold integers.
        require_memory(
            sum(sizes.values()) + max(sizes.values(), default=0) + 2 * num_draws * values_per_draw,
            f"Building {' and '.join(sizes) or 'the posterior'} for "
            f"{counted(num_draws, 'draw')} of {counted(num_rows, 'row')}",
            "Ask for fewer groups, or use log_predictive and predict_interval on some of the rows.",
        )
        return list(sizes)

    def _required_groups(self) -> Groups:
        posterior, outcome = self.axes.dataset(self._chains, _SAMPLE_DIMS), self.outcome
        if type(self.posterior) is GroupedPosterior:
            # After `adapt` its draws are no longer the sampler's, one by one.
            outcome = replace(outcome, sample_stats={})
        groups = groups_of_run(posterior, self.engine, outcome)
        if not self.training_rows.sizes_left_out:
            y = self.posterior.joint.likelihood.decode(self.training_rows.y)
            groups["observed_data"] = self._by_row(self._as_integers_if_discrete(y))
        return groups

    def _log_likelihood(self) -> Groups:
        return {"log_likelihood": self._by_row(self._in_chains(self._pointwise.log_likelihood()))}

    def _posterior_predictive(self, rng: np.random.Generator) -> Groups:
        y = self._as_integers_if_discrete(self._pointwise.responses(rng))
        return {"posterior_predictive": self._by_row(self._in_chains(y))}

    def _prior(self, rng: np.random.Generator) -> Groups:
        joint, analysis = self.posterior.joint, self.posterior.analysis
        if analysis is None:
            raise NotImplementedError("a fit to wide data, or of a penalty, has no prior draws")
        further = self.posterior.joints[1:] if isinstance(self.posterior, GroupedPosterior) else []
        if not self.engine.uses_hyperprior and any(analyse(x).free for x in (joint, *further)):
            raise NotImplementedError(f"{self.engine.name} makes the shared priors improper")
        # As many as the posterior has, so that both are served by one compilation.
        keys = random_keys(rng, len(self._draws["coef"]))
        sites = in_double(draw_from_prior, joint, keys, tuple(further))
        shown = {name: sites[name] for name in self._draws if name in sites}
        one_chain = {name: x[None] for name, x in shown.items()}
        groups = {"prior": self.axes.dataset(one_chain, _SAMPLE_DIMS)}
        if not self.training_rows.sizes_left_out:
            y = self._as_integers_if_discrete(self._pointwise_under(shown).responses(rng))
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
        return self._pointwise_under(self._draws)

    def _pointwise_under(self, draws: Values) -> Pointwise:
        joint, labels = self.posterior.joint, self.axes.labels
        return Pointwise(joint, self.training_rows, labels, draws, self.levels)

    def _in_chains(self, values: NDArray[np.number]) -> NDArray[np.number]:
        """Reshape draws by rows to chains by draws by rows."""
        return values.reshape(*self._chains["coef"].shape[:2], -1)

    def _as_integers_if_discrete(self, y: Floats) -> NDArray[np.number]:
        """Return discrete responses as integers, which is how ArviZ knows to draw them as bars."""
        # Ordinal's classes may be fractions. Counts drawn from a vague prior may overflow int64.
        if self._pointwise.discrete and all((draw % 1 == 0).all() for draw in np.atleast_2d(y)):
            return np.minimum(y, _LARGEST_COUNT, out=y).astype(np.int64)
        return y

    def _by_row(self, y: NDArray[np.number]) -> xr.Dataset:
        """Label values whose last axis runs over the rows, after any chains and draws."""
        dims = (*_SAMPLE_DIMS, "row")[-y.ndim :]
        labels = self.axes.labels
        coords: dict[str, tuple[Dims, ArrayLike]] = {
            dim: ((dim,), np.arange(size)) for dim, size in zip(dims, y.shape, strict=True)
        }
        coords["row_task"] = ("row",), labels.to_numpy()[self.training_rows.task(labels)]
        coords["row_position"] = ("row",), self.training_rows.position
        return xr.Dataset({"y": (dims, y)}, coords)


def groups_of_run(posterior: xr.Dataset, engine: Engine, outcome: Outcome) -> Groups:
    """Return the posterior, marked with how the run went, and the sampler's statistics."""
    described = posterior.assign_attrs(
        inference_library="mtl_ppl",
        engine=engine.name,
        stop_reason=outcome.stop_reason.value,
        **{_netcdf_name(name): x for name, x in outcome.diagnostics.items()},
    )
    if outcome.sampler:
        described.attrs["sampler"] = outcome.sampler
    groups = {"posterior": described}
    if outcome.sample_stats:
        stats = {name: (_SAMPLE_DIMS, np.array(x)) for name, x in outcome.sample_stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, {dim: posterior[dim] for dim in _SAMPLE_DIMS})
    return groups


def _netcdf_name(name: str) -> str:
    """Return a diagnostic's name in lower case with underscores, which netCDF can store."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
