"""A saved formula is data, and one of format 1 keeps the meaning that it had.

Release 0.1.0 wrote tests/files/version-1-formulas: each file is `Noisy()` with `Gaussian()`, fitted
to `FRAME`. `expected.json` has the formulas, with predictions for `NEW` or with coefficients.
"""

import json

import numpy as np
import pytest
import released
from formulas import features, learned, mixed_frame, through_a_file
from numpy.testing import assert_allclose
from saved import reloaded

import mtl_ppl as mtl
from mtl_ppl.storage.format1_expressions import call, column, constant, translate
from mtl_ppl.storage.schema.readers import READER

FOLDER = released.FOLDER / "version-1-formulas"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
FRAME = mixed_frame(96).assign(**{"cost $": lambda d: d.x**3, "cost %": lambda d: 9 * np.cos(d.z)})
NEW = FRAME[::-9]


@pytest.mark.parametrize("name", ["operators", "transforms", "methods"])
def test_an_old_formula_predicts_what_it_did(name):
    expected = EXPECTED[name]
    loaded = mtl.load(FOLDER / f"{name}.nc")
    for fit in (
        loaded,
        reloaded(loaded),
        mtl.load(FOLDER / f"{name}.nc", formula=expected["formula"]),
    ):
        assert_allclose(fit.predict(NEW), expected["predictions"], rtol=1e-9)
        assert_allclose(fit.predict(NEW[3:4]), expected["predictions"][3], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "cause"), [("other_rows", r"quantile\(\) depends on other rows"), ("code", "not run")]
)
def test_an_old_formula_that_cannot_be_kept_still_opens(name, cause):
    loaded = mtl.load(FOLDER / f"{name}.nc")
    for fit in (loaded, reloaded(loaded)):
        assert fit.population["mean"].to_dict() == pytest.approx(EXPECTED[name]["population"])
        assert EXPECTED[name]["formula"] in repr(fit)
        with pytest.raises(ValueError, match=cause):
            fit.predict(NEW)


def test_a_formula_that_is_passed_must_be_the_saved_one():
    with pytest.raises(ValueError, match="differs from what the file has"):
        mtl.load(FOLDER / "methods.nc", formula="y ~ x + (1 | g)")


def test_dates_and_dictionaries_in_a_formula_are_saved():
    terms = "factor(t > median(t)) + as.numeric(t - min(t)) + C(f, {'type': [1, 0, -1]})"
    reader, _ = learned(f"y ~ {terms} + k.map({{1: 'a', 2: 'b', 3: 'b', 4: 'a'}}) + (1 | g)", FRAME)
    assert_allclose(features(through_a_file(reader), NEW), features(reader, NEW), rtol=0)


@pytest.mark.parametrize(
    "expression",
    [
        call("open", constant("mark"), constant("w")),
        call(".to_pickle", column("x", "real"), constant("mark")),
        call("np.save", constant("mark"), column("x", "real")),
        call("mean", column("x", "real")),
        *(
            translate(code, {"x": column("x", "real")}, {})
            for code in ("I([open][0]('mark', 'w'))", "I((lambda: x)())", "x.map(open)", "scale(x)")
        ),
    ],
)
def test_a_file_can_call_only_the_row_wise_functions_of_the_table(
    expression, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    section = READER.write(learned("y ~ x + (1 | g)", FRAME)[0])
    section["design"]["variables"][0]["expression"] = expression
    with pytest.raises(ValueError, match="depends on other rows"):
        features(READER.read(section), NEW)
    assert not list(tmp_path.iterdir())
