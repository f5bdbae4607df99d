"""Topic models under EM: what they recover, their bound, and the counts that people really have."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from corpora import plant
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats
from sklearn.decomposition import LatentDirichletAllocation

import mtl_ppl as mtl
from mtl_ppl.unsupervised import LDA, CorrelatedTopics

SMALL = plant(0, documents=60, words=25, length=40, concentration=[0.3] * 3)
WORDS = ["km/h", "größe", "a b", "topic", "<b>", *(f"w{i}" for i in range(20))]
each_model = pytest.mark.parametrize("kind", [LDA, CorrelatedTopics])


def centred_correlations(covariance):
    centring = np.eye(len(covariance)) - 1 / len(covariance)
    centred = centring @ covariance @ centring
    return centred / np.sqrt(np.outer(np.diag(centred), np.diag(centred)))


@pytest.mark.parametrize("seed", range(3))
def test_lda_recovers_planted_topics(seed):
    concentration = np.array([0.6, 0.4, 0.3, 0.2, 0.1])
    planted = plant(seed, documents=600, words=200, length=150, concentration=concentration)
    fit = LDA(5).fit(planted.counts)
    order = planted.order_in(fit)
    assert planted.distance(fit) < 0.08
    assert np.abs(fit.proportions.to_numpy()[:, order] - planted.proportions).mean() < 0.03
    np.testing.assert_allclose(fit.shared["concentration"][order], concentration, rtol=0.3)
    assert order.tolist() == [0, 1, 2, 3, 4]


def test_small_topics_are_found_among_large_ones():
    planted = plant(0, 1500, 1000, 100, concentration=np.geomspace(0.03, 0.3, 12))
    assert planted.distance(LDA(12).fit(planted.counts, progress=False)) < 0.25


@pytest.mark.parametrize("seed", range(3))
def test_correlated_topics_recovers_planted_correlations(seed):
    covariance = 2 * np.eye(5)
    covariance[[0, 1, 2, 3], [1, 0, 3, 2]] = 1.6, 1.6, -1.2, -1.2
    planted = plant(seed, documents=1000, words=300, length=100, covariance=covariance)
    truth = centred_correlations(covariance)

    def error(fit):
        order = planted.order_in(fit)
        return np.abs(fit.correlations.to_numpy()[np.ix_(order, order)] - truth).max()

    fit, plain = (kind(5).fit(planted.counts, progress=False) for kind in (CorrelatedTopics, LDA))
    assert planted.distance(fit) < 0.06
    assert error(fit) < 0.1 < 0.5 < error(plain)
    assert fit.log_evidence > plain.log_evidence


def test_ldas_correlations_are_those_of_its_dirichlet():
    fit = LDA(3).fit(SMALL.counts)
    draws = stats.loggamma(fit.shared["concentration"].values).rvs((100_000, 3), 0)
    np.testing.assert_allclose(fit.correlations, centred_correlations(np.cov(draws.T)), atol=0.01)


@each_model
def test_the_bound_and_the_proportions_against_quadrature(kind):
    counts = plant(1, documents=40, words=40, length=30, concentration=[1.0, 0.7]).counts
    fit = kind(2).fit(counts, engine=mtl.EM())
    logits, step = np.linspace(-40, 40, 4001, retstep=True)
    first, second = special.expit(logits), special.expit(-logits)
    if kind is LDA:
        a, b = fit.shared["concentration"].values
        log_prior = a * np.log(first) + b * np.log(second) - special.betaln(a, b)
    else:
        contrast = np.array([1, -1])
        sd = np.sqrt(contrast @ fit.shared["covariance"].values @ contrast)
        log_prior = stats.norm(contrast @ fit.shared["mean"].values, sd).logpdf(logits)
    words = np.column_stack([first, second]) @ fit.topics.to_numpy()
    orderings = special.gammaln(counts.sum(1) + 1) - special.gammaln(counts + 1).sum(1)
    joint = counts @ np.log(words).T + log_prior + orderings[:, None]
    exact = (special.logsumexp(joint, axis=1) + np.log(step)).sum()
    assert exact - 0.1 * len(counts) < fit.log_evidence < exact
    means = special.softmax(joint, axis=1) @ first
    np.testing.assert_allclose(fit.proportions[0], means, atol=0.03)
    np.testing.assert_allclose(fit.transform(counts), fit.proportions, atol=1e-4)


def test_a_long_document_settles_between_similar_topics():
    planted = plant(3, documents=60, words=40, length=5000, concentration=[0.3] * 2)
    fit = LDA(5).fit(planted.counts, progress=False)
    words = fit.transform(planted.counts).to_numpy() @ fit.topics.to_numpy()
    np.testing.assert_allclose(words, planted.proportions @ planted.topics, atol=0.03)


def test_a_transform_cut_short_warns(monkeypatch):
    monkeypatch.setattr("mtl_ppl.unsupervised._topics.variational._MOST_INFER_STEPS", 2)
    with pytest.warns(UserWarning, match="still moving"):
        LDA(3).fit(SMALL.counts).transform(SMALL.counts)


def test_transform_is_scikit_learns_under_the_same_topics():
    fit = LDA(3).fit(SMALL.counts)
    counts = SMALL.counts * (SMALL.counts.sum(axis=0) > 0)
    peer = LatentDirichletAllocation(3, max_iter=1, mean_change_tol=1e-10, max_doc_update_iter=9999)
    peer.fit(counts)
    peer.exp_dirichlet_component_, peer.doc_topic_prior_ = fit.topics.to_numpy().copy(), 0.4
    means = fit._posterior.means
    means["concentration"] = np.full(3, 0.4)  # the peer's prior is symmetric
    np.testing.assert_allclose(fit.transform(counts), peer.transform(counts), atol=1e-4)


@each_model
def test_perplexity_is_near_the_truths_and_a_unigrams_is_not(kind):
    planted = plant(2, documents=500, words=150, length=100)
    train, test = planted.counts[:400], planted.counts[400:]
    truth = np.exp(
        -np.average(np.log(planted.proportions[400:] @ planted.topics + 1e-300), None, test)
    )
    unigram = np.exp(-np.average(np.log((train.sum(0) + 1) / train.sum()), None, test.sum(0)))
    assert 0.98 * truth < kind(4).fit(train).perplexity(test) < 1.08 * truth < 0.75 * unigram


@each_model
@given(
    seed=st.integers(0, 999),
    documents=st.integers(4, 12),
    words=st.integers(2, 9),
    n=st.integers(2, 4),
    scale=st.sampled_from([1, 1000]),
)
def test_any_small_corpus_climbs_to_a_finite_fit(kind, seed, documents, words, n, scale):
    rng = np.random.default_rng(seed)
    counts = scale * rng.poisson(rng.exponential(1, words), (documents, words))
    counts[:4, 0] += 1
    fit = kind(n).fit(counts, progress=False)
    assert np.diff(fit.history).min(initial=0) >= 0
    assert -np.inf < fit.log_evidence <= 0
    for table in (fit.topics, fit.proportions, fit.transform(counts)):
        assert (table >= 0).all(axis=None)
        np.testing.assert_allclose(table.sum(axis=1), 1)


@each_model
def test_the_form_and_order_of_the_counts_change_nothing(kind):
    rng, fit = np.random.default_rng(0), kind(3).fit(SMALL.counts, words=WORDS)
    frame, halves = pd.DataFrame(SMALL.counts, columns=WORDS), SMALL.counts // 2
    parts = [sparse.coo_array(x) for x in (halves, SMALL.counts - halves)]
    repeated = np.concatenate([x.data for x in parts]), np.hstack([x.coords for x in parts])
    for counts in [
        SMALL.counts.tolist(),
        SMALL.counts.astype(np.float32),
        SMALL.counts.astype(np.uint8),
        sparse.csc_matrix(SMALL.counts),
        sparse.coo_array(repeated, SMALL.counts.shape),
        frame.astype("Int64"),
        frame.astype(pd.SparseDtype(int, 0)),
        SMALL.counts[rng.permutation(60)],
    ]:
        np.testing.assert_array_equal(kind(3).fit(counts).topics, fit.topics)

    shuffled = frame.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    other = kind(3).fit(shuffled)
    np.testing.assert_allclose(other.topics[WORDS], fit.topics, atol=1e-9)
    np.testing.assert_allclose(other.proportions.sort_index(), fit.proportions, atol=1e-9)
    pd.testing.assert_frame_equal(fit.transform(shuffled).sort_index(), fit.transform(frame))
    np.testing.assert_allclose(fit.transform(frame[7:8]), fit.transform(frame)[7:8], atol=1e-12)
    assert fit.top_words(2)[0].tolist() == fit.topics.loc[0].nlargest(2).index.tolist()
    assert fit.top_words(1).iloc[0, 0] in repr(fit)


@each_model
def test_empty_documents_and_unseen_words(kind):
    counts = np.pad(SMALL.counts, [(0, 0), (0, 1)])
    fit, padded = kind(3).fit(counts), kind(3).fit(np.pad(counts, [(2, 0), (0, 0)]))
    np.testing.assert_array_equal(padded.topics, fit.topics)
    assert "2 empty documents" in repr(padded)
    new = np.zeros((4, 26))
    new[2:], new[1::2, -1] = counts[0], 9
    empty, unseen, known, both = fit.transform(new).to_numpy()
    np.testing.assert_array_equal([unseen, both], [empty, known])
    np.testing.assert_allclose(padded.proportions.loc[0], empty)
    np.testing.assert_allclose(empty, fit.proportions.mean(), atol=0.15)
    assert np.isfinite(fit.perplexity(new))
    assert fit.transform(new[:0]).shape == (0, 3)


@each_model
def test_ems_draws_go_to_arviz(kind):
    frame = pd.DataFrame(SMALL.counts, [f"d{i}" for i in range(60)], WORDS)
    frame.iloc[3] = 0
    fit = kind(3).fit(frame)
    data = fit.to_arviz()
    means = data.posterior.mean(("chain", "draw"))
    kept = fit.proportions.drop("d3")
    assert means["word"].values.tolist() == WORDS
    assert means["document"].values.tolist() == kept.index.tolist()
    np.testing.assert_allclose(means["topics"], fit.topics, atol=0.003)
    np.testing.assert_allclose(means["proportions"], kept, atol=0.03)
    np.testing.assert_array_equal(data.observed_data["counts"], frame.drop("d3"))
    assert len(az.summary(data, var_names=["topics"], kind="stats")) == 75


@each_model
def test_a_fit_cut_short_warns(kind):
    with pytest.warns(UserWarning, match="did not converge"):
        fit = kind(3).fit(SMALL.counts, engine=mtl.EM(max_steps=2))
    assert not fit.converged
    assert "NOT CONVERGED" in repr(fit)


def spoiled(value):
    counts = SMALL.counts.astype(float)
    counts[5, 2] = value
    return counts


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (spoiled(-1), "must not be negative.*'a b' has -1 at row position 5"),
        (sparse.csr_array(spoiled(-1)), "must not be negative"),
        (spoiled(0.3), "whole numbers"),
        (spoiled(1e12), "at most"),
        (spoiled(np.nan), "missing values for the words 'a b'"),
        (spoiled(np.inf), "'a b' is infinite"),
        (SMALL.counts.astype(str), "must hold numbers.*Count the words"),
        (["some text", "more text"], "documents by words.*Count the words"),
        (SMALL.counts[0], "documents by words"),
    ],
)
def test_bad_counts_are_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        LDA(3).fit(counts, words=WORDS)
    with pytest.raises(ValueError, match=message):
        LDA(3).fit(SMALL.counts, words=WORDS).transform(counts)


def test_another_vocabulary_is_refused():
    frame = pd.DataFrame(SMALL.counts, columns=WORDS)
    fit = LDA(3).fit(frame)
    for counts in (SMALL.counts[:, 1:], frame.assign(extra=1), sparse.csr_array((2, 99))):
        with pytest.raises(ValueError, match="but the vocabulary has 25 words"):
            fit.transform(counts)
    with pytest.raises(ValueError, match="no column 'w0'"):
        fit.transform(frame.rename(columns={"w0": "other"}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LDA(1), "at least 2"),
        (lambda: LDA(2, smoothing=0), "positive"),
        (lambda: LDA(61).fit(SMALL.counts), "at least 61 documents"),
        (lambda: LDA(2).fit(np.zeros((5, 5))), "not empty"),
        (lambda: LDA(2).fit(SMALL.counts, mtl.NUTS()), "engine=NUTS"),
        (lambda: LDA(2).fit(SMALL.counts, engine=mtl.MAP()), "must be EM"),
        (lambda: LDA(2).fit(SMALL.counts, engine=mtl.EM(False)), "needs its hyperprior"),
        (lambda: LDA(2).fit(SMALL.counts, engine=mtl.SVI(batch_size=5)), "no batch_size"),
        (lambda: LDA(2).fit(SMALL.counts, words=WORDS[1:]), "24 names"),
        (lambda: LDA(2).fit(SMALL.counts, words=["a"] * 25), "distinct"),
        (lambda: LDA(2).fit(SMALL.counts, words=dict.fromkeys(WORDS)), "get_feature_names_out"),
        (lambda: LDA(2).fit(sparse.eye_array(3000), engine=mtl.NUTS()), "small corpora"),
        (lambda: LDA(9000).fit(sparse.eye_array(20_000)), "GB of memory"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
