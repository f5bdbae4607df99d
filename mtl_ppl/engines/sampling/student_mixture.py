"""A mixture of multivariate t distributions, and its fit to weighted draws.

Its components together follow skew and funnels, whichever way the axes are turned. It is NumPy and
its updates have closed forms, so nothing is compiled.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats

# The log of a scale often has an exponential tail, and importance sampling needs a heavier one.
DEGREES_OF_FREEDOM = 5


class StudentMixture(NamedTuple):
    """Equally likely components, each of which is location + scale_tril · (a standard t).

    With equal shares, draws are a continuous function of the parameters, so rounding in the data
    cannot send a fit another way.
    """

    location: Float[np.ndarray, "components size"]
    scale_tril: Float[np.ndarray, "components size size"]

    def widened(self, factor: float) -> "StudentMixture":
        return self._replace(scale_tril=factor * self.scale_tril)

    def sample(self, number: int, rng: np.random.Generator) -> Float[np.ndarray, "draws size"]:
        """Draw from the components in turn. `number` is a multiple of theirs."""
        num_components, size = self.location.shape
        shape = num_components, number // num_components
        precision = rng.chisquare(DEGREES_OF_FREEDOM, (*shape, 1)) / DEGREES_OF_FREEDOM
        standard = rng.standard_normal((*shape, size)) / np.sqrt(precision)
        draws = self.location[:, None] + standard @ self.scale_tril.swapaxes(1, 2)
        return draws.swapaxes(0, 1).reshape(number, size)

    def log_density(self, draws: Float[np.ndarray, "draws size"]) -> Floats:
        each = self._log_densities(self._squared_distances(draws))
        return np.logaddexp.reduce(each, axis=0) - np.log(len(each))

    def em_step(self, draws: Float[np.ndarray, "draws size"], counts: Floats) -> "StudentMixture":
        """Return the mixture after one step of EM (Peel and McLachlan 2000).

        `counts` says how many observations each draw is worth. A component that followed a few
        heavy draws would collapse onto them. So its location is drawn toward the old one, and its
        scale matrix toward the identity, as if by more observations the more entries each has.
        """
        size = draws.shape[1]
        distances = self._squared_distances(draws)
        responsibilities = counts * special.softmax(self._log_densities(distances), axis=0)
        weights = responsibilities * (DEGREES_OF_FREEDOM + size) / (DEGREES_OF_FREEDOM + distances)
        location = (weights @ draws + size * self.location) / (weights.sum(axis=1)[:, None] + size)
        deviations = draws - location[:, None]
        scatter = (weights[..., None] * deviations).swapaxes(1, 2) @ deviations
        prior_count = size**2 / 4
        total = responsibilities.sum(axis=1)[:, None, None] + prior_count
        scale = (scatter + prior_count * np.eye(size)) / total
        return StudentMixture(location, np.linalg.cholesky(scale))

    def _squared_distances(self, draws: Floats) -> Float[np.ndarray, "components draws"]:
        standard = (draws - self.location[:, None]) @ np.linalg.inv(self.scale_tril).swapaxes(1, 2)
        return np.einsum("cnd,cnd->cn", standard, standard)

    def _log_densities(self, distances: Floats) -> Float[np.ndarray, "components draws"]:
        """Return each component's log density at these squared Mahalanobis distances."""
        size = self.location.shape[1]
        power = (DEGREES_OF_FREEDOM + size) / 2
        constant = special.gammaln(power) - special.gammaln(DEGREES_OF_FREEDOM / 2)
        constant -= size / 2 * np.log(np.pi * DEGREES_OF_FREEDOM)
        log_det = np.log(np.diagonal(self.scale_tril, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        return constant - log_det - power * np.log1p(distances / DEGREES_OF_FREEDOM)
