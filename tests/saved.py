"""Send a fit through a file, and require that nothing about it has changed."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mtl_ppl as mtl


def reloaded(fit, rows=None, **passed):
    """With no `rows`, this saves by default, or with the rows if that is refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fit.nc")
        try:
            fit.save(path, rows=rows)
        except ValueError as error:
            if rows is not None or "rows=True" not in str(error):
                raise
            fit.save(path, rows=True)
        return mtl.load(path, **passed)


def results(fit, data, *y, **task):
    """Return all that a fit says without compiling, given rows with their response."""
    found = {f"shared {name}": x for name, x in fit.shared.items()}
    found |= {f"local {name}": x for name, x in fit.local.items()}
    found |= {name: getattr(fit, name) for name in ("coef", "coef_sd") if hasattr(fit, name)}
    found["population"] = fit.population
    task |= {"new_tasks": "prior"}
    found["mean"], found["interval"] = fit.predict(data, **task), fit.predict_interval(data, **task)
    found["density"] = fit.log_predictive(data, *y, **task)
    return {name: np.ravel(values) for name, values in found.items()}


def assert_same_results(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs[name], tolerance, tolerance, err_msg=name)


def assert_survives(fit, *data, tolerance=0.0, passed=None, **task):
    """The loaded fit says the same, to the last digit, before and after adapting to these rows."""
    rows = True if fit.solver == "wide" else None  # or else its variances would be approximate
    loaded, of = reloaded(fit, rows, **passed or {}), partial(results, **task)
    assert (repr(loaded), loaded.history.tolist()) == (repr(fit), fit.history.tolist())
    assert_same_results(of(loaded, *data), of(fit, *data), tolerance)
    ours, theirs = loaded.adapt(*data, **task), fit.adapt(*data, **task)
    assert repr(ours) == repr(theirs)
    assert_same_results(of(ours, *data), of(theirs, *data), tolerance)


def functions_of(prior):
    """Return what `load` has to be given for this prior."""
    return {} if type(prior).__module__.startswith("mtl_ppl") else {"prior": prior}
