"""Tasks in batches, and priors that read the batches."""

import examples
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

# Tasks 12 and 13 are still to come, and the second is the only one of its batch.
BATCHES = pd.DataFrame(
    {"batch": [*["10", "02", "b"] * 4, "02", "a"], "size": np.random.default_rng(1).normal(size=14)}
)
LEVELS = ("02", "10", "a", "b")
FRAME = examples.simulate()
FIXED = {"mean": np.array([10.0, 2.0, 1.0]), "common": -2.0, "noise_sd": 2.5}
EFFECT_SD, TASK_SD = 2.0, 0.7


def by_batch(space):
    """A normal model with known variances, so that it has a closed form."""
    mean = numpyro.sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))
    shape = [len(space.levels("batch")), space.num_features]
    effect = numpyro.sample("effect", dist.Normal(0, EFFECT_SD).expand(shape).to_event(2))
    return dist.Normal(mean + effect[space.codes("batch")], TASK_SD).to_event(1)
