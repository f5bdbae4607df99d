"""The studies of joint feature selection and its benchmark run, and find what was planted."""

import numpy as np
import pandas as pd
import pytest
from baselines import POOLED, SEPARATE
from running import first_number, numbers, run

pytestmark = pytest.mark.slow


def test_the_simulations():
    output = run("models/selection.py", "--seeds", "1", "--exponents", "2", "inf")
    assert first_number(output, "p = inf", after="selected exactly") == 1
    same, overlapping = (
        {name: first_number(output, name, after) for name in (SEPARATE, POOLED, "p = 2", "p = inf")}
        for after in ("same features: Squared error", "chance 0.8: Squared error")
    )
    assert same["p = 2"] < same[SEPARATE] < same[POOLED]
    assert overlapping["p = 2"] < overlapping["p = inf"] / 2
    by_tasks = numbers(output, "p = inf, n tasks")
    assert by_tasks[0] < by_tasks[-1] == 1


@pytest.mark.exhaustive
def test_mnist(tmp_path):
    rng, digit = np.random.default_rng(0), np.repeat(range(3), 40)
    images = rng.random((len(digit), 28, 28)) < 0.02
    for image, own in zip(images, digit, strict=True):
        image[4 + 8 * own, 6:20] = True
    frame = pd.DataFrame(255 * images.reshape(len(digit), -1)).add_prefix("p").assign(digit=digit)
    (tmp_path / "mnist5k").mkdir()
    frame.to_csv(tmp_path / "mnist5k/mnist5k.csv.gz", index=False)
    options = ["--data", tmp_path, "--seeds", "1", "--exponents", "2", "--features", "9"]
    output = run("models/mnist.py", *options)
    assert first_number(output, "p = 2") < 0.2
    assert 5 <= first_number(output, "p = 2", after="Distinct features") <= 9
