"""The studies of model choice and their benchmark, each cut down to a run or two."""

import pytest
import real_choice
from running import first_number, numbers, run

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


@pytest.mark.exhaustive
def test_cross_validation_finds_two_clusters():
    options = "--seeds=1", "--clusters=2", "--most=2", "--by=likelihood"
    ratio, *_, number, separate, _ = numbers(run("models/cluster_counts.py", *options), "2")
    assert number == 2
    assert ratio < min(1.03, separate)


@pytest.mark.parametrize(
    ("scenario", "prior"),
    [
        ("relevant dimensions", "RelevantDimensions()"),
        pytest.param("duplicated", "Duplicated()", marks=pytest.mark.exhaustive),
    ],
)
def test_select_finds_a_scenario(scenario, prior):
    output = run("models/scenario_choice.py", "--only", scenario, "--seeds=1")
    assert prior in output
    assert first_number(output, scenario) == pytest.approx(1)


@pytest.mark.exhaustive
def test_select_beats_the_baselines_on_exam(tmp_path):
    for file in real_choice.FILES:  # Exam reads none of them
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    output = run("models/real_choice.py", "--data", tmp_path, "--only=Exam", "--seeds=1")
    separate, pooled, _, mixed, chosen, *_ = numbers(output, "Exam")
    assert chosen < min(separate, pooled)
    assert chosen < 1.01 * mixed


@pytest.mark.exhaustive
def test_benchmark():
    output = run("inference/validation_speed.py", "--only=Noisy()", "--tasks=40", "--repeats=1")
    assert first_number(output, "mean error, nats") < 0.05
    assert first_number(output, "with no step at all") > 0.2
