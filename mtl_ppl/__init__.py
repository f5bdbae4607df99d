"""Bayesian multi-task learning on NumPyro and JAX.

The names exported here are the public interface. Every submodule is private.
"""

from mtl_ppl.data.tasks import Tasks
from mtl_ppl.fit import Fit
from mtl_ppl.inference.em import EM
from mtl_ppl.inference.nuts import NUTS
from mtl_ppl.inference.svi import SVI
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.model import Model
from mtl_ppl.models.independent import Independent
from mtl_ppl.models.noisy import Noisy
from mtl_ppl.models.pooled import Pooled

__version__ = "0.1.0"

__all__ = [
    "EM",
    "NUTS",
    "SVI",
    "Bernoulli",
    "Fit",
    "Gaussian",
    "Independent",
    "Model",
    "Noisy",
    "Pooled",
    "Tasks",
]
