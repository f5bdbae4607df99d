"""`numpyro.param`, and networks of Flax and Equinox, in a prior."""

import examples
import flax.linen as nn
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import saved
from custom_priors import PLACES, spread, wide_mean
from equinox.nn import Linear
from flax import nnx
from numpy.testing import assert_allclose
from numpyro.contrib import module

import mtl_ppl as mtl

FRAME, ML = examples.simulate(), mtl.EM(hyperprior=False)


def by_parameters(space):
    sd = numpyro.param("sd", space.scale, constraint=dist.constraints.positive)
    return dist.Normal(numpyro.param("centre", space.location), sd).to_event(1)


def test_parameters_reach_their_maximum_likelihood():
    ours = examples.fit(FRAME, by_parameters, priors={"noise_sd": 2.4, "common": [-2.0]})
    theirs = examples.fit(
        FRAME,
        lambda space: dist.Normal(wide_mean(space), spread(space)).to_event(1),
        engine=ML,
        priors={"noise_sd": 2.4, "common": [-2.0]},
    )
    assert ours.history[-1] == pytest.approx(theirs.log_evidence, abs=1e-6)
    assert_allclose(ours.shared["sd"], theirs.shared["spread"], rtol=1e-3)
    assert_allclose(ours.shared["centre"], theirs.shared["mean"], rtol=1e-3)


@pytest.mark.slow
@examples.each("engine", examples.ENGINES[1:])
def test_samplers_hold_parameters_at_ems_estimate(engine):
    em, sampled = (examples.fit(FRAME, by_parameters, engine=x) for x in (None, engine))
    draws = sampled.draws(50)
    assert_allclose(draws["sd"], np.tile(em.shared["sd"], (50, 1)), rtol=1e-9)
    assert draws["noise_sd"].std() > 0.05


def with_network(name):
    """Return a prior whose mean is linear in a covariate, by way of a network."""

    def layer(space):
        match name:
            case "flax":
                return module.flax_module("net", nn.Dense(3), input_shape=(1,))
            case "nnx":
                return module.nnx_module("net", nnx.Linear(1, 3, rngs=nnx.Rngs(0)))
            case "equinox":
                return jax.vmap(module.eqx_module("net", Linear(1, 3, key=jax.random.key(0))))
            case "equinox with a prior":
                network = Linear(1, 3, key=jax.random.key(0))
                return jax.vmap(module.random_eqx_module("net", network, dist.Normal()))
            case "flax with a prior":
                return module.random_flax_module(
                    "net", nn.Dense(3), dist.Normal(), input_shape=(1,)
                )
        shapes = {"kernel": (1, 3), "bias": (3,)}
        kernel, bias = (
            numpyro.sample(key, dist.Normal().expand(shape).to_event())
            for key, shape in shapes.items()
        )
        return lambda x: x @ kernel + bias

    def prior(space):
        with numpyro.handlers.scope(prefix="mean"):
            network = layer(space)
        return space.from_standard(dist.Normal(network(space.covariates), 0.3).to_event(1))

    return prior


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["flax", "nnx", "equinox", "flax with a prior", "equinox with a prior"]
)
def test_a_linear_network_is_a_regression(name):
    engine, prior = mtl.EM(hyperprior=name.endswith("prior")), with_network(name)
    ours, theirs = (
        examples.fit(FRAME, x, engine=engine, covariates=PLACES)
        for x in (prior, with_network("by hand"))
    )
    assert ours.history[-1] == pytest.approx(theirs.history[-1], abs=1e-5)
    assert len(ours.shared) == len(theirs.shared)
    new = FRAME[:6].assign(g=20)
    assert_allclose(*(x.predict(new, new_tasks="prior") for x in (ours, theirs)), rtol=1e-3)
    saved.assert_survives(ours, new, passed={"prior": prior})
