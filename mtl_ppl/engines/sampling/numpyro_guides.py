"""A user's NumPyro guide, of the whitened posterior or of the plain `model(tasks)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import Partial
from numpyro import handlers, infer
from numpyro.infer.autoguide import AutoGuide

from mtl_ppl.core.analysis import analyse, flatten
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.sampling.guides import NUM_WEIGHTS, Guide, Parameters
from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.priors.base import Values

_NUM_PROBES = 32


def adopt(guide: Callable, problem: GramProblem, target: Target, rng: np.random.Generator) -> Guide:
    """Return the user's guide, whether that is one already or makes one from a model."""
    model, tasks = problem.call
    with handlers.block(), handlers.seed(rng_seed=0):
        if not isinstance(guide, AutoGuide) and isinstance(guide(tasks), AutoGuide):
            whitened = partial(_whitened_model, target)
            return _OfWhitened(whitened, guide(whitened), (), target, rng)
    if (target.joint.prior, target.joint.truncations) != (
        problem.joint.prior,
        problem.joint.truncations,
    ):
        raise ValueError(
            f"These tasks need more components than {problem.joint.prior} starts with, and the "
            "guide is made for that many. Raise the truncation, or pass the guide's class."
        )
    size = len(target.origin)
    plain = target._replace(origin=np.zeros(size), root=np.eye(size), gauge=None, typical=None)
    return _OfPlain(model, guide, (tasks,), plain, rng)


def _whitened_model(target: Target) -> None:
    position = numpyro.sample("position", dist.Normal().expand([target.size]).to_event(1))
    numpyro.factor("posterior", _log_density(target, position) - standard_log_density(position))


_log_density = jax.jit(Target.log_density)


class _Adopted(Guide):
    target: Target

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        args: tuple,
        target: Target,
        rng: np.random.Generator,
    ) -> None:
        self._guide, self._args, self.target = guide, args, target
        self._key = random_keys(rng)
        # NumPyro finds the parameters and their constraints. Its optimiser is never stepped.
        svi = infer.SVI(model, guide, numpyro.optim.SGD(0.0), infer.Trace_ELBO())
        state = svi.init(random_keys(rng), *args)
        self._constrain = svi.constrain_fn
        self.start = Parameters(svi.optim.get_params(state.optim_state), None)
        self.loss = Partial(
            lambda shared, local, index, key: svi.loss.loss(
                key, self._constrain(shared), model, guide, *args
            )
        )
        self._sites = jax.jit(self._draw, static_argnames="number")

    def _draw(self, shared: Any, key: Array, number: int) -> Values:
        params = self._constrain(shared)
        if isinstance(self._guide, AutoGuide):
            return self._guide.sample_posterior(key, params, *self._args, sample_shape=(number,))
        return infer.Predictive(self._guide, params=params, num_samples=number)(key, *self._args)

    def moments(self, parameters: Parameters) -> list[tuple[Floats, Floats]]:
        # With the same random numbers each time, only the guide's own movement shows.
        positions = self.positions(parameters, _NUM_PROBES, np.random.default_rng(self._key))
        groups = np.split(positions, [self.target.num_shared], axis=1)
        return [(own.mean(axis=0), own.std(axis=0)) for own in groups]

    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats | None:
        def weigh(shared: Any, keys: Array) -> Array:
            return jax.lax.map(lambda key: -self.loss(shared, None, 0, key), keys)

        weights = np.asarray(jax.jit(weigh)(parameters.shared, random_keys(rng, NUM_WEIGHTS)))
        return weights if np.ptp(weights) != 0 else None  # a guide that is fitted as a point


class _OfWhitened(_Adopted):
    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        return np.asarray(self._sites(parameters.shared, random_keys(rng), number)["position"])


class _OfPlain(_Adopted):
    """The guide gives the shared sites, and the tasks are drawn given those, as `adapt` does."""

    def _draw(self, shared: Any, key: Array, number: int) -> Values:
        joint, sites = self.target.joint, super()._draw(shared, key, number)
        free = analyse(joint).free
        if missing := [site.name for site in free if site.name not in sites]:
            raise ValueError(f"The guide must sample every latent site, but leaves out {missing}.")

        def to_vector(values: Values, _: Array) -> Array:
            return flatten(joint.evaluate(values).unconstrained, free)

        values = {site.name: sites[site.name] for site in free}
        return {"shared": jax.vmap(to_vector)(values, jnp.arange(number))}

    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        shared = self._sites(parameters.shared, random_keys(rng), number)["shared"]
        return np.hstack(
            [shared, rng.standard_normal((number, self.target.size - shared.shape[1]))]
        )
