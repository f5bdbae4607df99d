"""The softmax kernels agree with sums over many random points, and with their own derivatives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mtl_ppl.data.alternatives import ABSENT
from mtl_ppl.data.comparisons import Rivals
from mtl_ppl.kernels import softmax, tilts
from mtl_ppl.kernels.points import two_spheres

pytestmark = pytest.mark.usefixtures("x64")
SETS, RIVALS, SIZE = 12, 4, 3


def random_sets(sd, rank=SIZE):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(1, SETS, RIVALS, SIZE)) / np.sqrt(SIZE)
    root = sd * rng.normal(size=(SETS, SIZE, rank)) / np.sqrt(rank)
    rivals = Rivals(loadings, rng.normal(size=(1, SETS, RIVALS)), None)
    return rivals, rng.normal(size=(SETS, SIZE)), root


@jax.jit
def expected(rivals, mean, cov):
    """Return each piece's value, shift and precision."""
    flat = mean.reshape(1, -1)
    values, sites = softmax.expected_log_softmax(
        rivals, np.ones(flat.shape), flat, cov.reshape(1, -1, SIZE)
    )
    return (
        values.reshape(mean.shape).sum(axis=1),
        sites.shift.reshape(mean.shape),
        sites.precision.reshape(cov.shape),
    )


@pytest.mark.parametrize("size", [2, 3, 6, 20])
def test_the_points_have_a_normals_moments(size):
    nodes, weights = two_spheres(size)
    assert_allclose(weights @ nodes, 0, atol=1e-12)
    assert_allclose(nodes.T * weights @ nodes, np.eye(size), atol=1e-12)
    assert weights @ (nodes**2).sum(axis=1) ** 2 == pytest.approx(size * (size + 2), rel=0.01)


@pytest.mark.parametrize(("sd", "rank"), [(0, SIZE), (0.3, SIZE), (1, SIZE), (1, 1)])
def test_the_value_is_the_expected_log_softmax_and_most_of_the_gap(sd, rank):
    rivals, mean, root = random_sets(sd, rank)
    points = stats.qmc.MultivariateNormalQMC(np.zeros(rank), rng=0).random(4096)
    utilities = rivals.offset[0, ..., None] + rivals.loadings[0] @ (
        mean[..., None] + root @ points.T
    )
    log_chance = -np.logaddexp(0, special.logsumexp(utilities, axis=1))
    gradient = (rivals.loadings[0] @ root).mT @ np.exp(utilities + log_chance[:, None])
    linear = gradient.mean(axis=2, keepdims=True) + gradient @ points @ points.T / len(points)
    gap = ((gradient - linear) ** 2).sum(axis=1).mean(axis=1) / 6
    values, _, precision = expected(rivals, mean, root @ root.mT)
    excess = values - log_chance.mean(axis=1)
    error = 1e-12 + 0.005 * utilities.var(axis=2).max(axis=1)
    assert (gap / 2 - error < excess).all()
    assert (excess < gap + error).all()
    assert np.isfinite(precision).all()


@pytest.mark.parametrize("margin", [1.0, 2.0, 3.0, 4.0])
def test_a_nearly_certain_choice_has_a_probability_under_one(margin):
    rivals, mean, root = random_sets(100.0)
    sds = np.linalg.norm(rivals.loadings @ root, axis=-1)
    values, _, _ = expected(rivals._replace(offset=-margin * sds), 0 * mean, root @ root.mT)
    assert (values <= 0).all()


def test_the_sites_are_the_values_derivatives():
    rivals, mean, root = random_sets(1.0)
    rng, cov, step = np.random.default_rng(1), root @ root.mT, 1e-6
    along, change = rng.normal(size=mean.shape), rng.normal(size=cov.shape)
    change += change.mT
    ahead, behind = (expected(rivals, mean + x * along, cov + x * change)[0] for x in (step, -step))
    _, shift, precision = expected(rivals, mean, cov)
    slope = shift - np.einsum("nij,nj->ni", precision, mean)
    claimed = (slope * along).sum(axis=1) - (precision * change).sum(axis=(1, 2)) / 2
    assert_allclose(claimed, (ahead - behind) / (2 * step), atol=1e-6)


@pytest.mark.slow
def test_a_set_in_pieces_has_the_value_of_the_whole():
    rivals, mean, root = random_sets(1.0)
    rivals.offset[..., -1] = ABSENT
    halves = Rivals(
        rivals.loadings.reshape(1, 2 * SETS, -1, SIZE),
        rivals.offset.reshape(1, 2 * SETS, -1),
        np.tile([[0.0, 1.0]], SETS),
    )
    whole = expected(rivals, mean, root @ root.mT)
    pieces = expected(halves, mean.repeat(2, axis=0), (root @ root.mT).repeat(2, axis=0))
    for ours, theirs in zip(pieces, whole, strict=True):
        assert_allclose(ours[::2] + ours[1::2], theirs, atol=1e-10)


@pytest.mark.parametrize("sd", [0.3, 1.0, 3.0])
def test_the_tilt_of_classes_has_the_moments_of_weighted_draws(sd):
    rng, is_chosen = np.random.default_rng(0), np.eye(4)[[0, 1, 2, 3, 0, 1]]
    mean, variance = rng.normal(size=(6, 4)), sd**2 * rng.uniform(0.5, 1.5, (6, 4))
    noise = stats.qmc.MultivariateNormalQMC(np.zeros(4), rng=0).random(1 << 15)[:, None]
    chance = (is_chosen * special.softmax(mean + np.sqrt(variance) * noise, axis=2)).sum(axis=2)
    weights = (chance / chance.sum(axis=0))[..., None]
    shift = (weights * noise).sum(axis=0)
    spread = (weights * (noise - shift) ** 2).sum(axis=0)
    tilt = tilts.softmax(is_chosen, mean, variance)
    assert_allclose(tilt.log_z.sum(axis=1), np.log(chance.mean(axis=0)), atol=0.01)
    assert_allclose(tilt.slope * np.sqrt(variance), shift, atol=0.01)
    assert_allclose(1 - tilt.curvature * variance, spread, atol=0.02)
