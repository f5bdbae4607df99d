"""Draws whose labels, signs and rotations were scrambled come back facing one way."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mtl_ppl as mtl
from mtl_ppl.binding import joint_of
from mtl_ppl.engines.sampling.rotations import fix_rotations
from mtl_ppl.posteriors.sampled.alignment import aligned
from mtl_ppl.posteriors.sampled.symmetries import SymmetryKind, run_model, symmetries_at

TASKS, FEATURES, DRAWS = 6, 4, 12
DATA = mtl.Tasks(
    np.random.default_rng(0).normal(size=(2 * TASKS, FEATURES - 1)), task=np.arange(2 * TASKS) // 2
)
ORDER, SIGNS, ROTATION = SymmetryKind.ORDER, SymmetryKind.SIGNS, SymmetryKind.ROTATION
pytestmark = pytest.mark.usefixtures("x64")


def own_clusters(space):
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    centres = numpyro.sample("centres", dist.Normal().expand([3, FEATURES]).to_event(2))
    widths = numpyro.sample("widths", dist.HalfNormal().expand([3]).to_event(1))
    numpyro.deterministic("lengths", jnp.linalg.norm(centres, axis=1))
    each = dist.Normal(centres, widths[:, None]).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(shares), each)


def own_factors(distribution):
    def prior(space):
        loadings = numpyro.sample("loadings", dist.Normal().expand([2, FEATURES]).to_event(2))
        with space.plate:
            traits = numpyro.sample("traits", distribution.expand([2]).to_event(1))
        return dist.Normal(traits @ loadings, 0.1).to_event(1)

    return prior


def a_draw(prior, priors=None):
    """Return the joint, and a draw from the prior of its sites, memberships and sources."""
    joint = joint_of(mtl.Model(prior, mtl.Gaussian(), priors), DATA, None)
    rng = np.random.default_rng(0)

    def sample(site):
        return site["fn"].sample(
            jax.random.key(rng.integers(2**31)), site["kwargs"]["sample_shape"]
        )

    @jax.jit
    def draw(joint):
        traced = joint.trace_with(sample)
        return {
            name: own["value"] for name, own in traced.latent(False).items()
        } | traced.per_task()

    sources = rng.normal(size=(TASKS, 2))
    return joint, jax.tree.map(np.asarray, draw(joint)) | {"sources": sources}


def around(point, rng):
    """Return copies of a draw, each a little different."""
    return {n: x * rng.uniform(0.99, 1, (DRAWS, *[1] * x.ndim)) for n, x in point.items()}


@pytest.mark.parametrize(
    ("prior", "priors", "kinds"),
    [
        (mtl.Clusters(3), None, {ORDER}),
        (mtl.Clusters(2, tied=True), None, {ORDER}),
        (mtl.Clusters(2), {"weights": [0.3, 0.7]}, set()),
        (mtl.Clusters(2), {"weights": dist.Dirichlet(np.array([1.0, 5.0]))}, set()),
        (mtl.Duplicated(truncation=3), None, {ORDER}),
        (mtl.Mixture([mtl.Noisy("isotropic")] * 2), None, {ORDER}),
        (mtl.Mixture([mtl.Noisy("isotropic"), mtl.Pooled()]), None, set()),
        (mtl.Subspace(2), None, {ROTATION}),
        (mtl.Evolving(2), None, {ROTATION}),
        (mtl.SparseSources(2), None, {ORDER, SIGNS}),
        (mtl.SparseBasis(2), None, {ORDER, SIGNS}),
        (own_clusters, None, {ORDER}),
        (own_factors(dist.Normal()), None, {ROTATION}),
        (own_factors(dist.Laplace()), None, {ORDER, SIGNS}),
        (own_factors(dist.Exponential()), None, {ORDER}),
    ],
    # A set prints in an order that differs between processes, and so between pytest's workers.
    ids=lambda x: "kinds" if isinstance(x, set) else getattr(x, "__name__", None) or str(x)[:30],
)
def test_each_prior_has_the_symmetries_that_theory_gives_it(prior, priors, kinds):
    assert {symmetry.kind for symmetry in symmetries_at(*a_draw(prior, priors))} == kinds


def test_relabelled_clusters_come_back_with_all_their_sites():
    joint, point = a_draw(own_clusters)
    rng = np.random.default_rng(1)
    point["membership"] = rng.dirichlet(np.full(3, 0.3), TASKS)
    straight = {name: np.repeat(x[None], DRAWS, axis=0) for name, x in point.items()}
    straight["centres"] = around(point, rng)["centres"]
    orders, each = rng.permuted(np.tile(range(3), (DRAWS, 1)), axis=1), np.arange(DRAWS)[:, None]
    scrambled = straight | {n: straight[n][each, orders] for n in ("shares", "centres", "widths")}
    scrambled["membership"] = straight["membership"].mT[each, orders].mT

    result = aligned(joint, scrambled, point)
    for name in ("shares", "centres", "widths", "membership"):
        assert_allclose(result[name], straight[name])
    assert_allclose(result["lengths"], np.linalg.norm(straight["centres"], axis=2))


@pytest.mark.parametrize("prior", [mtl.Subspace(2), mtl.SparseSources(2)], ids=str)
def test_rotated_factors_come_back_with_their_sources(prior):
    (joint, point), rng = a_draw(prior), np.random.default_rng(1)
    straight = around(point, rng)
    turns = stats.ortho_group.rvs(2, DRAWS, random_state=rng)
    if isinstance(prior, mtl.SparseSources):
        turns = np.eye(2)[rng.permuted(np.tile([0, 1], (DRAWS, 1)), axis=1)]
        turns *= rng.choice([-1, 1], (DRAWS, 1, 2))
    scrambled = straight | {name: straight[name] @ turns for name in ("basis_std", "sources")}

    result = aligned(joint, scrambled, point)
    for name in ("basis_std", "sources"):
        assert_allclose(result[name], straight[name])
    first = {name: straight[name][0] for name in run_model(joint, point).names.latent}
    assert_allclose(result["basis"][0], run_model(joint, first).variables["basis"])


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (4, 3)])
def test_fixing_a_rotation_keeps_the_distribution_of_what_is_invariant(rows, columns):
    """Weighted by the Jacobian, normal draws in the slice have the Wishart's moments."""
    rng, places = np.random.default_rng(0), np.arange(rows * columns).reshape(rows, columns)
    axes, jacobian = fix_rotations([places], rng.normal(size=places.size))
    assert axes.shape[1] == places.size - columns * (columns - 1) // 2
    points = rng.normal(size=(200_000, axes.shape[1])) @ axes.T
    weights = np.exp(jax.vmap(jacobian.log_jacobian)(points))
    products = points[:, places] @ points[:, places].mT
    mean = np.average(products, axis=0, weights=weights)
    assert_allclose(mean, columns * np.eye(rows), atol=0.08)
    variance = np.average((products - mean) ** 2, axis=0, weights=weights)
    assert_allclose(variance, columns * (1 + np.eye(rows)), rtol=0.1)
