"""Two fits' shared quantities side by side, free of what is arbitrary in each.

Clusters are matched by the tasks that they hold. A basis Λ is compared as Λ Λᵀ, which no change
of its sources' signs, order or rotation alters.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.core.analysis import analyse
from mtl_ppl.data.labels import Indices
from mtl_ppl.evaluation.comparison.marginals import contrast, visible
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.results.pointwise import examine_likelihood
from mtl_ppl.support.deferred import optimize, xr

_HELD = np.array(["", "a point in a", "a point in b", "a point in both"])
_SAME_POINT = 1e-3
_TERM_DIMS = ("feature", "feature_2", "common_term")


class Side(NamedTuple):
    """A fit, its draws, and the positions in it of the tasks that are compared."""

    fit: Fit
    draws: xr.Dataset
    tasks: Indices


class SharedTable(NamedTuple):
    table: pd.DataFrame
    points: tuple[list[str], list[str]]  # the quantities that only a, or only b, holds at a point
    left_out: list[str]  # those that both have, but that cannot be matched


class _Match(NamedTuple):
    """A mixture's scope in b, and the positions of its matched clusters in each fit."""

    scope: str
    ours: Indices
    theirs: Indices


def tabulate(labels: Any, mean_a: Any, sd_a: Any, mean_b: Any, sd_b: Any) -> pd.DataFrame:
    """Return rows of the table of shared quantities."""
    sd_a, sd_b = visible(sd_a, mean_a), visible(sd_b, mean_b)
    columns = {"mean_a": mean_a, "mean_b": mean_b, **contrast(mean_a, sd_a, mean_b, sd_b)}
    # Two runs never stop at quite the same optimum, and that is no infinite shift.
    same = (sd_a == 0) & (sd_b == 0) & np.isclose(mean_a, mean_b, rtol=_SAME_POINT, atol=0)
    columns["shift"][same] = 0.0
    columns["note"] = _HELD[(sd_a == 0) + 2 * (sd_b == 0)]
    return pd.DataFrame(columns, pd.Index(labels, name="quantity"))


def compare_shared(a: Side, b: Side, population: pd.DataFrame) -> SharedTable:
    """Return the population's rows, then one for each entry of the quantities that both have."""
    matches = dict(_match_clusters(a, b, "", ""))
    ours, theirs = _moments(a), _moments(b)
    parts, left_out = [population], []
    points: tuple[list[str], list[str]] = [], []
    for name, own in ours.items():
        other = theirs.get(_name_in_b(name, matches) or "")
        if other is None or _kinds(own) != _kinds(other) or name == "common":
            continue
        pair = _paired(own, other, matches)
        if pair is None or not _is_identified(name, pair, a, b, matches):
            left_out.append(name)
            continue
        parts.append(rows := _rows(name, *pair))
        for names, note in zip(points, _HELD[1:3], strict=True):
            names += [name] * bool((rows["note"] == note).any())
    return SharedTable(pd.concat(parts), points, left_out)


def _moments(side: Side) -> dict[str, xr.DataArray]:
    """Return each quantity's mean and standard deviation, along a first axis."""
    moments = {}
    for key, mean in side.fit.shared.items():
        name, draws = str(key), side.draws[key]
        if _kinds(mean) == ("feature", "source"):
            terms = draws["feature"].values
            coords = {"draw": draws["draw"].values, "feature": terms, "feature_2": terms}
            draws = xr.DataArray(draws.values @ draws.values.mT, coords, tuple(coords))
            name, mean = f"{name}_product", draws.mean("draw")
        # Measured from the first draw, a constant's deviation is exactly 0.
        sd = (draws.values - draws.values[0]).std(axis=0)
        moments[name] = xr.concat([mean, mean.copy(data=sd)], "moment")
    return moments


def _match_clusters(a: Side, b: Side, ours: str, theirs: str) -> Iterator[tuple[str, _Match]]:
    """Yield the match of the mixtures in these scopes, and of those among their members."""
    shares = [side.fit.local.get(f"{scope}membership") for side, scope in [(a, ours), (b, theirs)]]
    if shares[0] is None or shares[1] is None:
        return
    left, right = shares[0].values[a.tasks], shares[1].values[b.tasks]
    rows, columns = optimize.linear_sum_assignment(left.T @ right, maximize=True)
    # An empty cluster has nothing to be known by.
    used = np.minimum(left.sum(axis=0)[rows], right.sum(axis=0)[columns]) >= 0.5
    yield ours, _Match(theirs, rows[used], columns[used])
    for row, column in zip(rows[used], columns[used], strict=True):
        yield from _match_clusters(a, b, f"{ours}{row}.", f"{theirs}{column}.")


def _name_in_b(name: str, matches: dict[str, _Match]) -> str | None:
    """Return a site's name in b, where a `Mixture`'s members may have changed places."""
    *members, own = name.split(".")
    scope = renamed = ""
    for member in members:
        other = member
        if member.isdigit() and (match := matches.get(scope)) is not None:
            if int(member) not in match.ours:
                return None
            other = str(match.theirs[match.ours == int(member)][0])
        scope, renamed = f"{scope}{member}.", f"{renamed}{other}."
    return renamed + own


def _kinds(values: xr.DataArray) -> tuple[str, ...]:
    """Return the dimensions without their scopes."""
    return tuple(str(dim).rpartition(".")[2] for dim in values.dims)


def _paired(
    ours: xr.DataArray, theirs: xr.DataArray, matches: dict[str, _Match]
) -> tuple[xr.DataArray, xr.DataArray] | None:
    """Return both with matching entries in the same places, or None if that cannot be done."""
    for dim, other, kind in zip(ours.dims, theirs.dims, _kinds(ours), strict=True):
        if kind in _TERM_DIMS:
            place = theirs.get_index(other).get_indexer(ours.get_index(dim))
            ours, theirs = ours.isel({dim: place >= 0}), theirs.isel({other: place[place >= 0]})
        elif kind == "cluster" and (match := matches.get(str(dim).removesuffix(kind))):
            ours = ours.assign_coords({dim: np.arange(ours.sizes[dim])}).isel({dim: match.ours})
            theirs = theirs.isel({other: match.theirs})
        elif ours.sizes[dim] != theirs.sizes[other] or (
            kind in ("cluster", "source") and ours.sizes[dim] > 1
        ):
            return None
    return ours, theirs


def _is_identified(
    name: str, pair: tuple[xr.DataArray, xr.DataArray], a: Side, b: Side, matches: dict[str, _Match]
) -> bool:
    """Whether a site surely means the same in both fits.

    A custom prior does not say which of its axes are clusters or factors. So its own sites count
    only if they are single numbers or one per term, and cannot have changed sign or place.
    """
    posterior, kinds = state_of(a.fit).posterior, _kinds(pair[0])[1:]
    if not any(state_of(side.fit).posterior.joint.prior.is_custom for side in (a, b)):
        return True
    if kinds and set(kinds) <= {*_TERM_DIMS, "cluster"}:
        return True
    draw = {str(key): values.values[0] for key, values in a.draws.items()}
    if name in examine_likelihood(posterior.joint, draw)[0]:
        return True
    terms = [state_of(side.fit).reader.terms.varying for side in (a, b)]
    by_term = pair[0].shape[1:] == (len(terms[0]),) and terms[0] == terms[1]
    relabelled = any((match.ours != match.theirs).any() for match in matches.values())
    positive = all((moments.values[0] >= 0).all() for moments in pair)
    linear = analyse(posterior.joint).names("linear") if posterior.analysis else ()
    signed = positive or name in linear
    return (by_term or not kinds) and signed and not relabelled


def _rows(name: str, ours: xr.DataArray, theirs: xr.DataArray) -> pd.DataFrame:
    places = product(*(ours.get_index(dim) for dim in ours.dims[1:]))
    labels = [f"{name}[{', '.join(map(str, place))}]" if place else name for place in places]
    rows = tabulate(labels, *ours.values.reshape(2, -1), *theirs.values.reshape(2, -1))
    if _kinds(ours)[-2:] != ("feature", "feature_2"):
        return rows
    # Of a symmetric matrix, show one triangle, less what is zero by construction.
    lower = np.broadcast_to(np.tri(ours.shape[-1], dtype=bool), ours.shape[1:]).ravel()
    return rows[lower & rows[["mean_a", "mean_b"]].to_numpy().any(axis=1)]
