"""Two fits' shared quantities side by side, without what is arbitrary in each fit.

Clusters are matched by the tasks that they hold. A basis Λ is compared as Λ Λᵀ, which does not
change with the signs, order or rotation of its sources.

The sites of a `Mixture`'s member have names such as "1.mean". The prefix "1." is called a scope.
Those of a further grouping factor have its name as their scope, as in "movie.covariance".
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.groups import prefix_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.evaluation.comparison.marginals import contrast, without_rounding
from mtl_ppl.evaluation.comparison.shared_finding import Judged, robust_summary
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.results.pointwise import trace_likelihood
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.support.deferred import optimize, xr

_POINT_IN_A = "a point in a"
_POINT_IN_B = "a point in b"
# Two runs never stop at quite the same optimum, so points this close, relatively, count as equal.
_SAME_POINT = 1e-3
_TERM_DIMS = ("feature", "feature_2", "common_term")
# Marks a dimension of a user's site that has labels, such as levels, whatever the user named it.
_LABELLED = "[labelled]"
_MOMENT = "[moment]"


class ComparedFit(NamedTuple):
    """A fit, its draws, and the positions in it of the tasks that are compared."""

    fit: Fit
    draws: xr.Dataset
    tasks: Indices


class SharedTable(NamedTuple):
    """The table of shared quantities, and the names that the verdict has to mention."""

    table: pd.DataFrame
    points_in_a: list[str]  # the quantities that a holds at a point, and b does not
    points_in_b: list[str]
    left_out: list[str]  # those that both fits have, but that cannot be matched
    judged: list[Judged]  # what the verdict compares


class _ClusterMatch(NamedTuple):
    """The positions of one mixture's matched clusters in each fit."""

    in_a: Indices
    in_b: Indices


class _MomentPair(NamedTuple):
    """One quantity in both fits, with matching entries in the same positions.

    The first axis of each array has the mean, the standard deviation and a `robust_summary`.
    """

    a: xr.DataArray
    b: xr.DataArray


# By the mixture's scope in a.
_Matches = dict[str, _ClusterMatch]


def tabulate(labels: Sequence[str], a: Estimate, b: Estimate) -> pd.DataFrame:
    """Return rows of the table of shared quantities."""
    a = a._replace(sd=without_rounding(a.sd, a.mean))
    b = b._replace(sd=without_rounding(b.sd, b.mean))
    difference = contrast(a, b)
    a_is_point, b_is_point = a.sd == 0, b.sd == 0
    both_are_points = a_is_point & b_is_point
    is_same_point = both_are_points & np.isclose(a.mean, b.mean, rtol=_SAME_POINT, atol=0)
    note = np.select(
        [both_are_points, a_is_point, b_is_point], ["a point in both", _POINT_IN_A, _POINT_IN_B], ""
    )
    columns = {
        "mean_a": a.mean,
        "mean_b": b.mean,
        "shift": np.where(is_same_point, 0.0, difference.shift),
        "sd_ratio": difference.sd_ratio,
        "note": note,
    }
    return pd.DataFrame(columns, pd.Index(labels, name="quantity"))


def compare_shared(a: ComparedFit, b: ComparedFit, population: pd.DataFrame) -> SharedTable:
    """Return the population's rows, then one for each entry of the quantities that both have."""
    matches = dict(_match_clusters(a, b, scope_a="", scope_b=""))
    moments_in_b = _moments(b)
    tables = [population]
    points_in_a, points_in_b, left_out, judged = [], [], [], []
    for name, in_a in _moments(a).items():
        name_in_b = _name_in_b(name, matches) or ""
        in_b = moments_in_b.get(name_in_b)
        # The common coefficients are among the population's rows already.
        if in_b is None or name == "common":
            continue
        is_custom = _is_custom(a, name) or _is_custom(b, name_in_b)
        is_alike = _unscoped_dims(in_a) == _unscoped_dims(in_b)
        if not (is_alike or is_custom):
            continue
        pair = _align(in_a, in_b, matches) if is_alike else None
        if pair is None or (is_custom and not _is_identified(name, pair, a, b, matches)):
            left_out.append(name)
            if is_custom and in_a.shape == in_b.shape and name in a.draws:
                norms = _norm(a.draws[name]), _norm(b.draws[name_in_b])
                judged.append(Judged([f"the size of {name}"], *map(robust_summary, norms)))
            continue
        rows, entries = _rows(name, pair)
        tables.append(rows)
        judged.append(entries)
        if (rows["note"] == _POINT_IN_A).any():
            points_in_a.append(name)
        if (rows["note"] == _POINT_IN_B).any():
            points_in_b.append(name)
    return SharedTable(
        table=pd.concat(tables),
        points_in_a=points_in_a,
        points_in_b=points_in_b,
        left_out=left_out,
        judged=judged,
    )


def joints_by_prefix(posterior: Posterior) -> dict[str, Joint]:
    """Return the model of each grouping factor, under the prefix of its sites."""
    if isinstance(posterior, GroupedPosterior):
        return dict(zip(posterior.prefixes, posterior.joints, strict=True))
    return {"": posterior.joint}


def _is_custom(compared: ComparedFit, name: str) -> bool:
    """Whether a site belongs to a grouping factor that has a custom prior."""
    joints = joints_by_prefix(state_of(compared.fit).posterior)
    return joints[max(filter(name.startswith, joints), key=len)].prior.is_custom


def _norm(draws: xr.DataArray) -> Floats:
    """Return each draw's root sum of squares, which no change of sign, order or rotation moves."""
    return np.linalg.norm(draws.values.reshape(len(draws), -1), axis=1, keepdims=True)


def _moments(compared: ComparedFit) -> dict[str, xr.DataArray]:
    """Return each quantity's mean, standard deviation and `robust_summary`, on a first axis."""
    moments, labelled = {}, state_of(compared.fit).site_axes.labels
    estimates = {str(name): shared for name, shared in compared.fit.shared.items()}
    for factor, group in compared.fit.groups.items():
        estimates |= {f"{prefix_of(factor)}{name}": own for name, own in group.shared.items()}
    for name, shared in estimates.items():
        draws, shown_as = compared.draws[name], name
        mean = shared.rename({dim: f"{dim}{_LABELLED}" for dim in shared.dims if dim in labelled})
        if _unscoped_dims(mean) == ("feature", "source"):  # a basis
            terms = mean[mean.dims[0]].values
            coords = {"draw": draws["draw"].values, "feature": terms, "feature_2": terms}
            draws = xr.DataArray(draws.values @ draws.values.mT, coords, tuple(coords))
            shown_as, mean = f"{name}_product", draws.mean("draw")
        # Measured from the first draw, a constant's deviation is exactly 0.
        sd = (draws.values - draws.values[0]).std(axis=0)
        others = [mean.copy(data=x) for x in (sd, *robust_summary(draws.values))]
        moments[shown_as] = xr.concat([mean, *others], _MOMENT)
    return moments


def _match_clusters(
    a: ComparedFit, b: ComparedFit, scope_a: str, scope_b: str
) -> Iterator[tuple[str, _ClusterMatch]]:
    """Yield the match of the mixtures in these scopes, and of any mixtures among their members."""
    membership_a = a.fit.local.get(f"{scope_a}membership")
    membership_b = b.fit.local.get(f"{scope_b}membership")
    if membership_a is None or membership_b is None:
        return
    responsibilities_a = membership_a.values[a.tasks]
    responsibilities_b = membership_b.values[b.tasks]
    overlap = responsibilities_a.T @ responsibilities_b
    in_a, in_b = optimize.linear_sum_assignment(overlap, maximize=True)
    # An empty cluster has no tasks by which to recognise it.
    sizes = np.minimum(responsibilities_a.sum(axis=0)[in_a], responsibilities_b.sum(axis=0)[in_b])
    match = _ClusterMatch(in_a=in_a[sizes >= 0.5], in_b=in_b[sizes >= 0.5])
    yield scope_a, match
    for member_a, member_b in zip(match.in_a, match.in_b, strict=True):
        yield from _match_clusters(a, b, f"{scope_a}{member_a}.", f"{scope_b}{member_b}.")


def _name_in_b(name: str, matches: _Matches) -> str | None:
    """Return a site's name in b, where a `Mixture`'s members may be in another order.

    A site of a member that has no match has no name in b.
    """
    *members, base_name = name.split(".")
    scope_a = scope_b = ""
    for member_a in members:
        member_b = member_a
        if member_a.isdigit() and (match := matches.get(scope_a)) is not None:
            if int(member_a) not in match.in_a:
                return None
            member_b = str(match.in_b[match.in_a == int(member_a)][0])
        scope_a += f"{member_a}."
        scope_b += f"{member_b}."
    return scope_b + base_name


def _unscoped_dims(values: xr.DataArray) -> tuple[str, ...]:
    """Return the dimensions without the prefix that a mixture or a clash of sizes gave them."""
    names = (str(dim).rpartition(".")[2] for dim in values.dims)
    return tuple(re.sub(r".*[\W_](cluster|source)$", r"\1", name) for name in names)


def _has_labels(dim: str) -> bool:
    return dim in _TERM_DIMS or dim.endswith(_LABELLED)


def _align(a: xr.DataArray, b: xr.DataArray, matches: _Matches) -> _MomentPair | None:
    """Put matching entries in the same positions, or return None if that cannot be done."""
    for dim_a, dim_b, kind in zip(a.dims, b.dims, _unscoped_dims(a), strict=True):
        if _has_labels(kind):
            position = b.get_index(dim_b).get_indexer(a.get_index(dim_a))
            a = a.isel({dim_a: position >= 0})
            b = b.isel({dim_b: position[position >= 0]})
        elif kind == "cluster" and (match := matches.get(str(dim_a).removesuffix(kind))):
            if (match.in_a >= a.sizes[dim_a]).any() or (match.in_b >= b.sizes[dim_b]).any():
                return None  # a user's plate of that name
            # The table's rows keep the clusters' numbers in a.
            a = a.assign_coords({dim_a: np.arange(a.sizes[dim_a])}).isel({dim_a: match.in_a})
            b = b.isel({dim_b: match.in_b})
        else:
            order_is_arbitrary = kind in ("cluster", "source") and a.sizes[dim_a] > 1
            if order_is_arbitrary or a.sizes[dim_a] != b.sizes[dim_b]:
                return None
    return _MomentPair(a, b)


def _is_identified(
    name: str, pair: _MomentPair, a: ComparedFit, b: ComparedFit, matches: _Matches
) -> bool:
    """Whether a custom prior's site surely means the same in both fits.

    A custom prior does not say which of its axes are clusters or factors. So its own sites count
    only if they are single numbers or have labels, and cannot have changed sign or position.
    """
    state_a, state_b = state_of(a.fit), state_of(b.fit)
    posterior = state_a.posterior
    dims = _unscoped_dims(pair.a)[1:]
    # A site that states such dimensions is a part's, or says that it means the same.
    stated = {dim.rpartition(".")[2] for dim in posterior.dims.get(name, dims)}
    if stated and stated <= {*_TERM_DIMS, "cluster"}:
        return True
    first_draw = {str(key): values.values[0] for key, values in a.draws.items()}
    if name in trace_likelihood(posterior.joint, first_draw).sites:
        return True
    terms = state_a.reader.terms.varying
    is_per_term = pair.a.shape[1:] == (len(terms),) and terms == state_b.reader.terms.varying
    has_labels = all(map(_has_labels, dims))
    is_relabelled = any((match.in_a != match.in_b).any() for match in matches.values())
    is_positive = all((moments.values[0] >= 0).all() for moments in pair)
    linear = analyse(posterior.joint).names("linear") if posterior.analysis else ()
    has_fixed_sign = is_positive or name in linear
    if dims[-2:] == ("feature", "feature_2"):
        # The columns of any other square matrix may be factors, which can change places.
        has_fixed_sign = all(_is_covariance_or_factor(moments.values[0]) for moments in pair)
    return (is_per_term or has_labels) and has_fixed_sign and not is_relabelled


def _is_covariance_or_factor(matrix: Floats) -> bool:
    """Whether a matrix has a positive diagonal, and is symmetric or lower triangular."""
    has_form = np.allclose(matrix, matrix.mT, atol=0) or not np.triu(matrix, 1).any()
    return bool(has_form and (np.diagonal(matrix, axis1=-2, axis2=-1) > 0).all())


def _rows(name: str, pair: _MomentPair) -> tuple[pd.DataFrame, Judged]:
    """Return a row of the table for each entry of one quantity, and what is judged of them."""
    entries = product(*(pair.a.get_index(dim) for dim in pair.a.dims[1:]))
    labels = [f"{name}[{', '.join(map(str, entry))}]" if entry else name for entry in entries]
    rows = tabulate(labels, _flattened(pair.a), _flattened(pair.b))
    shown = np.ones(len(rows), bool)
    if _unscoped_dims(pair.a)[-2:] == ("feature", "feature_2"):
        # Of a symmetric matrix, show one triangle, without the entries that are zero in both fits.
        lower = np.broadcast_to(np.tri(pair.a.shape[-1], dtype=bool), pair.a.shape[1:]).ravel()
        shown = lower & rows[["mean_a", "mean_b"]].to_numpy().any(axis=1)
    in_a, in_b = (x.values.reshape(len(x), -1)[2:, shown] for x in pair)
    return rows[shown], Judged(list(rows.index[shown]), in_a, in_b)


def _flattened(moments: xr.DataArray) -> Estimate:
    mean, sd = moments.values[:2].reshape(2, -1)
    return Estimate(mean, sd)
