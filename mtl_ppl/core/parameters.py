"""What a fit keeps of the shared sites.

A default prior may build a quantity from several sites, as it builds a covariance from scales and
a shape. A fit keeps the quantity, so that it means the same if a later release changes that prior.
`Joint` evaluates the model at either kind of values.
"""

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.priors.part import Part
from mtl_ppl.support.types import Values


def parameters_of(joint: Joint, values: Values) -> Values:
    """Return the learned quantities, given every free site. Values may have an axis of draws."""
    analysis = analyse(joint)
    parameters, known = dict(values), _fixed(joint, analysis) | values
    for part in _learned_parts(joint, analysis):
        # A site whose prior the user chose is the user's own, and is kept as well.
        for name in set(part.sites) - joint.overrides.keys():
            del parameters[name]
        quantities = part.to_parameters(known)
        parameters |= {name: x for name, x in quantities.items() if name not in joint.overrides}
    return parameters


def site_values(joint: Joint, parameters: Values) -> Values:
    """Return every free site, with the likeliest hyperparameters of the learned quantities."""
    analysis = analyse(joint)
    values, known = dict(parameters), _fixed(joint, analysis) | parameters
    for part in _learned_parts(joint, analysis):
        values |= part.to_sites(known)
    return {site.name: np.asarray(values[site.name]) for site in analysis.free}


def _fixed(joint: Joint, analysis: ModelAnalysis) -> Values:
    """Return the sites that the user fixed, for which one number may stand for a whole vector."""
    return {name: np.broadcast_to(joint.overrides[name], shape) for name, shape in analysis.fixed}


def _learned_parts(joint: Joint, analysis: ModelAnalysis) -> list[Part]:
    """Return the parts that have a free site, and whose other sites are fixed by `priors=`."""
    free = {site.name for site in analysis.free}
    return [
        part
        for part, _ in analysis.parts
        if not free.isdisjoint(part.sites) and set(part.sites) <= free | joint.overrides.keys()
    ]
