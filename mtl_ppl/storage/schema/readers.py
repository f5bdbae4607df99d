"""How a fit reads new data."""

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.encoding import Encoding
from mtl_ppl.data.features import FeatureMap, Linear, MappedReader, Nystrom
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.matrices import Matrix
from mtl_ppl.data.table import Reader, Terms
from mtl_ppl.storage.tables import (
    DERIVED,
    OneOf,
    Record,
    labelled,
    optional,
    plain_or,
    sequence,
)

_TERMS = Record(
    Terms,
    varying=("varying", sequence()),
    common=("common", sequence()),
    intercept="intercept",
    display_order=("display_order", sequence()),
    zero_mean=("zero_mean", sequence()),
    mapped=DERIVED,  # the terms of kernel features follow from their `FeatureMap`
)
# `formulas` finds what it has to check by the first two keys.
_EXPRESSION = Record(
    Encoding,
    Encoding.restore,
    text="expression",
    numeric="numeric_columns",
    names=("names", sequence()),
    learned=("learned", optional(labelled("transforms", "levels"))),
    term_columns=DERIVED,
    spec=DERIVED,
)
MATRIX = Record(
    Matrix,
    argument="argument",
    names=("names", sequence()),
    source=("frame_columns", optional(sequence())),
    is_sparse="is_sparse",
    advice=DERIVED,
)
READER = OneOf[Reader](
    {
        "formula": Record(
            FormulaReader,
            formula="formula",
            terms=("terms", _TERMS),
            groups=("groups", sequence()),
            features=("features", _EXPRESSION),
            bar=("bar", optional(_EXPRESSION)),
            only_in_bar=("only_in_bar", sequence()),
            offsets=("offsets", sequence(_EXPRESSION)),
            response=("response", plain_or({"expression": _EXPRESSION})),
            failures=("failures", optional(_EXPRESSION)),
            weights_column="weights_column",
            offset_column="offset_column",
            trials_column="trials_column",
            needs_offset_array="needs_offset_array",
            needs_trials_array="needs_trials_array",
        ),
        "arrays": Record(
            ArrayReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            common=("common", optional(MATRIX)),
            has_offset="has_offset",
            has_trials="has_trials",
            description=DERIVED,
        ),
        "multi-output arrays": Record(
            MultiOutputReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            outputs="outputs",
            description=DERIVED,
        ),
    }
)
_KERNEL = OneOf[Linear | Nystrom](
    {
        "linear": Record(Linear, centre="centre", scale="scale", amplitude="amplitude"),
        "rbf": Record(
            Nystrom,
            centre="centre",
            lengthscale="lengthscale",
            amplitude="amplitude",
            landmarks="landmarks",
            projection="projection",
        ),
    }
)
_FEATURE_MAP = Record(
    FeatureMap,
    source=("input_terms", _TERMS),
    kernels=("kernels", sequence(_KERNEL)),
    points="example_inputs",
    used="used_by_cluster",
)
READER.records["kernel features"] = Record(
    MappedReader, source=("inputs", READER), features=("features", _FEATURE_MAP)
)
