"""Load every kind of file, and fork before and after JAX starts. A worker that hangs fails."""

import json
import multiprocessing
import pickle
import warnings

import custom_priors
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import released
import saved
from jax._src.xla_bridge import backends_are_initialized

import mtl_ppl as mtl

FOLDER, MORE = released.FOLDER / "version-1", released.FOLDER / "version-1-more"
NEW, OLD = released.NEW, released.OLD


def in_fork(function):
    worker = multiprocessing.get_context("fork").Process(target=function)
    worker.start()
    worker.join(240)
    worker.kill()
    assert worker.exitcode == 0, function.__name__


def thinner(eta):
    return dist.StudentT(9, eta, numpyro.sample("noise", dist.HalfNormal(1)))


def load(path):
    case = released.CASES.get(path.stem)
    return mtl.load(path, **(case and case.passed) or {})


def before_jax_started():
    expected = json.loads((FOLDER / "point.json").read_text())["adapted"]
    saved.assert_same_results(released.CASES["point"].results(FITS["point"], True), expected, 1e-6)
    expected = json.loads((FOLDER / "custom.json").read_text())["loaded"]["mean"]
    np.testing.assert_allclose(FITS["custom"].predict(NEW[:2]), expected, 1e-6)

    for fit in (WRONG_LIKELIHOOD, pickle.loads(pickle.dumps(WRONG_LIKELIHOOD))):
        for use in (fit.predict, fit.predict_interval, fit.log_predictive, fit.adapt):
            with pytest.raises(ValueError, match="differ in the distribution of 'y'"):
                use(OLD[:2])
    for use in (WRONG_PRIOR.draws, lambda: WRONG_PRIOR.adapt(NEW), WRONG_PRIOR.to_arviz):
        with pytest.raises(ValueError, match="not the model that was fitted"):
            use()


def after_jax_started():
    np.testing.assert_array_equal(load(FOLDER / "sources.nc").predict(OLD), KNOWN)
    assert released.selection().coef.shape == (6, 3)
    assert released.CASES["lda"].make().transform(released.COUNTS).shape == (8, 2)
    model, fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()), FITS["sources"]
    for use in (
        lambda: fit.predict(NEW, new_tasks="prior"),
        lambda: fit.adapt(NEW),
        fit.draws,
        lambda: FITS["custom"].predict(OLD),
        lambda: FITS["point"].adapt(NEW),  # which the parent has compiled
        lambda: released.fit(released.PLAIN, mtl.Noisy(), mtl.Gaussian()),
        lambda: model.simulate(mtl.Tasks(OLD.x, OLD.y, OLD.g)),
        released.CASES["correlated"].make,
    ):
        with pytest.raises(RuntimeError, match="spawn"):
            use()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for path in sorted(released.FOLDER.glob("*/*.nc")):
        repr(load(path))
        assert not backends_are_initialized(), path
    FITS = {path.stem: load(path) for path in [*FOLDER.glob("*.nc"), *MORE.glob("*.nc")]}
    WRONG_LIKELIHOOD = mtl.load(FOLDER / "custom.nc", released.own_prior, thinner)
    WRONG_PRIOR = mtl.load(MORE / "calls_zoo.nc", custom_priors.heavy_tailed)
    KNOWN = FITS["sources"].predict(OLD)
    for name in FITS.keys() - {"custom"}:
        released.CASES[name].results(FITS[name], adapt=False)
        assert not backends_are_initialized(), name

    in_fork(before_jax_started)
    FITS["point"].adapt(NEW)
    in_fork(after_jax_started)
