"""The training rows, which are in the data's units."""

from functools import partial

import pandas as pd

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.table import Grouping, Table
from mtl_ppl.results.training_rows import Batch, TrainingRows
from mtl_ppl.storage.tables import (
    DERIVED,
    Conversion,
    Document,
    Record,
    mapping,
    optional,
    sequence,
)


def _write_parts(parts: pd.DataFrame) -> Document:
    """Write each column as an index, which keeps its name and holds any type of label."""
    columns = [pd.Index(column, column.dtype, tupleize_cols=False) for _, column in parts.items()]
    return {"labels": parts.index, "columns": columns}


def _read_parts(section: Document) -> pd.DataFrame:
    return pd.concat([column.to_series(section["labels"]) for column in section["columns"]], axis=1)


_LABEL_PARTS = optional(Conversion(_write_parts, _read_parts))
_GROUPING = Record(
    Grouping,
    design="design",
    level="level",
    labels="labels",
    levels="ordered_labels",
    label_parts=("label_parts", _LABEL_PARTS),
)
_ALTERNATIVES = Record(
    Alternatives,
    sizes="sizes",
    offset="offset",
    rank="ranks",
    place="input_rows",
    num_classes="num_classes",
)
_TABLE = Record(
    Table,
    partial(Table, y=None),
    design="design",
    row="row",
    task="task",
    labels="labels",
    levels="ordered_labels",
    weights="weights",
    offset="offset",
    trials="trials",
    kept="is_complete",
    weight_type="weight_type",
    task_weights="task_weights",
    label_parts=("label_parts", _LABEL_PARTS),
    groups=("further_factors", mapping(_GROUPING)),
    alternatives=("alternatives", optional(_ALTERNATIVES)),
    y=DERIVED,
    whole=DERIVED,
)
ROWS = Record(
    TrainingRows,
    partial(TrainingRows, in_landmarks=True),  # for format 1, which lacks the key
    batches=("batches", sequence(Record(Batch, table=("table", _TABLE), y="response"))),
    sizes_left_out=("sizes_left_out", sequence()),
    num_changed="num_changed",
    in_landmarks="inputs_are_landmarks",
    screened=DERIVED,  # a file has it as a mask of its tasks
)
