"""The moves of a Dirichlet process's labels, against sums over every labelling."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from mtl_ppl.engines.sampling.regrouping import Grouping, Moves
from mtl_ppl.kernels import sticks
from mtl_ppl.kernels.reallocation import AtomPotentials, TaskFits
from mtl_ppl.posteriors.base import in_double, random_keys

pytestmark = pytest.mark.slow
CONCENTRATION, CHAINS = 1.3, 30_000
GRID = np.linspace(-7, 7, 2801)
# Five tasks' curvatures and slopes in an atom of one source. One of them has no rows.
CURVATURES, SLOPES = np.array([4.0, 9.0, 1.0, 6.0, 0.0]), np.array([4.0, 7.0, -1.0, -3.0, 0.0])
POTENTIALS = AtomPotentials(CURVATURES[:, None, None], SLOPES[:, None])


def log_prior(counts, concentration=CONCENTRATION):
    """Integrate each stick's beta distribution on its own."""
    later = np.cumsum(counts[::-1])[-2::-1]
    return (special.betaln(1 + counts[:-1], concentration + later) + np.log(concentration)).sum()


@given(st.lists(st.integers(0, 40), min_size=4, max_size=4), st.floats(0.05, 20))
def test_the_labels_probability_is_a_product_of_beta_integrals(counts, concentration):
    found = in_double(jax.jit(sticks.log_probability), np.array(counts, float), concentration)
    assert_allclose(found, log_prior(np.array(counts), concentration), atol=1e-9)


def log_likelihoods(atoms, skew, xp):
    """With a skew, the potentials only approximate these."""
    return SLOPES * atoms - CURVATURES * atoms**2 / 2 + skew * CURVATURES * xp.sin(atoms)


def exact_draws(slots, skew, rng):
    """Return every labelling, its probability, and draws of the labels and the atoms."""
    labellings = np.array(list(itertools.product(range(slots), repeat=len(SLOPES))))
    members = labellings[:, None] == np.arange(slots)[:, None]
    log_densities = members @ log_likelihoods(GRID[:, None], skew, np).T + stats.norm.logpdf(GRID)
    log_odds = special.logsumexp(log_densities, axis=2).sum(axis=1)
    chances = special.softmax(log_odds + [log_prior(own.sum(axis=1)) for own in members])
    chosen = np.sort(rng.choice(len(labellings), CHAINS, p=chances))
    atoms = [
        [rng.choice(GRID, count, p=special.softmax(own)) for own in log_densities[index]]
        for index, count in zip(*np.unique(chosen, return_counts=True), strict=True)
    ]
    return labellings, chances, labellings[chosen], np.hstack(atoms).T[:, :, None]


def p_value(labels, labellings, chances):
    slots = labellings.max() + 1
    codes = np.ravel_multi_index(labels.T, (slots,) * labels.shape[1])
    seen, expected = np.bincount(codes, minlength=len(chances)), len(labels) * chances
    bins = np.where(expected < 10, len(chances), np.arange(len(chances)))
    seen, expected = (np.bincount(bins, x)[np.unique(bins)] for x in (seen, expected))
    return stats.chisquare(seen, expected).pvalue


def moves_with(skew):
    potentials = jax.tree.map(jnp.asarray, POTENTIALS)
    return Moves(potentials, lambda x: log_likelihoods(x, skew, jnp), CONCENTRATION, not skew)


@pytest.mark.parametrize(("slots", "skew"), [(3, 0.0), (4, 0.3)])
def test_splits_and_merges_leave_the_posterior_as_it_is(slots, skew):
    rng = np.random.default_rng(0)
    labellings, chances, labels, atoms = exact_draws(slots, skew, rng)

    def moved(labels, atoms, keys):
        moves = moves_with(skew)
        fits = TaskFits.of(moves.potentials)
        step = lambda old, key: (moves.split_or_merge(key, old, fits), None)  # noqa: E731
        return jax.lax.scan(step, moves.around(labels, atoms), keys)[0].labels

    after = in_double(jax.jit(jax.vmap(moved)), labels, atoms, random_keys(rng, CHAINS, 4))
    assert p_value(after, labellings, chances) > 0.001
    was_together, is_together = (x[:, 0] == x[:, 2] for x in (labels, after))
    assert (was_together != is_together).mean() > 0.15


def test_all_the_moves_reach_the_posterior_from_one_group():
    rng = np.random.default_rng(1)
    labellings, chances, _, _ = exact_draws(3, 0.0, rng)

    def moved(keys):
        start = Grouping(jnp.zeros(len(SLOPES), int), jnp.zeros((3, 1)))
        return jax.lax.scan(lambda old, key: (moves_with(0.0).run(key, old), None), start, keys)

    after, _ = in_double(jax.jit(jax.vmap(moved)), random_keys(rng, CHAINS // 6, 4))
    assert p_value(after.labels, labellings, chances) > 0.001
