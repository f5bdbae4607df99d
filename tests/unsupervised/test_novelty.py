"""The novelty detector against direct computation, and its detection cost."""

import jax
import numpy as np
import pandas as pd
import pytest
from corpora import events
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpyro import infer
from scipy import optimize, sparse, special, stats
from sklearn import metrics

from mtl_ppl.unsupervised import NoveltyDetector, detection_cost

HISTORY = np.array([[3, 1, 0, 0, 0], [0, 0, 4, 1, 0], [2, 2, 0, 0, 0], [0, 1, 0, 5, 0]] * 2)
LABELS = ["a", "b", "a", "c", "a", "b", "a", "d"]
each_update = pytest.mark.parametrize("update", ["hard", "soft"])
each_rate = pytest.mark.parametrize("rate", ["fixed", "variable"])
streams = st.lists(st.lists(st.sampled_from([0, 0, 1, 2, 7]), min_size=5, max_size=5), max_size=12)


def direct(detector, stream, soft, memory):
    """Yield each document's cluster probabilities, from dense counts and SciPy's distribution."""
    base, totals, sizes = detector.smoothing * detector.frequencies.to_numpy(), [], []
    (a, b, c), position = detector.rate, 1
    for counts in stream:
        distributions = [
            stats.dirichlet_multinomial(base + own, counts.sum()) for own in [*totals, 0]
        ]
        joint = np.array([*sizes, a / position + b + c * position]) * [
            x.pmf(counts) for x in distributions
        ]
        yield (shares := joint / joint.sum())
        if counts.any():
            if shares.argmax() == len(sizes):
                totals, sizes = [*totals, 0], [*sizes, 0]
            shares = shares if soft else np.eye(len(shares))[shares.argmax()]
            kept = 1 - 1 / memory if memory else 1
            added = counts / counts.sum() * HISTORY.sum(axis=1).mean() if memory else counts
            totals = [kept**x * own + x * added for own, x in zip(totals, shares, strict=False)]
            sizes, position = list(np.add(sizes, shares[: len(sizes)])), position + 1


@each_update
@each_rate
@pytest.mark.parametrize("memory", [None, 2, 12])
@given(stream=streams)
def test_cluster_probabilities_match_direct_computation(update, rate, memory, stream):
    detector = NoveltyDetector(update, rate, smoothing=3.0, memory=memory).fit(HISTORY, LABELS)
    stream = np.reshape(stream, (-1, 5)).astype(int)
    for counts, expected in zip(
        stream, direct(detector, stream, update == "soft", memory), strict=True
    ):
        np.testing.assert_allclose(detector.probabilities([counts]).iloc[0], expected, atol=1e-9)
        cluster, novelty = detector.stream([counts]).iloc[0]
        assert cluster == (expected.argmax() if counts.any() else -1)
        assert novelty == pytest.approx(np.log(expected[-1]), abs=1e-8)


def test_a_cluster_may_fade_for_longer_than_a_float_can_shrink():
    detector = NoveltyDetector(smoothing=3.0, memory=2).fit(HISTORY, LABELS)
    stream = np.random.default_rng(0).poisson([3, 3, 0, 0, 0], (1200, 5))
    stream[1] = 0, 0, 0, 9, 0
    expected = [np.log(shares[-1]) for shares in direct(detector, stream, False, 2)]
    np.testing.assert_allclose(detector.stream(stream)["novelty"], expected, atol=1e-8)
    assert 0.5 ** detector.sizes.max() == 0


@pytest.mark.parametrize("memory", [None, 3])
def test_the_numpyro_models_density_gives_the_same_probabilities(memory, x64):
    detector = NoveltyDetector(rate="variable", smoothing=4.0, memory=memory).fit(HISTORY, LABELS)
    earlier = detector.stream(HISTORY[:-1])["cluster"].to_numpy()
    expected = detector.probabilities(HISTORY[-1:]).iloc[0]

    def density(last):
        clusters = jax.numpy.append(earlier, last)
        return infer.util.log_density(detector, (HISTORY,), {}, {"cluster": clusters})[0]

    joint = jax.jit(jax.vmap(density))(np.arange(len(expected)))
    np.testing.assert_allclose(special.softmax(joint), expected, rtol=1e-8)


@pytest.mark.slow
def test_the_numpyro_model_simulates_what_the_detector_infers():
    detector = NoveltyDetector(rate="variable", smoothing=2.0).fit(HISTORY[:, :2] + 1, LABELS)
    stream = np.array([[3, 0], [0, 0], [1, 2], [2, 1]])
    draws = infer.Predictive(detector, num_samples=200_000)(jax.random.key(0), stream, False)
    earlier = detector.stream(stream[:3])["cluster"].to_numpy()
    clusters, counts = np.asarray(draws["cluster"]), np.asarray(draws["counts"])
    alike = (counts == stream).all(axis=(1, 2)) & (clusters[:, 2] == earlier[2])
    assert earlier.tolist() == [0, -1, 1]
    expected = detector.probabilities(stream[3:]).iloc[0]
    np.testing.assert_allclose(np.bincount(clusters[alike, 3]) / alike.sum(), expected, atol=0.03)


@each_update
@each_rate
def test_a_stream_in_pieces_equals_the_whole(update, rate):
    detector = NoveltyDetector(update, rate, smoothing=200.0).fit(*events(0, [6] * 5))
    counts = events(1, [15] * 8, length=12)[0]
    counts[[0, 17]] = 0
    whole, again = detector.stream(counts), detector.restarted()
    pieces = [again.stream(sparse.csr_array(x)) for x in np.split(counts, [1, 1, 2, 50, 51])]
    pd.testing.assert_frame_equal(pd.concat(pieces), whole, check_exact=True)
    pd.testing.assert_series_equal(again.sizes, detector.sizes, check_exact=True)
    assert np.isfinite(whole["novelty"]).all()
    without = detector.restarted().stream(np.delete(counts, [0, 17], axis=0))
    np.testing.assert_array_equal(without, whole.drop([0, 17]))


@each_update
def test_planted_events_are_found(update):
    detector = NoveltyDetector(update).fit(*events(0, [8] * 6))
    counts, labels = events(1, [2, 5, 10, 20, 40] * 2)
    result = detector.stream(counts)
    assert "by validation" in repr(detector)
    assert detector.smoothing in detector.validation.index
    assert detection_cost(result["novelty"], labels).minimum == 0
    assert metrics.adjusted_rand_score(labels, result["cluster"]) > 0.98


def test_the_evidence_recovers_the_base():
    counts, labels = events(0, [5] * 300, words=50, smoothing=30.0)
    detector = NoveltyDetector(smoothing="evidence").fit(counts, labels)
    language = 1 / np.arange(10, 60)
    assert np.abs(detector.frequencies - language / language.sum()).sum() < 0.08
    assert detector.smoothing == pytest.approx(30, rel=0.05)
    totals = pd.DataFrame(counts).groupby(labels).sum().to_numpy()

    def loss(smoothing):
        base = smoothing * detector.frequencies.to_numpy()
        return -stats.dirichlet_multinomial(base, totals.sum(axis=1)).logpmf(totals).sum()

    best = optimize.minimize_scalar(loss, bounds=(1, 500)).x
    assert detector.smoothing == pytest.approx(best, rel=1e-3)


def test_the_rates_are_those_that_made_the_labels():
    rng, position = np.random.default_rng(0), np.arange(1, 20_001)

    def learned(weight, rate):
        opens = rng.random(len(position)) < weight / (weight + position - 1)
        counts = np.ones((len(position), 2))
        return NoveltyDetector(rate=rate, smoothing=1.0).fit(counts, opens.cumsum()).rate, opens

    (a, b, c), opens = learned(20.0, "fixed")
    assert a == c == 0
    assert b * (special.digamma(b + 20_000) - special.digamma(b)) == pytest.approx(opens.sum())
    (_, b, c), _ = learned(40 + 0.05 * position, "variable")
    assert (b, c) == pytest.approx((40, 0.05), rel=0.25)


def test_labels_of_any_kind_and_empty_documents_give_the_same_detector():
    counts, labels = events(0, [4] * 5, words=60)

    def learned(counts, labels):
        detector = NoveltyDetector().fit(counts, labels)
        return detector.smoothing, detector.rate, detector.frequencies.tolist()

    expected, dates = learned(counts, labels), pd.to_datetime(9 - labels, unit="D")
    assert learned(sparse.coo_array(counts), dates) == expected
    assert learned(counts, pd.Categorical(labels.astype(str), list("9876543210"))) == expected
    assert learned(np.pad(counts, [(2, 0), (0, 0)]), [77, None, *labels]) == expected


def test_unlabelled_documents_inform_only_the_frequencies():
    settings = NoveltyDetector(smoothing="evidence")
    plain = settings.fit(HISTORY, LABELS)
    more = settings.fit([*HISTORY, [0, 0, 0, 0, 9]], [*LABELS, None])
    assert more.rate == plain.rate
    assert more.frequencies[4] > 5 * plain.frequencies[4] > 0


def test_words_unseen_in_the_history_open_a_cluster_and_then_join_it():
    detector = NoveltyDetector().fit(pd.DataFrame(HISTORY, columns=list("vwxyz")), LABELS)
    assert "by evidence" in repr(detector)
    rows = pd.DataFrame({"z": [0, 5, 4], "v": [4, 0, 0], "w": 0, "x": 0, "y": 0}, list("pqr"))
    assert detector.stream(rows)["cluster"].to_dict() == {"p": 0, "q": 1, "r": 1}


def test_a_refused_piece_leaves_the_stream_as_it_was():
    detector = NoveltyDetector().fit(HISTORY, LABELS)
    with pytest.raises(ValueError, match="negative"):
        detector.stream([[1, 0, 0, 0, 0], [0, -1, 0, 0, 0]])
    with pytest.raises(ValueError, match="vocabulary has 5 words"):
        detector.stream(HISTORY[:, 1:])
    assert "0 documents in 0 clusters" in repr(detector)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NoveltyDetector("firm"), "update must be one of"),
        (lambda: NoveltyDetector(rate=2.0), "rate must be one of"),
        (lambda: NoveltyDetector(smoothing="best"), "smoothing must be one of"),
        (lambda: NoveltyDetector(memory=1), "at least 2"),
        (lambda: NoveltyDetector(smoothing=-1), "positive"),
        (lambda: NoveltyDetector().fit(HISTORY, LABELS[1:]), "7 values"),
        (lambda: NoveltyDetector().fit(HISTORY, ["a"] * 8), "two topics or more"),
        (lambda: NoveltyDetector().fit(HISTORY, range(8)), "two documents on one"),
        (lambda: NoveltyDetector().fit(HISTORY, [None] * 8), "are 0 on 0 topics"),
        (lambda: NoveltyDetector().fit(HISTORY, [1, "1"] * 4), "all numbers, all text"),
        (lambda: NoveltyDetector().fit(-HISTORY, LABELS), "negative"),
        (lambda: detection_cost([1, 2], ["a", "b"]), "No label occurs twice"),
        (lambda: detection_cost([1, np.nan], ["a", "a"]), "missing at row position 1"),
        (lambda: detection_cost([1, 2], ["a", "a"], "macro"), "weighting must be"),
        (lambda: detection_cost([1, 2], ["a", "a"], target_rate=1), "between 0 and 1"),
        (lambda: detection_cost(np.ones((2, 2)), ["a", "a"]), "one score per document"),
        (lambda: detection_cost(pd.Series([1, 2]), pd.Series(0, [1, 0])), "different orders"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("weighting", ["topic", "story"])
@given(rows=st.lists(st.tuples(st.integers(0, 5), st.sampled_from([*"abc", None])), max_size=20))
def test_the_cost_matches_counting(weighting, rows):
    frame = pd.DataFrame([*rows, (2, "a"), (3, "a")], columns=["score", "topic"])
    cost = detection_cost(frame["score"], frame["topic"], weighting)
    frame = frame.dropna()
    later = frame["topic"].duplicated()

    def counted(threshold):
        alarms = (frame["score"] >= threshold)[later]
        alarms = alarms.groupby(frame["topic"]).mean() if weighting == "topic" else alarms
        miss = (frame["score"] < threshold)[~later].mean()
        return (1 * 0.02 * miss + 0.1 * 0.98 * alarms.mean()) / 0.02

    thresholds = np.arange(-1, 7, 0.5)
    expected = [counted(threshold) for threshold in thresholds]
    np.testing.assert_allclose([cost.at(threshold) for threshold in thresholds], expected, 0, 1e-12)
    assert cost.minimum == pytest.approx(min(expected))
    assert cost.minimum == pytest.approx(counted(cost.threshold))


def test_the_cost_reproduces_a_row_of_the_thesis():
    """Table 9.1 gives 0.7090 for 56.14% misses and 3.01% false alarms."""
    scores = np.concatenate([np.arange(57) >= 32, np.arange(10_000) < 301])
    labels = np.append(np.arange(57), np.zeros(10_000))
    assert detection_cost(scores, labels, "story").at(1) == pytest.approx(0.7090, abs=3e-4)


def test_the_det_plot_is_on_normal_scales_and_keeps_labels_as_text():
    ax, labels = Figure().subplots(), np.arange(400) % 40
    scores = np.random.default_rng(0).normal(np.arange(400) < 40)
    cost = detection_cost(scores, labels)
    for label in ("$a^$", "_b"):
        cost.plot(ax, label)
    ax.figure.draw_without_rendering()
    assert [text.get_text().split(":")[0] for text in ax.get_legend().texts] == ["$a^$", "_b"]
    best, line = cost.curve.loc[cost.threshold], ax.lines[0]
    assert line.get_xydata()[line.get_markevery()][0].tolist() == [best.false_alarm, best.miss]
    assert ax.xaxis.get_transform().transform([0.05]) == pytest.approx(-1.6449, abs=1e-4)
