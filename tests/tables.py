"""Random ragged tables, and random ways of writing the same table down."""

import datetime as dt
import warnings
from typing import Any, NamedTuple

import examples
import numpy as np
import pandas as pd
import polars as pl
from hypothesis import strategies as st

NUM_TASKS = 12
START = pd.Timestamp("2024-02-20")
# Each keeps the tasks' order and spacing, so a prior in time sees the same times.
TIMES = {
    "integers": lambda g: 7 * g - 30,
    "floats": lambda g: g / 4,
    "small integers": lambda g: g.astype("uint8"),
    "nullable": lambda g: g.astype("Int16"),
    "arrow": lambda g: g.astype("int64[pyarrow]"),
    "unused levels": lambda g: pd.Categorical(g, range(-3, 20)),
    "ordered": lambda g: pd.Categorical.from_codes(g, list("zyxwvutsrqpo"), ordered=True),
    "timestamps": lambda g: START + pd.to_timedelta(g, unit="h"),
    "zoned": lambda g: START.tz_localize("Asia/Tokyo") + pd.to_timedelta(g, unit="D"),
    "dates": lambda g: g.map(lambda day: START.date() + dt.timedelta(day)),
    "durations": lambda g: pd.to_timedelta(g, unit="min"),
}
LABELS = TIMES | {
    "text": lambda g: g.map("größe <{:02d}>".format),
    "objects": lambda g: g.map("{:02d}".format).astype(object),
    "long integers": lambda g: g + 2**60,
}
# The tables hold small multiples of ¼, which all of these represent exactly.
FLOATS = ["float64", "float32", "float16", "Float64", "double[pyarrow]", object]
INTEGERS = ["int16", "Int64", "int32[pyarrow]"]


@st.composite
def tables(draw):
    """Twelve tasks, so that all tables share a compilation, with from one row to many each."""
    sizes = draw(st.lists(st.sampled_from([1, 1, 2, 3, 8, 30]), min_size=11, max_size=11))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    g = np.repeat(range(NUM_TASKS), rng.permutation([*sizes, 12]))
    x = np.round(4 * rng.normal(size=(3, len(g)))) / 4
    x[1] = draw(st.sampled_from([x[1], x[1] > 0.5, g % 3, 0 * g + 2, x[0]]))
    coef = rng.normal(1, draw(st.sampled_from([0, 0.3, 3])), (3, NUM_TASKS))[:, g]
    y = rng.normal(coef[0] + coef[1] * x[0] + coef[2] * x[1] - x[2])
    return pd.DataFrame({"y": np.round(4 * y) / 4, "x1": x[0], "x2": x[1], "z": x[2], "g": g})


class Spelling(NamedTuple):
    labels: str
    units: dict[str, tuple[float, float]]  # a factor and a shift
    dtypes: dict[str, Any]
    polars: bool
    seed: int

    def of(self, table):
        """Return the table written this way, and the position that each of its rows had."""
        written = table.assign(g=LABELS[self.labels](table["g"]))
        for name, (factor, shift) in self.units.items():
            written[name] = (factor * (table[name] + shift)).astype(self.dtypes[name])
        order = np.random.default_rng(self.seed).permutation(len(table))
        written = written.iloc[order, ::-1].set_axis(order % 3)
        # Polars would drop the order of pandas's categories.
        as_polars = self.polars and written["g"].dtype != "category"
        return pl.from_pandas(written) if as_polars else written, order

    def in_plain_units(self, y):
        factor, shift = self.units["y"]
        return y / factor - shift


def assert_spelling_does_not_matter(table, spelling, prior=None):
    written, order = spelling.of(table)
    covariates = None
    if any(prior is reader for reader in examples.COVARIATES):
        is_first = ~table["g"].duplicated().to_numpy()
        labels = pd.Series(LABELS[spelling.labels](table["g"]))[is_first]
        covariates = examples.COVARIATES[prior].loc[table["g"][is_first]].set_axis(labels)
    with warnings.catch_warnings():
        # Some tables have a varying column that is constant within tasks, on purpose.
        warnings.filterwarnings("ignore", "These varying terms are constant within every task")
        plain = examples.fit(table, prior).predict_interval(table).to_numpy()[order]
        refit = examples.fit(written, prior, covariates=covariates)
        found = spelling.in_plain_units(refit.predict_interval(written))
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(found, plain, rtol=0, atol=2e-3 * table["y"].std())


@st.composite
def spellings(draw, labels=LABELS):
    units, dtypes = {}, {}
    for name in ("y", "x1", "x2", "z"):
        dtypes[name] = draw(st.sampled_from(["float64"] * 6 + FLOATS + INTEGERS))
        units[name] = (4 if dtypes[name] in INTEGERS else 1), 0
        if dtypes[name] == "float64":
            factor = 2.0 ** draw(st.integers(-60, 60))
            units[name] = factor, draw(st.sampled_from([0, 2024, 1.7e9]))
    kind = draw(st.sampled_from(list(labels)))
    return Spelling(kind, units, dtypes, draw(st.booleans()), draw(st.integers(0, 9)))
