"""What the likelihoods have in common whose response is its predictor plus normal noise."""

import pandas as pd

from mtl_ppl.data.columns import Floats, as_floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes, RowContext, precision_of


class NormalNoise(BaseLikelihood):
    """A real response under the identity link. A subclass says how large the noise is."""

    @property
    def has_units(self) -> bool:
        return True

    @property
    def takes_precision(self) -> bool:
        return True

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        return as_floats(y, y.name or "y", "For a response with two classes, use Bernoulli().")

    def start(self, rows: ChunkedRows) -> tuple[Floats | float, Floats]:
        return precision_of(rows.trials), rows.y

    @property
    def mean_is_predictor(self) -> bool:
        return True

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        return eta

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return predictor.quantile(probability)

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        return predictor.average(predictor.mean)
