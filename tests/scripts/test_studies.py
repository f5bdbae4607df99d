"""Each study runs on simulated files of its format, and finds the structure planted in them."""

import labelling
import numpy as np
import pandas as pd
import pytest
import rcv1
import reuters
import spam
from baselines import POOLED, SEPARATE
from running import first_number, numbers, run
from scipy import linalg, sparse, special
from sklearn import metrics

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def study(tmp_path):
    """Write frames to the files that they are keyed by, and run a study on them once."""

    def write_and_run(name, files, *arguments):
        for file, frame in files.items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            frame.to_csv(tmp_path / file, index=False)
        return run(f"models/{name}.py", "--data", tmp_path, "--seeds", "1", *arguments)

    return write_and_run


def normal_columns(rng, rows, number):
    return pd.DataFrame(rng.normal(size=(rows, number)), columns=range(1, number + 1)).add_prefix(
        "x"
    )


def baseline_scores(output):
    return [first_number(output, name) for name in (SEPARATE, POOLED)]


@pytest.mark.exhaustive
def test_landmine(study, rng):
    field = np.repeat(range(1, 30), 260)
    x = normal_columns(rng, len(field), 9)
    mine = rng.binomial(1, special.expit(np.where(field <= 15, x["x1"], x["x2"]) - 1.5))
    files = {"landmine/landmine.csv.gz": x.assign(field=field, mine=mine)}
    output = study("landmine", files, "--only", "Clusters")
    assert first_number(output, "Clusters(2)") > max(baseline_scores(output))
    assert first_number(output, "Clusters(2)", after="adjusted Rand index") > 0.85


@pytest.mark.exhaustive
def test_school(study, rng):
    school = np.repeat(range(60), 60)
    frame = pd.get_dummies(rng.integers(1, 4, len(school)), prefix="vr_band", dtype=int)
    frame = frame.assign(school=school, pct_fsm=rng.uniform(0, 60, 60)[school])
    level = rng.normal(30, 4, 60)[school] - 0.2 * frame["pct_fsm"]
    frame["score"] = rng.normal(level + 8 * frame["vr_band_2"] - 8 * frame["vr_band_3"], 6)
    output = study("school", {"school/school.csv.gz": frame}, "--only", "SharedComponent()")
    assert first_number(output, "SharedComponent()") > max(baseline_scores(output))


@pytest.mark.exhaustive
def test_computer_survey(study, rng):
    # As in the survey, the calibration profiles are an orthogonal design.
    profiles = np.vstack([linalg.hadamard(16)[:, 1:14], rng.choice([-1, 1], (4, 13))])
    tastes = rng.normal(0, 0.4, 13) + rng.normal(size=(100, 2)) @ rng.normal(0, 0.4, (2, 13))
    person, profile = np.divmod(np.arange(2000), 20)
    frame = pd.DataFrame(profiles[profile]).add_prefix("has_")
    frame = frame.assign(
        person=person, profile=profile + 1, rating=rng.normal(5 + tastes @ profiles.T).ravel()
    )
    files = {"computer_survey/ratings.csv.gz": frame}
    output = study("computer_survey", files, "--only", "Subspace(2)")
    assert first_number(output, "Subspace(2)") < 0.8 * min(baseline_scores(output))


def movielens_files(genres, **ratings):
    return {
        "movielens100k/movies.csv.gz": genres.reset_index(names="movie"),
        "movielens100k/ratings.csv.gz": pd.DataFrame(ratings),
    }


@pytest.mark.exhaustive
def test_movielens(study, rng):
    genres = pd.DataFrame(rng.binomial(1, 0.2, (200, 19))).add_prefix("genre")
    user, movie = np.repeat(range(120), 30), rng.integers(200, size=3600)
    tastes = rng.normal(0, 0.5, (2, 19))[user % 2]
    rating = rng.normal(3 + (tastes * genres.to_numpy()[movie]).sum(axis=1), 0.5)
    files = movielens_files(genres, user=user, movie=movie, rating=rating)
    output = study("movielens", files, "--ratings", "10", "--only", "Noisy()", "Clusters(2)")
    clusters, noisy = (first_number(output, name) for name in ("Clusters(2)", "Noisy()  "))
    assert clusters < noisy < min(baseline_scores(output))


@pytest.mark.exhaustive
def test_movie_effects(study, rng):
    genres = pd.DataFrame(rng.binomial(1, 0.2, (60, 19))).add_prefix("genre")
    user, movie = np.repeat(range(120), 30), rng.integers(60, size=3600)
    rating = rng.normal(3 + rng.normal(size=120)[user] + rng.normal(size=60)[movie], 0.5)
    files = movielens_files(genres, user=user, movie=movie, rating=rating, fold=np.arange(3600) % 5)
    output = study("movie_effects", files, "--folds", "1", "--only", "Genres alone", "Intercepts")
    assert (
        first_number(output, "Intercepts of user and film") < 0.55 < first_number(output, "Genres")
    )


@pytest.mark.exhaustive
def test_movielens_with_whole_ratings(study, rng):
    genres = pd.DataFrame(rng.binomial(1, 0.2, (200, 19))).add_prefix("genre")
    user, movie = np.repeat(range(100), 30), rng.integers(200, size=3000)
    liking = rng.normal(3, 0.6, 100)[user] + genres.to_numpy()[movie] @ rng.normal(0, 0.4, 19)
    rating = rng.normal(liking, 0.5).round().clip(1, 5)
    files = movielens_files(genres, user=user, movie=movie, rating=rating)
    options = "--ratings=10", "--subsets=1", "--only", "Random subsets", "Ordinal Noisy()"
    output = study("movielens", files, *options)
    names = "Random subsets", "Ordinal Noisy()  ", "Ordinal Noisy(), median"
    subsets, mean, median = (first_number(output, name) for name in names)
    assert median < mean
    assert max(subsets, mean) < min(baseline_scores(output))


@pytest.mark.exhaustive
def test_curves(tmp_path):
    options = "--tasks=30", "--points=10", "--seeds=1", "--plot", tmp_path / "plot.png"
    output = run("models/curves.py", *options)
    baselines = (first_number(output, name) for name in ("A process per task", "Clusters(2)"))
    assert first_number(output, "ProcessClusters(2)") < 0.8 * min(baselines)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_drift(study, rng):
    day = np.arange(30 * 105)
    x, angle = normal_columns(rng, len(day), 2), day // 30 / 15
    y = rng.binomial(1, special.expit(3 * (np.cos(angle) * x["x1"] + np.sin(angle) * x["x2"])))
    prices = {"day": day // 30, "nswprice": x["x1"], "vicprice": x["x2"] * (day >= 30), "up": y}
    files = {
        "electricity/elec2.csv.gz": pd.DataFrame(prices),
        "noaa_weather/weather.csv.gz": x.assign(t=day, rain=y),
    }
    output = study("drift", files, "--horizon", "4", "--only", "Evolving()")
    for stream in ("electricity", "weather"):
        evolving, pooled = (
            first_number(output, name, f"Log loss on {stream}") for name in ("Evolving()", POOLED)
        )
        assert evolving < 0.8 * pooled


@pytest.mark.exhaustive
def test_panel():
    output = run("models/panel.py")
    error, *_, coverage, _ = numbers(output, "Evolving(within=)", "held-out years")
    for baseline in ("The last value", "Noisy()"):
        assert error < first_number(output, baseline, "held-out years")
    assert f"{coverage:.0%}" == "79%"  # as in docs/studies.md


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("scenario", "features", "measure", "low", "high"),
    [
        ("clusters", 5, "memberships, adjusted Rand index (1 is exact)", 0.8, 1),
        ("subspace", 30, "subspace, largest angle in degrees", 0, 15),
        ("relevant_dimensions", 30, "relevant features, AUC (1 is exact)", 1, 1),
        ("evolving", 5, "drift sd, found over true", 0.8, 1.25),
    ],
)
def test_a_scenarios_own_prior_beats_noisy_and_finds_the_structure(
    scenario, features, measure, low, high
):
    output = run("models/simulated.py", "--only", scenario, f"--features={features}", "--seeds=1")
    label = f"{scenario}, F={features}"
    matching, noisy, true, *_ = numbers(output, label)
    assert matching < noisy
    assert matching < 1.3 * true
    assert low <= first_number(output, f"{label:31} {measure}") <= high
    assert "0 of 2 fits did not converge" in output


def test_a_student_t_prior_beats_noisy_when_a_few_tasks_are_outliers():
    output = run("models/simulated.py", "--only", "outliers", "--features=5", "--seeds=1")
    student, noisy, *_ = numbers(output, "outliers, F=5")
    assert student < noisy


def documents(rng, rows, topics):
    """Return word counts, and topics that each have a word of their own."""
    labels = rng.random((rows, topics)) < 0.25
    counts = rng.poisson(0.05, (rows, 400))
    counts[:, :topics] = 2 * labels * (rng.random(labels.shape) < 0.95)
    return counts, labels


@pytest.mark.exhaustive
def test_reuters(rng, tmp_path):
    counts, labels = documents(rng, 500, 9)
    words = np.array([f"word{i}" for i in range(400)])
    frame = pd.DataFrame({"split": np.where(np.arange(500) < 300, "train", "test"), "title": None})
    frame["body"] = [" ".join(np.repeat(words, own)) for own in counts]
    frame["topics"] = [list(np.array(reuters.TOPICS)[own]) for own in labels]
    (tmp_path / "reuters21578").mkdir()
    frame.to_json(tmp_path / reuters.FILE, orient="records", lines=True)
    options = "--seeds", "1", "--sizes", "40", "--only", "SparseSources(9), MAP"
    output = run("models/reuters.py", "--data", tmp_path, *options)
    assert first_number(output, "SparseSources(9), MAP") > max(baseline_scores(output))
    assert "Topics by their number of sources in use" in output


@pytest.mark.exhaustive
def test_rcv1_and_its_benchmark(rng, tmp_path):
    (tmp_path / "rcv1_subset1").mkdir()
    for file, values in zip(rcv1.FILES, documents(rng, 400, 5), strict=True):
        sparse.save_npz(tmp_path / file, sparse.csr_array(values.astype(float)))
    options = "--seeds", "1", "--sizes", "30", "--only", "SparseSources(20), MAP"
    output = run("models/rcv1.py", "--data", tmp_path, *options)
    assert first_number(output, "SparseSources(20), MAP") > first_number(output, POOLED) + 0.2
    options = "--documents", "40", "--ranks", "2", "--solvers", "liblinear"
    output = run("inference/wide_speed.py", "--data", tmp_path, *options)
    assert len(numbers(output, "SparseSources(2)")) == 3


@pytest.mark.exhaustive
def test_spam(study, tmp_path):
    # The study splits with seed 0, which would put exactly these labels' spam in the test half.
    counts, labels = documents(np.random.default_rng(1), 600, 1)
    (tmp_path / "spam_ecml2006").mkdir()
    sparse.save_npz(tmp_path / spam.FILES[0], sparse.csr_array(counts))
    mails = pd.DataFrame({"user": np.arange(600) % 6, "label": 1 * labels[:, 0]})
    files = {spam.FILES[1]: mails.assign(dup_group=range(600))}
    output = study("spam", files, "--sizes", "20", "--only", "SharedComponent('laplace'")
    assert first_number(output, "SharedComponent('laplace', 'laplace')") > first_number(
        output, SEPARATE
    )


def test_f1_and_thresholds_against_scikit_learn(rng):
    topics = 1.0 * (rng.random((200, 4)) < 0.3)
    scores = (topics + rng.normal(size=topics.shape)).round(1)
    for average in ("macro", "micro"):
        expected = metrics.f1_score(topics, scores > 0.5, average=average)
        assert labelling.f1(topics, scores > 0.5, average == "micro") == pytest.approx(expected)
    for y, own, cut in zip(
        topics.T, scores.T, labelling.each_threshold(topics, scores), strict=True
    ):
        best = max(metrics.f1_score(y, own > other) for other in np.unique(own))
        assert metrics.f1_score(y, own > cut) == pytest.approx(best)
