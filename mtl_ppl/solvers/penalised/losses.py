"""The losses, per observation and unweighted. Each is zero where the fit is perfect."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats

# Where a prediction is certain and wrong, Newton's step in the log odds would be unbounded.
_MAX_NEWTON_STEP = 100


class Loss(ABC):
    # A loss below this fraction of the loss with no terms counts as a perfect fit.
    negligible: float
    # Reducing a quadratic model's subgradient below this fraction of its first size is wasted work.
    inner_tolerance: float

    @abstractmethod
    def value(self, y: Floats, eta: Floats) -> Floats:
        """Return the loss of each response `y` at its linear predictor `eta`."""

    @abstractmethod
    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """Return the residual (minus the first derivative in `eta`) and the second derivative."""


class Squared(Loss):
    """Half the squared error."""

    negligible = 1e-15
    inner_tolerance = 0.002

    def value(self, y: Floats, eta: Floats) -> Floats:
        return (y - eta) ** 2 / 2

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        return y - eta, np.ones_like(eta)


class Logistic(Loss):
    """Half the binomial deviance, where `y` is the proportion of successes."""

    negligible = 1e-6
    inner_tolerance = 0.02

    def value(self, y: Floats, eta: Floats) -> Floats:
        y = np.clip(y, 0, 1)
        cross_entropy = np.log1p(np.exp(-np.abs(eta))) + ((eta > 0) - y) * eta
        return cross_entropy - special.entr(y) - special.entr(1 - y)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        probability = special.expit(eta)
        residual = y - probability
        return residual, np.maximum(
            probability * (1 - probability), np.abs(residual) / _MAX_NEWTON_STEP
        ) + 1e-16
