"""Read long data, in which each row is one alternative of a choice, as a table of choices."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import Design, as_floats, holds_numbers
from mtl_ppl.data.labels import Indices, code_labels
from mtl_ppl.data.row_checks import missing_values
from mtl_ppl.data.table import Mask, Purpose, Table
from mtl_ppl.support.messages import counted, listing

_WORDS = {"no": False, "yes": True, "false": False, "true": True, "0": False, "1": True}


def code_sets(columns: Mapping[str, pd.Series]) -> Indices:
    """Return a number for each row's set, given the task's columns and then that of the sets."""
    codes = np.zeros(len(next(iter(columns.values()))), dtype=np.intp)
    for name, column in columns.items():
        if count := int(missing_values(column, name).sum()):
            raise ValueError(
                f"{name!r} is missing in {counted(count, 'row')}, so there is no telling which "
                "choice each belongs to, and to drop it would leave that choice an alternative "
                "short. Fill it in, or drop all the rows of those choices."
            )
        own, labels = code_labels([column])
        codes = pd.factorize(codes * len(labels) + own)[0]
    return codes


def as_choices(rows: Table, sets: Indices, labels: pd.Series, purpose: Purpose) -> Table:
    """Return a table with an observation for each set, given one with a row for each alternative.

    `sets` and `labels` have the code and the `choice_set` of every row that was given.
    """
    if rows.groups:
        raise ValueError(
            f"Choices can have only one grouping factor, but these also have {listing(rows.groups)}"
            ". Make it a term, as in chosen ~ price + brand + (price | person)."
        )
    if rows.trials is not None:
        raise ValueError("A choice has no trials. If it was made several times, give it a weight.")
    _, first, own_set = np.unique(sets[rows.kept], return_index=True, return_inverse=True)
    if purpose is Purpose.FIT and len(first) == len(own_set):
        raise ValueError(
            "Every choice set has one row, so nothing was chosen among alternatives. The rows of "
            "one choice must have the same task and the same value of choice_set."
        )
    # An observation stands at its chosen row, or else at its first.
    leading = np.sort(first)
    if rows.y is not None:
        is_chosen = _is_chosen(rows.y)
        names = pd.DataFrame(
            {"task": rows.labels[rows.task[first]], "set": labels[rows.kept].iloc[first].array}
        )
        _require_one_each(np.bincount(own_set, is_chosen, len(first)), names)
        leading = np.flatnonzero(is_chosen)
    observation = np.argsort(own_set[leading])[own_set]
    order, sizes = np.argsort(observation, kind="stable"), np.bincount(observation)
    place, design = np.flatnonzero(rows.kept), rows.design[order]
    kept = np.zeros_like(rows.kept)
    kept[place[leading]] = True
    alternatives = Alternatives(sizes, rows.offset[order], _ranks(design), place[order])
    chosen = np.argsort(order)[leading] - alternatives.starts
    return replace(
        rows,
        design=design,
        task=rows.task[leading],
        y=None if rows.y is None else pd.Series(chosen, name=rows.y.name),
        weights=rows.weights[leading],
        offset=np.zeros(len(leading)),
        kept=kept,
        alternatives=alternatives,
    )


def _is_chosen(y: pd.Series) -> Mask:
    codes, distinct = pd.factorize(y)
    values = pd.Series(distinct.tolist())
    if holds_numbers(values):
        marks = [{0: False, 1: True}.get(x) for x in as_floats(values, "y").tolist()]
    else:
        marks = [_WORDS.get(str(x).strip().lower()) for x in values]
    if None in marks:
        raise ValueError(
            f"With choice_set=, the response must say of each row whether it was chosen: True or "
            f"False, 1 or 0, or 'yes' or 'no'. But {y.name or 'y'!r} holds {listing(values)}. If "
            "it names the chosen alternative, compare it with the row's own, as in "
            "I(bought == brand) ~ price + (price | person)."
        )
    return np.array(marks, dtype=bool)[codes]


def _require_one_each(counts: np.ndarray, names: pd.DataFrame) -> None:
    faults = {
        "no chosen row": (
            counts == 0,
            "If choosing nothing was an option, give every set a row for it, with a column that "
            "is 1 there and its other attributes at 0.",
        ),
        "several chosen rows": (
            counts > 1,
            "Check that choice_set tells a task's choices apart, and that no row is repeated.",
        ),
    }
    for fault, (is_faulty, advice) in faults.items():
        if is_faulty.any():
            example = names[is_faulty].head(1)
            raise ValueError(
                f"A choice set needs exactly one chosen row, but there is {fault} in "
                f"{counted(int(is_faulty.sum()), 'set')}, such as set {listing(example['set'])} of "
                f"task {listing(example['task'])}. {advice}"
            )


def _ranks(design: Design) -> Indices:
    """Return each row's rank by its values, which does not depend on the columns' units."""
    if isinstance(design, np.ndarray):
        keys = design.T[::-1]
    else:
        keys = (design @ np.random.default_rng(0).random(design.shape[1]))[None]
    order = np.lexsort(keys)
    ranks = np.zeros(len(order), dtype=np.intp)
    ranks[order[1:]] = np.diff(keys[:, order]).any(axis=0).cumsum()
    return ranks
