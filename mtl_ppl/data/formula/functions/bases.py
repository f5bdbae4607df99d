"""Scaling, polynomials and splines, whose centres and knots are learned."""

from collections.abc import Mapping
from itertools import product

import numpy as np
from formulaic.transforms import basis_spline, natural_cubic_spline, poly
from numpy.typing import ArrayLike

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.formula.functions.base import Function, Learned, RowWise, Settings, named
from mtl_ppl.data.formula.functions.summaries import present
from mtl_ppl.data.formula.values import Basis, Numbers, Vector
from mtl_ppl.support.deferred import interpolate
from mtl_ppl.support.messages import listing, require_choice, require_whole, warn

_RECURRENCE = ("alpha", "norms2")  # formulaic's state of an orthogonal polynomial
_EXTRAPOLATIONS = ("extend", "clip", "zero", "na", "raise")


def _floats(values: ArrayLike | Vector) -> Floats:
    return np.array(values, dtype=float)


def _vector(values: ArrayLike) -> Vector:
    return tuple(np.ravel(values).tolist())


def _numbered(values: Floats, spans_intercept: bool = False, first: int = 1) -> Basis:
    return Basis(values, tuple(range(first, first + values.shape[1])), spans_intercept)


def _stacked(columns: Mapping[str, Floats], spans_intercept: bool) -> Basis:
    return Basis(np.column_stack(list(columns.values())), tuple(columns), spans_intercept)


def _learn_scale(
    x: Numbers | Basis, center: bool | Vector = True, scale: bool | Vector = True, ddof: float = 1
) -> Settings:
    values = x.values[~x.missing]
    if len(values) == 0:
        raise ValueError("Every value is NaN or missing.")
    centre = values.mean(axis=0) if center is True else _floats(center or 0)
    if scale is True:
        spread = np.sqrt(((values - centre) ** 2).sum(axis=0) / (len(values) - ddof))
    else:
        spread = _floats(scale or 1)
    if {np.size(centre), np.size(spread)} - {1, values[0].size}:
        raise ValueError("center= and scale= take one number for each column.")
    return {"center": _vector(centre), "scale": _vector(spread)}


def _learn_center(x: Numbers | Basis) -> Settings:
    return _learn_scale(x, scale=False)


def _learn_standardize(
    x: Numbers | Basis, center: bool | Vector = True, rescale: bool | Vector = True, ddof: float = 0
) -> Settings:
    return _learn_scale(x, center, rescale, ddof)


def _scale(x: Numbers | Basis, center: Vector, scale: Vector) -> Numbers | Basis:
    values = (x.values - _floats(center)) / _floats(scale)
    return Basis(values, x.fields) if isinstance(x, Basis) else Numbers(values)


def _learn_poly(x: Numbers, degree: int = 1, raw: bool = False) -> Settings:
    require_whole("degree", degree, 1)
    if raw:
        return {"degree": degree}
    if (distinct := len(np.unique(present(x)))) <= degree:
        raise ValueError(f"The degree must be less than the number of distinct values, {distinct}.")
    state: dict[str, dict[int, float]] = {}
    poly(x.values, degree, _state=state)
    recurrence = {key: _vector([row[k] for k in sorted(row)]) for key, row in state.items()}
    return {"degree": degree, **recurrence}


def _poly(
    x: Numbers, degree: int, alpha: Vector | None = None, norms2: Vector | None = None
) -> Basis:
    if alpha is None:
        return _numbered(poly(x.values, degree, raw=True), first=0)
    return _numbered(np.asarray(poly(x.values, degree, _state={"alpha": alpha, "norms2": norms2})))


def _learn_polym(*columns: Numbers, degree: int = 1, raw: bool = False) -> Settings:
    each = [_learn_poly(x, degree, raw) for x in columns]
    return {"degree": degree, **{key: tuple(one.get(key) for one in each) for key in _RECURRENCE}}


def _polym(
    *columns: Numbers,
    degree: int,
    alpha: tuple[Vector | None, ...],
    norms2: tuple[Vector | None, ...],
) -> Basis:
    """The products of the columns' polynomials, up to this total degree, in R's order."""
    bases = [
        _poly(x, degree, *state).values for x, *state in zip(columns, alpha, norms2, strict=True)
    ]
    products = {}
    for backwards in product(range(degree + 1), repeat=len(columns)):
        if 0 < sum(powers := backwards[::-1]) <= degree:
            pairs = zip(bases, powers, strict=True)
            factors = [basis[:, power - 1] for basis, power in pairs if power]
            products[".".join(map(str, powers))] = np.prod(factors, axis=0)
    return _stacked(products, spans_intercept=False)


def _knots(
    x: Numbers, count: int, inner: Vector | None, lower: float | None, upper: float | None
) -> Floats:
    """Return the two bounds, and between them the given knots or `count` at quantiles."""
    values = present(x)
    lower = values.min() if lower is None else lower
    upper = values.max() if upper is None else upper
    inside = values[(lower <= values) & (values <= upper)]
    if not (lower < upper and len(inside)):
        raise ValueError("A spline needs values that differ, between its boundary knots.")
    if inner is None:
        knots = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1])
        # Ties can put a knot on a bound, where it would give a column of zeros.
        between = np.concatenate([[lower], knots[(lower < knots) & (knots < upper)], [upper]])
        knots[knots == lower] += (between[1] - lower) / 8
        knots[knots == upper] -= (upper - between[-2]) / 8
    else:
        knots = np.sort(_floats(inner))
        if ((knots < lower) | (knots > upper)).any():
            raise ValueError(f"The knots, {listing(knots)}, must be from {lower} to {upper}.")
    return np.concatenate([[lower], knots, [upper]])


def _bounds(boundary_knots: Vector | None) -> list[float | None]:
    if boundary_knots is not None and len(boundary_knots) != 2:
        raise ValueError("Boundary.knots must be two numbers.")
    return [None, None] if boundary_knots is None else np.sort(_floats(boundary_knots)).tolist()


def _num_inner_knots(df: int | None, least: int) -> int:
    require_whole("df", least if df is None else df, least)
    return 0 if df is None else df - least


def _learn_bs(
    x: Numbers,
    df: int | None = None,
    knots: Vector | None = None,
    degree: int = 3,
    intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str | None = None,
    *,
    include_intercept: bool = False,
    boundary_knots: Vector | None = None,
) -> Settings:
    require_whole("degree", degree, 0)
    if extrapolation is not None:
        require_choice("extrapolation", extrapolation, _EXTRAPOLATIONS)
    intercept = intercept or include_intercept
    lower, upper = _bounds(boundary_knots) if boundary_knots else (lower_bound, upper_bound)
    found = _knots(x, _num_inner_knots(df, degree + intercept), knots, lower, upper)
    return {
        "knots": _vector(np.pad(found, degree, mode="edge")),
        "degree": degree,
        "intercept": intercept,
        "extrapolation": extrapolation,
    }


def _bs(
    x: Numbers, knots: Vector, degree: int, intercept: bool, extrapolation: str | None
) -> Basis:
    lower, upper = _floats(knots)[[0, -1]]
    if extrapolation is None and ((x.values < lower) | (x.values > upper)).any():
        warn(
            f"bs() is given values beyond its boundary knots, {lower:g} and {upper:g}, where its "
            "polynomials can grow fast. ns() continues in a straight line. To accept this without "
            "a warning, pass extrapolation='extend'."
        )
    columns = basis_spline(
        x.values,
        degree=degree,
        include_intercept=intercept,
        extrapolation=extrapolation or "extend",
        _state={"knots": knots, "lower_bound": lower, "upper_bound": upper},
    )
    return _stacked(columns, intercept)


def _learn_ns(
    x: Numbers,
    df: int | None = None,
    knots: Vector | None = None,
    intercept: bool = False,
    boundary_knots: Vector | None = None,
) -> Settings:
    found = _knots(x, _num_inner_knots(df, 1 + intercept), knots, *_bounds(boundary_knots))
    return {"knots": _vector(np.pad(found, 3, mode="edge")), "intercept": intercept}


def _ns(x: Numbers, knots: Vector, intercept: bool) -> Basis:
    """R's natural spline: the cubic B-splines' combinations that are straight at both bounds."""
    padded = _floats(knots)
    bounds = padded[[0, -1]]
    coefficients = np.eye(len(padded) - 4)[:, 0 if intercept else 1 :]
    curvature = interpolate.BSpline(padded, coefficients, 3)(bounds, nu=2)
    rotation, _ = np.linalg.qr(curvature.T, mode="complete")
    splines = interpolate.BSpline(padded, coefficients @ rotation[:, 2:], 3)
    inside = np.clip(x.values, *bounds)
    values = splines(inside) + (x.values - inside)[:, None] * splines(inside, nu=1)
    return _numbered(values, intercept)


def _cubic_spline(cyclic: bool) -> Function:
    """Return mgcv's cubic regression spline, whose free columns add up to 1."""

    def learn(
        x: Numbers,
        df: int | None = None,
        knots: Vector | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        constraints: str | Vector | None = None,
        *,
        extrapolation: str = "extend",
    ) -> Settings:
        require_choice("extrapolation", extrapolation, _EXTRAPOLATIONS)
        state: dict[str, ArrayLike] = {}
        arguments = df, knots, lower_bound, upper_bound, constraints
        natural_cubic_spline(
            present(x), *arguments, cyclic=cyclic, extrapolation=extrapolation, _state=state
        )
        rows = None if constraints is None else tuple(map(_vector, _floats(state["constraints"])))
        return {
            "knots": _vector(state["knots"]),
            "constraints": rows,
            "extrapolation": extrapolation,
        }

    def apply(x: Numbers, knots: Vector, constraints: Vector | None, extrapolation: str) -> Basis:
        state = {
            "knots": knots,
            "lower_bound": knots[0],
            "upper_bound": knots[-1],
            "constraints": None if constraints is None else _floats(constraints),
        }
        columns = natural_cubic_spline(
            x.values, cyclic=cyclic, extrapolation=extrapolation, _state=state
        )
        return _stacked(columns, spans_intercept=constraints is None)

    return Learned(learn, apply)


def _cbind(*columns: Basis) -> Basis:
    return _numbered(np.hstack([column.values for column in columns]))


def _row_sums(x: Basis) -> Numbers:
    return Numbers(x.values.sum(axis=1))


def _row_means(x: Basis) -> Numbers:
    return Numbers(x.values.mean(axis=1))


def _column(x: Basis, index: int, first: int) -> Numbers:
    """`x[, index]` in R, where the first is 1, and `x[:, index]` in Python."""
    width = len(x.fields)
    if index not in (range(1, width + 1) if first else range(-width, width)):
        raise ValueError(f"There is no column {index} among {width}.")
    return x.columns[index - first]


FUNCTIONS: dict[str, Function] = {
    "scale": Learned(_learn_scale, _scale),
    "center": Learned(_learn_center, _scale),
    "standardize": Learned(_learn_standardize, _scale),
    "poly": Learned(_learn_poly, _poly),
    "polym": Learned(_learn_polym, _polym),
    "bs": Learned(_learn_bs, _bs),
    "ns": Learned(_learn_ns, _ns),
    **named("cr cs", _cubic_spline(cyclic=False)),
    "cc": _cubic_spline(cyclic=True),
    "cbind": RowWise(_cbind),
    "rowSums": RowWise(_row_sums),
    "rowMeans": RowWise(_row_means),
    "[,]": RowWise(_column),
}
