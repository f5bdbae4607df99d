"""The study of `select` on ten grouped data sets loads them, and resumes from its file."""

import grouped_choice
import numpy as np
import pandas as pd
import pytest
from grouped_choice import RIVALS, SELECT, SETS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SETS)
def test_each_data_set_has_finite_terms_and_rows_left_to_test_on(name):
    data = SETS[name]
    frame = grouped_choice.load(name, data)
    assert np.isfinite(frame.drop(columns=data.task)).all(axis=None)
    assert (frame.groupby(data.task).size() - data.rows).clip(lower=0).sum() > 100


def test_finished_splits_are_kept_and_not_run_again(tmp_path, monkeypatch, capsys):
    seeds = []

    def run(results, name, data, seed):
        seeds.append(seed)
        losses = dict(zip(RIVALS, [4.0, 2.0, 3.0], strict=True)) | {SELECT: 2.0 + seed / 10}
        return {"data": name, "seed": seed, **losses, "chosen": "Pooled()"}

    monkeypatch.setattr(grouped_choice, "run", run)
    file = tmp_path / "splits.csv"
    for count in (2, 3):
        monkeypatch.setattr("sys.argv", ["", "--only=bdf", f"--seeds={count}", f"--results={file}"])
        grouped_choice.main()
    assert seeds == pd.read_csv(file)["seed"].tolist() == [0, 1, 2]
    assert "+5.0 ± 2.9" in capsys.readouterr().out
