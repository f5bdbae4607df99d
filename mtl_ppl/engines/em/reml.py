"""The constants that make EM's restricted objective the restricted log-likelihood of lme4."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, flatten, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.span import Span
from mtl_ppl.kernels.linalg import log_volume
from mtl_ppl.priors.sites import parameter_name
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

# A column takes no part in a relation if its share, in standard units, is below this.
_NO_PART = 1e-6


@partial(jit, static_argnames="sites")
def log_jacobian(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Array:
    """Return the log Jacobian from these linear sites to the coefficients that a fit reports.

    REML integrates the coefficients out under a density of 1, so its value depends on their units.
    EM works in standard units, and lme4 in the data's.
    """

    def in_data_units(point: Array) -> Array:
        evaluation = joint.evaluate(values, unflatten(point, sites))
        shown = evaluation.values | evaluation.reported
        shown |= {parameter_name(name): value for name, value in evaluation.reported.items()}
        return jnp.concatenate([jnp.zeros(0), *(shown[site.name].ravel() for site in sites)])

    return log_volume(jax.jacfwd(in_data_units)(flatten(values, sites)).T)


def for_collinear_terms(joint: Joint, span: Span) -> float:
    """Return what must be added to the restricted log-likelihood if the terms are collinear.

    No integral over a combination of coefficients that has no effect is finite, so it is left out.
    EM integrates at right angles to such combinations, in standard units. lme4 drops each column
    that the earlier ones make up, and integrates over the coefficients of the others.
    """
    terms = joint.terms
    without_effect = np.zeros((len(terms.names), span.relations.shape[1]))
    without_effect[span.places] = span.relations / span.scale[:, None]
    without_effect[list(terms.constant)] -= span.centre @ without_effect[span.places]
    standard = joint.units.coefficients.differences().to_standard(without_effect.T).T
    order = [place for place in terms.display_order if place not in terms.zero_mean]
    # The columns' sizes make the test of rank independent of their units.
    sized = without_effect / joint.units.coefficients.gain[:, None]
    least = _NO_PART * np.abs(sized[span.places]).max()
    dropped: list[int] = []
    for place in reversed(order):
        if np.linalg.matrix_rank(sized[[*dropped, place]], least) > len(dropped):
            dropped.append(place)
    volume = np.linalg.slogdet(standard[order].T @ standard[order]).logabsdet / 2
    return float(volume - np.linalg.slogdet(without_effect[dropped]).logabsdet)
