"""Dates and durations."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from mtl_ppl.data.formula.functions.base import Function, RowWise, named
from mtl_ppl.data.formula.values import Column, Kind, Labels, Numbers, Times, as_times

_WHOLE_FIELDS = (
    "year quarter month day hour minute second day_of_week day_of_year days_in_month days seconds"
)
_LOGICAL_FIELDS = (
    "is_month_start is_month_end is_quarter_start is_quarter_end is_year_start is_year_end "
    "is_leap_year"
)
_SECONDS = {"secs": 1, "mins": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}


def comparable_times(left: Column, right: Column) -> list[pd.Index]:
    """Return both sides as dates. A side with no time zone is taken to be in the other's."""
    sides = [as_times(left).values, as_times(right).values]
    dates = [side for side in sides if isinstance(side, pd.DatetimeIndex)]
    zone = next((side.tz for side in dates if side.tz is not None), None)
    if zone is None or len(dates) < len(sides):
        return sides
    return [side.tz_localize(zone) if side.tz is None else side for side in dates]


def in_units(x: Times, units: str = "days") -> Numbers:
    """Return the length of a duration, or the time since 1970 began."""
    if units not in _SECONDS:
        raise ValueError(f"units must be one of {', '.join(_SECONDS)}, not {units!r}.")
    times = x.values
    if not isinstance(times, pd.TimedeltaIndex):
        times = _dates(x)
        times = times - pd.Timestamp(0, tz="UTC" if times.tz else None).as_unit("s")
    return Numbers(times.total_seconds().to_numpy() / _SECONDS[units])


def _field(name: str, kind: Kind = Kind.WHOLE) -> Callable[[Times], Numbers]:
    def field(x: Times) -> Numbers:
        if not hasattr(x.values, name):
            raise ValueError(f"Values of dtype {x.values.dtype} have no {name}.")
        return Numbers(np.where(x.missing, np.nan, getattr(x.values, name)), kind)

    return field


def _dates(x: Times) -> pd.DatetimeIndex:
    if isinstance(x.values, pd.TimedeltaIndex):
        raise ValueError("It needs dates, but has durations.")
    return x.values.to_timestamp() if isinstance(x.values, pd.PeriodIndex) else x.values


def _formatted(x: Times, format: str) -> Labels:
    return Labels.of(_dates(x).strftime(format))


def _day_name(x: Times) -> Labels:
    return Labels.of(_dates(x).day_name())


def _month_name(x: Times) -> Labels:
    return Labels.of(_dates(x).month_name())


def _week_day(x: Times) -> Numbers:
    """lubridate's `wday`, which is 1 on Sunday."""
    return Numbers((_field("day_of_week")(x).values + 1) % 7 + 1, Kind.WHOLE)


def _to_datetime(x: Column, format: str | None = None) -> Times:
    return as_times(x, format)


def _to_date(x: Column, format: str | None = None) -> Times:
    return Times(_dates(as_times(x, format)).normalize())


def _total_seconds(x: Times) -> Numbers:
    return in_units(x, "secs")


def _difftime(time1: Column, time2: Column, *, units: str = "days") -> Numbers:
    later, earlier = comparable_times(time1, time2)
    return in_units(Times(later - earlier), units)


def _fields(names: str, kind: Kind, *prefixes: str) -> dict[str, Function]:
    return {
        prefix + name: RowWise(_field(name, kind)) for name in names.split() for prefix in prefixes
    }


# A name without ".dt" is how a lambda spells it, as in `lambda t: t.year`.
FUNCTIONS: dict[str, Function] = {
    **named("as.POSIXct pd.to_datetime pd.Timestamp np.datetime64", RowWise(_to_datetime)),
    **named("as.Date .dt.date .dt.normalize", RowWise(_to_date)),
    **named("format strftime .dt.strftime .strftime", RowWise(_formatted)),
    **named("weekdays .dt.day_name .day_name", RowWise(_day_name)),
    **named("months .dt.month_name .month_name", RowWise(_month_name)),
    **named(".dt.total_seconds .total_seconds", RowWise(_total_seconds)),
    **_fields(_WHOLE_FIELDS, Kind.WHOLE, ".dt.", "."),
    **_fields(_LOGICAL_FIELDS, Kind.LOGICAL, ".dt.", "."),
    **_fields("year quarter month day hour minute", Kind.WHOLE, ""),
    **named(".dt.dayofweek .dayofweek .dt.weekday .weekday", RowWise(_field("day_of_week"))),
    **named(".dt.dayofyear .dayofyear yday", RowWise(_field("day_of_year"))),
    "wday": RowWise(_week_day),
    "difftime": RowWise(_difftime),
}
