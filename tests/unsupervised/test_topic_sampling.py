"""Topic models as NumPyro models, and under SVI and NUTS."""

import itertools

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpora import plant
from numpyro import infer
from numpyro.infer.util import log_density
from scipy import sparse, special, stats

import mtl_ppl as mtl
from mtl_ppl.optimize.fixed_point import SplitState
from mtl_ppl.support.messages import progress_bar
from mtl_ppl.unsupervised import LDA, CorrelatedTopics
from mtl_ppl.unsupervised._topics import sampling, variational
from mtl_ppl.unsupervised._topics.simplex import dirichlet_log_density, unwhiten_simplex

TINY = np.array([[4, 1, 0, 0], [0, 1, 3, 2], [2, 0, 0, 2], [0, 0, 5, 1]])
each_model = pytest.mark.parametrize("kind", [LDA, CorrelatedTopics])
pytestmark = pytest.mark.usefixtures("x64")


def corpus_and_mode(model, counts):
    matrix = sparse.csr_array(counts.astype(float))
    corpus = variational.Corpus(matrix, model.smoothing, progress_bar("", None, False))
    return corpus, *variational.find_mode(
        model._distribution, corpus, 5000, 1e-13, np.random.default_rng(0)
    )


@pytest.mark.parametrize(("prior", "assigned"), [(0.05, [0, 3]), (0.5, [0.2, 0]), (2, [9, 1])])
def test_the_simplex_keeps_its_law_in_any_coordinates(prior, assigned):
    grid, step = np.linspace(-14, 14, 701, retstep=True)
    standard_normal = np.stack(np.meshgrid(grid, grid), axis=-1)
    log_point, log_volume = unwhiten_simplex(standard_normal, prior, np.array(assigned, float))
    shape = prior + np.array(assigned) + [0.5, 0]
    mass = np.exp(dirichlet_log_density(log_point, shape) + log_volume) * step**2
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert (mass * np.exp(log_point[..., 0])).sum() == pytest.approx(shape[0] / shape.sum(), 1e-3)


@each_model
def test_the_samplers_see_the_density_of_the_numpyro_model(kind):
    """Change variables by automatic differentiation, from a position to the model's own sites."""
    model = kind(3, smoothing=0.5)
    corpus, estimate, _ = corpus_and_mode(model, TINY)
    target = sampling.TopicTarget.around(
        estimate, model._distribution, corpus.counts, model.smoothing
    )
    basis, lower = np.array([[1, -1, 0] / np.sqrt(2), [1, 1, -2] / np.sqrt(6)]), np.tril_indices(2)

    def log_gammas(standard_normal, prior, assigned):
        shape = prior + assigned
        plateau = jax.nn.log_sigmoid(1.7 * (standard_normal + 2 * jnp.sqrt(assigned))) / prior
        logs = (
            jnp.log(shape + 0.5)
            + 2 * jnp.arcsinh(standard_normal / (2 * jnp.sqrt(shape + 1)))
            + plateau
        )
        return jnp.exp(logs).sum(axis=1), shape.sum(axis=1)

    def sites(position):
        draw = target.draw(position, None)
        own = {"topics": draw["topics"]}
        totals = [log_gammas(position[:12].reshape(3, 4), 0.5, estimate.shapes - 0.5)]
        if kind is LDA:
            own |= {name: draw[name] for name in ("concentration", "proportions")}
            assigned = np.maximum(estimate.local, 0)
            totals.append(log_gammas(position[15:].reshape(4, 3), own["concentration"], assigned))
            free = [own["concentration"], own["proportions"][:, 1:]]
        else:
            own["contrast_mean"] = basis @ draw["mean"]
            own["contrast_factor"] = jnp.linalg.cholesky(basis @ draw["covariance"] @ basis.T)
            own["contrasts"] = jnp.log(draw["proportions"]) @ basis.T
            free = [own["contrast_mean"], own["contrast_factor"][lower], own["contrasts"]]
        free += [own["topics"][:, 1:], *(total for total, _ in totals)]
        return jnp.concatenate([x.ravel() for x in free]), (own, totals)

    @jax.jit
    def both(position):
        jacobian, (own, totals) = jax.jacfwd(sites, has_aux=True)(position)
        extra = sum(jax.scipy.stats.gamma.logpdf(*pair).sum() for pair in totals)
        plain = log_density(model, (TINY,), {}, own)[0]
        return target.log_density(position), plain + extra + jnp.linalg.slogdet(jacobian)[1]

    for position in np.random.default_rng(0).normal(size=(3, target.size)):
        np.testing.assert_allclose(*both(position), rtol=1e-8)


@each_model
def test_em_stops_where_its_objective_is_flat(kind):
    model = kind(3)
    counts = plant(0, documents=40, words=20, length=40, concentration=[0.5] * 3).counts
    corpus, _, ascent = corpus_and_mode(model, counts)
    (usage, shared), local, _ = ascent.state
    for name in ["usage", "local", *shared]:

        def objective(scale, name=name):
            parts = {"usage": usage, "local": local, **shared}
            change = np.random.default_rng(0).normal(size=parts[name].shape)
            parts[name] = parts[name] * (1 + scale * change)
            state = SplitState((parts.pop("usage"), parts), parts.pop("local"))
            return corpus.step(model._distribution, state).objective

        assert abs(objective(1e-5) - objective(-1e-5)) / 2e-5 < 1e-2, name
        assert objective(0.1) < objective(0)


@each_model
def test_the_model_simulates_documents_of_the_given_lengths(kind):
    simulate = infer.Predictive(kind(2, smoothing=1.0)(TINY, observed=False), num_samples=2000)
    draws = simulate(jax.random.key(0))
    assert (draws["counts"].sum(axis=-1) == TINY.sum(axis=1)).all()
    expected = TINY.sum(axis=1)[:, None] * (draws["proportions"] @ draws["topics"])
    assert np.abs((draws["counts"] - expected).mean(axis=0)).max() < 0.1
    assert np.corrcoef(expected.ravel(), draws["counts"].ravel())[0, 1] > 0.6


def test_draws_are_aligned_whatever_their_labels():
    model = CorrelatedTopics(3)
    corpus, estimate, _ = corpus_and_mode(model, plant(0, concentration=[0.3] * 3).counts[:40])
    target = sampling.TopicTarget.around(
        estimate, model._distribution, corpus.counts, model.smoothing
    )
    draw = jax.tree.map(np.asarray, jax.jit(target.draw)(np.zeros(target.size), None))
    orders = np.array(list(itertools.permutations(range(3))))
    relabelled = {
        "topics": draw["topics"][orders],
        "proportions": np.moveaxis(draw["proportions"][:, orders], 1, 0),
        "mean": draw["mean"][orders],
        "covariance": draw["covariance"][orders[:, :, None], orders[:, None]],
    }
    for name, chains in sampling._in_chains(relabelled, target, 2).items():
        np.testing.assert_array_equal(chains, np.broadcast_to(draw[name], chains.shape))


@pytest.mark.slow
@each_model
def test_nuts_matches_importance_sampling_from_the_prior(kind):
    counts, rng, size = (
        np.array([[3, 1, 0], [0, 1, 2], [2, 0, 0]]),
        np.random.default_rng(0),
        400_000,
    )
    topics = rng.dirichlet([0.3] * 3, (size, 2))
    if kind is LDA:
        logs = stats.loggamma.rvs(
            rng.exponential(1, (size, 1, 2)), size=(size, 3, 2), random_state=0
        )
        logits = logs[..., 0] - logs[..., 1]
    else:
        sd = np.sqrt(stats.invgamma(1.5, scale=0.5).rvs((size, 1), rng))
        logits = np.sqrt(2) * rng.normal(rng.normal(0, 2, (size, 1)), sd, (size, 3))
    words = special.expit(np.stack([logits, -logits], axis=-1)) @ topics
    weights = special.softmax(special.xlogy(counts, words).sum(axis=(1, 2)))

    # Such tiny data leaves the labels arbitrary, and the documents' word probabilities do not mind.
    fit = kind(2, smoothing=0.3).fit(counts, engine=mtl.NUTS(2, 500, 4000), progress=False)
    draws = fit.to_arviz().posterior
    ours = draws["proportions"].values @ draws["topics"].values
    for power in (1, 2):
        theirs = np.tensordot(weights, words**power, 1)
        np.testing.assert_allclose((ours**power).mean(axis=(0, 1)), theirs, atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "engine"), [(LDA, mtl.NUTS()), (CorrelatedTopics, mtl.SVI())])
def test_full_bayes_finds_the_planted_topics(kind, engine, recwarn):
    planted = plant(0, documents=50, words=30, length=50, concentration=[0.3] * 3)
    fit, quick = kind(3).fit(planted.counts, engine=engine), kind(3).fit(planted.counts)
    assert fit.converged
    assert all("Pareto k" in str(warning.message) for warning in recwarn)
    assert planted.distance(fit) < 0.08
    np.testing.assert_allclose(fit.topics, quick.topics, atol=0.03)
    np.testing.assert_allclose(fit.transform(planted.counts), fit.proportions, atol=0.07)
    assert len(az.summary(fit.to_arviz(), var_names=["topics"], kind="stats")) == 90
