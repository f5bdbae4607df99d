"""How a fit reads new data."""

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.classes import ClassReader
from mtl_ppl.data.features import FeatureMap, Linear, MappedReader, Nystrom
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.formula.design import Block, Design, Part
from mtl_ppl.data.formula.expressions import Call, Constant, Expression, Input
from mtl_ppl.data.formula.reader import FurtherFactor
from mtl_ppl.data.formula.values import Kind
from mtl_ppl.data.formula.variables import Variable
from mtl_ppl.data.matrices import Matrix
from mtl_ppl.data.table import Reader, Terms
from mtl_ppl.data.weights import WeightedReader
from mtl_ppl.storage.tables import (
    DERIVED,
    Conversion,
    OneOf,
    Record,
    choice,
    optional,
    sequence,
)

# A further factor's terms are written as the task's are.
_NAMED_TERMS = Conversion(
    lambda pair: {"name": pair[0], "terms": _TERMS.write(pair[1])},
    lambda section: (section["name"], _TERMS.read(section["terms"])),
)
_TERMS: Record[Terms] = Record(
    Terms,
    varying=("varying", sequence()),
    common=("common", sequence()),
    intercept="intercept",
    display_order=("display_order", sequence()),
    zero_mean=("zero_mean", sequence()),
    indicators=("indicators", sequence(sequence())),
    bars=("bars", sequence(sequence())),
    groups=("further_factors", sequence(_NAMED_TERMS)),
    are_pooled="only_pooled",
    of_each_class=DERIVED,  # by the `ClassReader`
    mapped=DERIVED,  # the terms of kernel features follow from their `FeatureMap`
)
_KINDS = {"real": Kind.REAL, "whole": Kind.WHOLE, "logical": Kind.LOGICAL, "other": Kind.OTHER}
# An expression is data. Its functions are names in the table that typed formulas use.
_EXPRESSION = OneOf[Expression](
    {
        "column": Record(
            Input,
            name="name",
            kind=("holds", optional(choice(_KINDS))),
            order=("ordered_categories", optional(sequence())),
        ),
        "constant": Record(Constant, value="value"),
    }
)
_EXPRESSION.records["call"] = Record(
    Call,
    function="function",
    arguments=("arguments", sequence(_EXPRESSION)),
    keywords=("keywords", sequence()),
)
_VARIABLE = Record(
    Variable,
    name="name",
    expression=("expression", _EXPRESSION),
    levels=("levels", optional(sequence())),
    optional=("optional_columns", sequence()),
    gives_missing="gives_missing",
)
_BLOCK = Record(
    Block,
    parts=("parts", sequence(Record(Part, variable="variable", reduced="reduced"))),
    places=("columns", sequence()),
)
_DESIGN = Record(
    Design, variables=("variables", sequence(_VARIABLE)), blocks=("blocks", sequence(_BLOCK))
)
_FURTHER_FACTOR = Record(FurtherFactor, columns=("groups", sequence()), design=("design", _DESIGN))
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
            task_columns=("groups", sequence()),
            design=("design", _DESIGN),
            offsets=("offsets", sequence(_VARIABLE)),
            response=("response", optional(_VARIABLE)),
            failures=("failures", optional(_VARIABLE)),
            weights_column="weights_column",
            offset_column="offset_column",
            trials_column="trials_column",
            needs_offset_array="needs_offset_array",
            needs_trials_array="needs_trials_array",
            further=("further_factors", sequence(_FURTHER_FACTOR)),
            choice_column="choice_set_column",
            needs_choice_array="needs_choice_set_array",
            inputs=DERIVED,  # it holds training rows, and a loaded fit does without it
        ),
        "arrays": Record(
            ArrayReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            common=("common", optional(MATRIX)),
            has_offset="has_offset",
            has_trials="has_trials",
            has_choice_sets="has_choice_sets",
            inputs=DERIVED,
            description=DERIVED,
        ),
        "multi-output arrays": Record(
            MultiOutputReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            outputs="outputs",
            inputs=DERIVED,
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
READER.records["classes"] = Record(
    ClassReader, source=("rows", READER), classes=("classes", sequence()), rank="ranks"
)
READER.records["weighted"] = Record(
    WeightedReader, source=("rows", READER), weight_type="weight_type", column="column"
)
