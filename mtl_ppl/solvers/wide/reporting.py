"""The entries of `fit.shared` under the wide solver, in the data's units."""

import numpy as np

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.priors.parts.covariance_prior import VARIANCE_DF
from mtl_ppl.solvers.wide.adapt import OriginalFit
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.reading import MOST_DENSE_TERMS, Outline, PriorValues
from mtl_ppl.support.types import Values


def columns_by_name(joint: Joint, fitted: OriginalFit, shared: Floats) -> Values:
    """Split the shared columns into the mean, basis and common coefficients."""
    layers, units = fitted.layers, joint.units.coefficients
    num_varying = len(joint.terms.varying)
    values: Values = {}
    if layers.mean or joint.terms.common:
        mean = units.to_data(fitted.coordinates.to_standard(shared[..., 0, :]))
    if layers.mean:
        values["mean"] = mean[..., :num_varying]
    if layers.rank:
        differences = units.part(slice(num_varying)).differences()
        values["basis"] = differences.to_data(shared[..., -layers.rank :, :num_varying]).mT
    if joint.terms.common:
        values["common"] = mean[..., num_varying:]
    return values


def reported_values(
    joint: Joint, outline: Outline, values: PriorValues, fitted: OriginalFit
) -> Values:
    """Return the shared quantities that the model reports.

    With many terms, the scales and the variance per term stand beside a diagonal `covariance`, and
    with more still they take its place.
    """
    num_varying = len(joint.terms.varying)
    units = joint.units.coefficients.part(slice(num_varying))
    reported = columns_by_name(joint, fitted, fitted.shared)
    if "relevance" in outline.reported:
        reported["relevance"] = values.own * units.gain**2
    if "covariance" in outline.reported and num_varying <= MOST_DENSE_TERMS:
        reported["covariance"] = units.matrix * values.own @ units.matrix.T
    if num_varying <= MOST_NARROW:
        return reported | {
            name: x for name, x in values.scalars.items() if name in outline.reported
        }
    if fitted.layers.own is LayerPrior.VARIED:
        if "covariance" in outline.reported:
            reported["variance"] = values.own * units.gain**2
        reported["variance_df"] = np.array(VARIANCE_DF)
    return reported | values.scalars
