"""Every prior under every engine, from a messy table to a model in service in another process."""

import pickle

import custom_priors
import examples
import numpy as np
import pandas as pd
import polars as pl
import pytest
import saved
from running import run

import mtl_ppl as mtl

pytestmark = [
    pytest.mark.integrates,
    pytest.mark.slow,
    pytest.mark.exhaustive,
]
PRIORS = [*examples.ZOO, mtl.JointSparse(), mtl.ProcessClusters(2, rank=8), custom_priors.one_trait]
ENGINES = [mtl.EM(), mtl.MAP(), mtl.SVI(), mtl.NUTS(2)]
NAMES = {"x1": "km/h", "x2": "<b>", "z": "größe", "g": "task", "y": "mean"}
FORMULA = "mean ~ `km/h` + `<b>` + größe + (`km/h` + `<b>` | task)"
SERVICE = """
import pickle, sys
sys.path.insert(0, "tests")
import mtl_ppl as mtl, saved
passed, known, rows = pickle.load(open(sys.argv[2], "rb"))
fit = mtl.load(sys.argv[1], **passed)
print(pickle.dumps((saved.results(fit, known), saved.results(fit.adapt(rows), rows))).hex())
"""


def name_of(value):
    return getattr(value, "__name__", None) or getattr(value, "_name", repr(value))


def disguised(frame):
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["g"], unit="D")
    frame = frame.assign(y=frame["y"] + 1e9, x1=frame["x1"] * 1e7, z=frame["z"] + 2020, g=day)
    return frame.rename(columns=NAMES)


@pytest.mark.parametrize("engine", ENGINES, ids=name_of)
@pytest.mark.parametrize("prior", PRIORS, ids=name_of)
def test_a_messy_table_is_fitted_saved_and_served(prior, engine, tmp_path):
    has_penalty = isinstance(prior, mtl.JointSparse)
    if has_penalty and isinstance(engine, mtl.EM):
        with pytest.raises(ValueError, match="no evidence"):
            examples.fit(examples.simulate(), prior)
        return
    frame = examples.simulate().assign(weight=lambda f: 1.0 + (f.index % 9 == 0))
    junk = [frame[:1].assign(**{name: np.nan}) for name in ("y", "x1", "g", "weight")]
    junk += [frame[:1].assign(weight=0.0, g=77, x1=1e30)]
    messy = disguised(pd.concat([frame, *junk])).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="Dropped 4 rows"):
        tasks = mtl.Tasks.from_formula(FORMULA, pl.from_pandas(messy), weights="weight")
    fit = mtl.Model(prior, mtl.Gaussian()).fit(tasks, engine, progress=False)

    repeated = frame.loc[frame.index.repeat(frame["weight"])].rename(columns=NAMES)
    clean = examples.fit(repeated, prior, engine=engine, formula=FORMULA)
    gap = fit.predict(disguised(frame)) - 1e9 - clean.predict(frame.rename(columns=NAMES))
    share = 0.05 if engine.num_draws else 1e-3
    assert np.sqrt(np.mean(gap**2)) < share * frame["y"].std()
    assert "&lt;b&gt;" in fit._repr_html_()
    assert "größe" in fit.to_arviz(prior=False).posterior["common_term"]

    known, passed = disguised(frame[::9]), saved.functions_of(prior)
    rows = disguised(frame[-8:].assign(g=[3] * 4 + [3 if has_penalty else 14] * 4))
    fit.save(tmp_path / "fit.nc", rows=True)
    (tmp_path / "rows").write_bytes(pickle.dumps((passed, known, rows)))
    output = run("-c", SERVICE, tmp_path / "fit.nc", tmp_path / "rows")
    loaded, adapted = pickle.loads(bytes.fromhex(output))
    saved.assert_same_results(loaded, saved.results(fit, known))
    # JointSparse solves again, from summaries, as far as its tolerance asks.
    tolerance = 1e-3 if has_penalty and isinstance(engine, mtl.MAP) else 0.0
    saved.assert_same_results(adapted, saved.results(fit.adapt(rows), rows), tolerance)


@pytest.mark.parametrize("engine", ENGINES[:2], ids=name_of)
@pytest.mark.parametrize("prior", PRIORS, ids=name_of)
def test_separated_tasks_and_a_duplicated_column(prior, engine):
    frame = examples.simulate(mtl.Bernoulli()).assign(x2=lambda f: f["x1"])
    frame.loc[frame["g"] == 10, "y"] = 1
    frame.loc[frame["g"] == 11, "y"] = (frame["x1"] > 1).astype(int)
    engine = mtl.MAP() if isinstance(prior, mtl.JointSparse) else engine
    words = frame.assign(y=np.array(["no", "yes"])[frame["y"]])
    fit = examples.fit(words, prior, mtl.Bernoulli(), engine)
    chance = fit.predict(frame)
    assert ((chance > 0) & (chance < 1)).all()
    assert not hasattr(fit, "coef") or fit.coef.abs().max(axis=None) < 8
    assert np.mean((chance - frame["y"]) ** 2) < frame["y"].var()
    np.testing.assert_array_equal(
        saved.reloaded(fit, **saved.functions_of(prior)).predict(frame), chance
    )
