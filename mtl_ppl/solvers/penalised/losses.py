"""The losses, per observation and unweighted. Each is zero where the fit is perfect."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats

# Where a prediction is certain and wrong, Newton's step in the log odds would be unbounded.
_LONGEST_STEP = 100


class Loss(ABC):
    negligible: float  # as a share of the loss with no terms at all
    trusted: float  # how far it pays to bring a quadratic model's gradient down

    @abstractmethod
    def value(self, y: Floats, eta: Floats) -> Floats: ...

    @abstractmethod
    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """Return the residual, which is minus the slope in `eta`, and the curvature."""


class Squared(Loss):
    negligible, trusted = 1e-15, 0.002

    def value(self, y: Floats, eta: Floats) -> Floats:
        return (y - eta) ** 2 / 2

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        return y - eta, np.ones_like(eta)


class Logistic(Loss):
    """Half the deviance of a share of successes, `y`."""

    negligible, trusted = 1e-6, 0.02

    def value(self, y: Floats, eta: Floats) -> Floats:
        y = np.clip(y, 0, 1)
        cross = np.log1p(np.exp(-np.abs(eta))) + ((eta > 0) - y) * eta
        return cross - special.entr(y) - special.entr(1 - y)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        chance = special.expit(eta)
        residual = y - chance
        return residual, np.maximum(chance * (1 - chance), np.abs(residual) / _LONGEST_STEP) + 1e-16
