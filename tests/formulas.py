"""Read formulas without fitting anything."""

import json

import numpy as np
import pandas as pd

import mtl_ppl as mtl
from mtl_ppl.data.table import Given, Purpose
from mtl_ppl.data.tasks import data_of
from mtl_ppl.storage import files
from mtl_ppl.storage.manifest import Reader, Writer
from mtl_ppl.storage.schema.readers import READER


def mixed_frame(num_rows=24):
    """Return columns of every kind, with numbers that no change to a random generator can move."""
    row = np.arange(num_rows)
    x, z, e = np.sin((np.arange(3 * num_rows) + 1.0) ** 2 * 0.7).reshape(3, -1)
    return pd.DataFrame(
        {
            "y": x + e + row % 4,
            "x": 2 * x,
            "z": 3 + 2 * z,
            "k": row * 7 // 3 % 4 + 1,
            "m": np.where(row % 5 == 1, np.nan, e),
            "b": e > 0,
            "f": np.array(["b", "a", "c"])[row % 3],
            "h": np.array(["u_1", "v_22"])[row // 3 % 2],
            "o": pd.Categorical.from_codes(row // 2 % 3, ["low", "mid", "high", "never"], True),
            "t": pd.Timestamp("2020-01-30") + pd.to_timedelta(row**2, unit="D"),
            "g": row % 4,
        }
    )


def learned(formula, frame, **columns):
    """Return the reader and the training table."""
    data = data_of(mtl.Tasks.from_formula(formula, frame, **columns))
    return data.reader, data.table


def design(terms, frame):
    """Return the model matrix of some terms, in their order, with its columns' names."""
    reader, table = learned(f"~ {terms} + (0 + own | g)", frame.assign(own=1.0, g=0))
    order = list(reader.terms.display_order[:-1])
    return pd.DataFrame(table.design[:, order], columns=np.array(reader.terms.names)[order])


def features(reader, frame):
    """Return each row's design and offset, with NaN for a row that is missing."""
    table = reader.read(Given(frame), Purpose.PREDICT)
    return table.as_given(np.vstack([table.design_of().T, table.offset])).T


def through_a_file(reader):
    writer = Writer(files.VALUE_TYPES)
    manifest = json.loads(json.dumps(writer.node(READER.write(reader))))
    return READER.read(Reader(files.VALUE_TYPES, writer.arrays).value(manifest))
