"""The novelty study and the benchmark of text models run on simulated files of their formats."""

import novelty
import numpy as np
import pandas as pd
import pytest
from corpora import events, plant
from running import first_number, numbers, run
from scipy import sparse


@pytest.fixture
def folder(tmp_path):
    counts, labels = events(0, [6] * 12)
    (tmp_path / "tdt2_top30").mkdir()
    sparse.save_npz(tmp_path / novelty.FILES[0], sparse.csr_array(counts))
    rows = pd.DataFrame({"date": pd.date_range("1998-01-04", periods=72), "topic": labels})
    rows.to_csv(tmp_path / novelty.FILES[1], index=False)
    return tmp_path


def test_the_baseline_compares_each_story_with_the_centroids(folder):
    stories = novelty.load(folder)
    vectors = stories.counts.toarray() / sparse.linalg.norm(stories.counts, axis=1)[:, None]
    centroids, expected = [vectors[0]], [0.0]
    for vector in vectors[1:]:
        cosines = [vector @ own / np.linalg.norm(own) for own in centroids]
        expected.append(max(cosines))
        if max(cosines) >= 0.5:
            centroids[np.argmax(cosines)] = centroids[np.argmax(cosines)] + vector
        else:
            centroids.append(vector)
    assert 1 < len(centroids) < 36
    found = novelty.cluster(vectors @ vectors.T, stories, 0.5)
    np.testing.assert_allclose(found["cosine"], expected)


@pytest.mark.slow
def test_the_novelty_study(folder):
    output = run("models/novelty.py", "--data", folder, "--seeds", "1", "--plot", folder / "a.png")
    for name in (*novelty.BASELINES, *novelty.DETECTORS):
        assert first_number(output, name) < 0.1
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_text_benchmark(folder):
    words = np.array([f"word{i}" for i in range(80)])
    frame = pd.DataFrame({"body": [" ".join(words.repeat(own)) for own in plant(0).counts]})
    frame = frame.assign(title=None, split=np.where(frame.index < 200, "train", "test"))
    (folder / "reuters21578").mkdir()
    frame.to_json(folder / "reuters21578/modapte90.jsonl.gz", orient="records", lines=True)
    options = "--topics", "4", "--seeds", "1", "--iterations", "10"
    output = run("inference/text_speed.py", "--data", folder, *options)
    assert first_number(output, "LDA") < 1.02 * first_number(output, "scikit-learn, 10 iterations")
    assert numbers(output, "hard")[1] == 12
