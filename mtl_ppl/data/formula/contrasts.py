"""How a factor's levels become columns. Formulaic supplies the matrices."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from formulaic.transforms import contrasts
from scipy import sparse

_CLASSES = {
    "treatment": contrasts.TreatmentContrasts,
    "SAS": contrasts.SASContrasts,
    "sum": contrasts.SumContrasts,
    "helmert": contrasts.HelmertContrasts,
    "diff": contrasts.DiffContrasts,
    "poly": contrasts.PolyContrasts,
    "custom": contrasts.CustomContrasts,
}
SCHEMES = tuple(_CLASSES)


@dataclass(frozen=True, eq=False)
class Contrast:
    """A coding scheme. `reduced` asks for its contrasts, and otherwise each level has a dummy."""

    scheme: str = "treatment"
    options: Mapping[str, object] = field(default_factory=dict)  # of formulaic's class
    spans_intercept: bool = True  # if not, the factor is never reduced
    keeps_unused: bool = False  # whether a level that no training row has is still coded

    def matrix(self, levels: Sequence[Hashable], reduced: bool) -> sparse.csr_array:
        """Return the values of the columns, with a row for each level."""
        coder = _CLASSES[self.scheme](**self.options)
        return sparse.csr_array(coder.get_coding_matrix(list(levels), reduced, sparse=True))

    def suffixes(self, levels: Sequence[Hashable], reduced: bool) -> list[str]:
        """Return what each column adds to the factor's name, such as "[T.b]"."""
        if reduced and len(levels) == 1:
            return []
        coder = _CLASSES[self.scheme](**self.options)
        pattern = coder.get_factor_format(list(levels), reduced)
        fields = coder.get_coding_column_names(list(levels), reduced)
        return [pattern.format(name="", field=each) for each in fields]
