"""NUTS's warm-up, jumps and length, on densities whose answers are known."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mtl_ppl as mtl
from mtl_ppl.engines.sampling import nuts
from mtl_ppl.engines.sampling.integrator import Leaf, halving_step
from mtl_ppl.engines.sampling.kernel import Kernel
from mtl_ppl.engines.sampling.metric import Metric
from mtl_ppl.engines.sampling.nuts import Summary
from mtl_ppl.optimize.stopping import StopReason


@given(st.integers(0, 1000))
def test_a_few_draws_and_gradients_give_a_normals_covariance(seed):
    rng = np.random.default_rng(seed)
    root = np.linalg.qr(rng.normal(size=(4, 4))).Q * [0.1, 0.5, 2, 10]
    full = np.block([[root, np.zeros((4, 2))], [np.zeros((2, 4)), np.diag([0.2, 5])]])
    metric = Metric.identity(6, 4)
    for _ in range(3):
        noise = rng.normal(size=(30, 6))
        unwhiten = np.column_stack([metric.unwhiten(axis, np) for axis in np.eye(6)])
        metric = metric.adapted(3 + noise @ full.T, noise @ np.linalg.solve(full, unwhiten))
    assert_allclose(np.linalg.svdvals(np.linalg.solve(root, metric.root)), 1, atol=0.05)
    assert_allclose(metric.scales, [0.2, 5], rtol=0.05)


def test_a_valid_step_is_undone_by_the_step_back_whether_or_not_it_is_halved(x64):
    def potential_energy(x):
        return x[0] ** 2 / 2 + x[0] + jnp.exp(-2 * x[0]) * x[1] ** 2 / 2

    step = partial(halving_step(potential_energy, jnp.array(True)), mass=jnp.ones(2))

    def there_and_back(position, momentum):
        leaf = Leaf(*jax.value_and_grad(potential_energy)(position))
        there = step(0.8, state=(position, momentum, 0.0, leaf))
        return there.z_grad, step(-0.8, state=there)

    positions, momenta = np.random.default_rng(0).normal(size=(2, 500, 2))
    leaves, back = jax.jit(jax.vmap(there_and_back))(positions, momenta)
    is_valid = np.asarray(leaves.is_valid & (np.abs(leaves.potential_energy) < 100))
    assert set(leaves.num_gradients[is_valid].tolist()) == {1, 4}
    assert not leaves.is_valid.all()
    assert back.z_grad.is_valid[is_valid].all()
    assert_allclose(back.z[is_valid], positions[is_valid], atol=1e-8)
    assert_allclose(back.r[is_valid], momenta[is_valid], atol=1e-8)


class Normals(NamedTuple):
    """A mixture of normals for |x₀| and x₁, so that each mode has a mirror image."""

    origin: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray

    num_shared, num_tasks, width, num_further, size = 2, 1, 0, 0, 2

    def draw(self, position, key):
        x = position + self.origin
        return jnp.array([jnp.abs(x[0]), x[1]])

    def log_density(self, position):
        each = jax.scipy.stats.norm.logpdf(self.draw(position, None), self.means, self.sds)
        return jax.nn.logsumexp(each.sum(axis=1) + jnp.log(self.weights))

    def terms(self, shared, standard_normal):
        return 0.0, self.draw(shared, None)


def explore(engine, origins, weights, means, sds):
    arrays = [np.array(x, float) for x in (weights, means, sds)]
    kernels = [Kernel(Normals(np.array(origin, float), *arrays)) for origin in origins]

    def summarise(draws):
        return Summary(draws, {"x": draws.reshape(engine.chains, -1, 2)})

    with jax.enable_x64(True):
        return engine.explore(kernels, summarise, True, np.random.default_rng(0), False)


def test_modes_are_weighed_by_their_mass_and_a_mirror_image_counts_once():
    origins, means = [[30, 0], [-30, 0], [60, 40]], [[30, 0], [60, 40]]
    draws, outcome = explore(mtl.NUTS(3, 150, 300), origins, [0.3, 0.7], means, [[1, 1], [3, 0.5]])
    assert outcome.stop_reason == StopReason.CONVERGED
    assert "jumps between 2 modes" in outcome.sampler
    is_second = draws[:, 1] > 20
    assert is_second.mean() == pytest.approx(0.7, abs=0.05)
    assert_allclose(draws[is_second].std(axis=0), [3, 0.5], rtol=0.15)


def test_a_rare_mode_is_kept_when_the_step_size_is_tuned_again(monkeypatch):
    monkeypatch.setattr(nuts, "_ATTEMPTS", (nuts._Attempt(0.8, -1.0), nuts._Attempt(0.95, 1.0)))
    means = [[30, 0], [60, 40]]
    draws, _ = explore(mtl.NUTS(2, 150, 400), means, [0.9, 0.1], means, np.ones((2, 2)))
    assert (draws[:, 1] > 20).mean() == pytest.approx(0.1, abs=0.04)


# Two modes that NUTS passes between only now and then.
SLOW = [[30, 0]], [0.5, 0.5], [[30, -2.2], [30, 2.2]], np.ones((2, 2))


def test_a_default_run_goes_on_until_it_has_mixed_and_keeps_as_many_draws():
    draws, outcome = explore(mtl.NUTS(), *SLOW)
    assert "one draw kept in" in outcome.sampler
    assert outcome.diagnostics["smallest ESS"] > 400
    assert outcome.diagnostics["largest R-hat"] < 1.05
    assert len(draws) == outcome.sample_stats["lp"].size == mtl.NUTS().num_draws == 2000
    assert draws[:, 1].std() == pytest.approx(np.hypot(2.2, 1), rel=0.05)


def test_a_number_of_draws_is_obeyed():
    _, outcome = explore(mtl.NUTS(draws=500), *SLOW)
    assert outcome.sampler == "NUTS"
    assert outcome.diagnostics["smallest ESS"] < 400
