"""Which solver a fit gets, how `solver=` overrides that, and what each solver refuses."""

from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pytest
import wide_twins as twins
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines.solver_choice import SOLVERS, choose_solver

NUM_TASKS = 3
GAUSSIAN, ISOTROPIC, SPARSE = mtl.Gaussian(), mtl.Noisy("isotropic"), mtl.JointSparse(2, 1.0)
SCALES = {"slope_scale": 0.4, "noise_sd": 0.6}


def simulate(terms, rows_per_task=10, likelihood=GAUSSIAN):
    """Return rows with this many varying terms, the intercept included."""
    rng = np.random.default_rng(0)
    task = np.arange(NUM_TASKS * rows_per_task) % NUM_TASKS
    X = rng.normal(size=(len(task), terms - 1))
    y = rng.normal(task + X[:, :2].sum(axis=1))
    if likelihood == mtl.Bernoulli():
        y = (y > 1).astype(int)
    elif likelihood == mtl.Poisson():
        y = rng.poisson(np.exp(y / 3))
    return twins.Rows(sparse.csr_array(X), y, task)


def dense_tasks(rows):
    return mtl.Tasks(rows.X.toarray(), rows.y, rows.task)


def chosen(engine, prior=ISOTROPIC, likelihood=GAUSSIAN, priors=None, terms=101, rows_per_task=10):
    tasks = dense_tasks(simulate(terms, rows_per_task, likelihood))
    return choose_solver(bind(mtl.Model(prior, likelihood, priors), tasks), engine).name


def assert_names_its_solver(fit, name):
    assert fit.solver == name
    assert f"Solver: {name} ({SOLVERS[name].description})" in repr(fit).splitlines()


@pytest.mark.parametrize("engine", [mtl.EM(), mtl.MAP()], ids=["EM", "MAP"])
@pytest.mark.parametrize(
    ("terms", "rows_per_task", "expected"),
    [
        (3, 10, "gram"),
        (100, 10, "gram"),
        (101, 10, "wide"),
        (150, 149, "wide"),
        (150, 150, "gram"),
        (300, 400, "gram"),
        (301, 400, "wide"),
    ],
)
def test_the_shape_of_the_data_decides(engine, terms, rows_per_task, expected):
    assert chosen(engine, terms=terms, rows_per_task=rows_per_task) == expected


@pytest.mark.parametrize("terms", [3, 101])
def test_joint_sparse_takes_the_penalised_solver_under_map_only(terms):
    assert chosen(mtl.MAP(), SPARSE, terms=terms) == "penalised"
    assert chosen(mtl.MAP(solver="penalised"), SPARSE, terms=terms) == "penalised"
    assert chosen(mtl.NUTS(), SPARSE, terms=terms) == "gram"


@pytest.mark.parametrize("engine", [mtl.NUTS(), mtl.SVI()], ids=["NUTS", "SVI"])
def test_samplers_take_the_gram_solver_on_wide_data(engine):
    assert chosen(engine) == "gram"


def test_priors_for_its_scales_keep_the_wide_solver():
    priors = {"mean_scale": 0.5, "slope_scale": dist.HalfNormal(1.0), "variance_df": 2.0}
    assert chosen(mtl.EM(), mtl.Noisy("diagonal"), priors=priors) == "wide"


@pytest.mark.parametrize(
    ("prior", "engine", "expected"),
    [(ISOTROPIC, mtl.EM(), "wide"), (SPARSE, mtl.MAP(), "penalised")],
    ids=["wide", "penalised"],
)
def test_a_fit_names_its_solver(prior, engine, expected):
    model = mtl.Model(prior, GAUSSIAN, {"noise_sd": 1.0})
    assert_names_its_solver(model.fit(simulate(101).tasks(), engine), expected)


@pytest.mark.parametrize("engine", [mtl.EM, mtl.MAP])
@pytest.mark.parametrize(("solver", "terms"), [("wide", 3), ("gram", 101)])
def test_a_named_solver_agrees_with_the_default_one(engine, solver, terms):
    # Independent has no mean, so with its scales fixed both solvers fit the same model.
    rows = simulate(terms)
    model = mtl.Model(mtl.Independent(), GAUSSIAN, SCALES, standardize=False)
    named = model.fit(dense_tasks(rows), engine(solver=solver))
    assert_names_its_solver(named, solver)
    assert chosen(engine(), mtl.Independent(), priors=SCALES, terms=terms) != solver

    variances = np.tile(np.r_[2.5, np.full(terms - 1, SCALES["slope_scale"])] ** 2, NUM_TASKS)
    design = twins.expanded(rows, NUM_TASKS)
    mean, cov, evidence = twins.posterior(design, rows.y, np.diag(variances), SCALES["noise_sd"])
    assert_allclose(named.coef.values.ravel(), mean, atol=1e-3 if engine is mtl.MAP else 1e-7)
    if engine is mtl.EM:
        assert_allclose(named.coef_sd.values.ravel() ** 2, np.diagonal(cov), atol=1e-8)
        assert_allclose(named.log_evidence, evidence, atol=1e-6)


@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("prior", [mtl.Pooled(), ISOTROPIC, mtl.Noisy("diagonal")], ids=repr)
def test_the_wide_solver_is_exact_on_few_terms(prior, terms):
    rows = simulate(terms)
    model = mtl.Model(prior, GAUSSIAN, standardize=False)
    fit = model.fit(dense_tasks(rows), mtl.EM(solver="wide"))
    covariance = twins.prior_covariance(fit.shared, NUM_TASKS, terms)
    design = twins.expanded(rows, NUM_TASKS)
    noise_sd = fit.shared["noise_sd"].item()
    mean, cov, _ = twins.posterior(design, rows.y, covariance, noise_sd)
    # The mean has no learned scale, so the evidence is that at its estimate.
    own = np.kron(np.eye(NUM_TASKS), fit.shared.get("covariance", np.zeros((terms, terms))))
    residual = rows.y - design @ np.tile(fit.shared["mean"], NUM_TASKS)
    _, _, evidence = twins.posterior(design, residual, own, noise_sd)
    assert_allclose(fit.coef.values.ravel(), mean, atol=1e-7)
    assert_allclose(fit.coef_sd.values.ravel() ** 2, np.diagonal(cov), atol=1e-8)
    assert_allclose(fit.log_evidence, evidence, atol=1e-6)

    mode = model.fit(dense_tasks(rows), mtl.MAP(solver="wide"))
    assert_allclose(mode.coef.values.ravel(), mean, atol=1e-2)


@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("prior", twins.PRIORS, ids=repr)
def test_the_wide_solver_fits_each_of_its_priors_on_few_terms(prior, terms):
    rows = simulate(terms, rows_per_task=40)
    if isinstance(prior, mtl.Subspace):
        prior = replace(prior, rank=min(prior.rank, terms))  # a higher rank is refused
    fit = mtl.Model(prior, GAUSSIAN).fit(dense_tasks(rows), mtl.EM(solver="wide"))
    assert np.isfinite(fit.coef_sd.values).all()
    # The noise has an sd of 1, and the tasks' levels are 0, 1 and 2.
    fitted = twins.expanded(rows, NUM_TASKS) @ fit.coef.values.ravel()
    assert np.std(rows.y - fitted) < (1.5 if prior == mtl.Pooled() else 1.15)


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ({"prior": mtl.Noisy()}, {}, "a built-in prior with independent entries"),
        ({"likelihood": mtl.Gaussian(per_task=True)}, {}, "no step for Gaussian"),
        (
            {"likelihood": mtl.Bernoulli()},
            {"bound": "jaakkola_jordan"},
            "does not have bound='jaakkola_jordan'",
        ),
        ({"priors": {"mean": dist.Cauchy(0, 1)}}, {}, "the prior of 'mean' to be normal"),
    ],
    ids=["prior", "likelihood", "bound", "priors"],
)
def test_what_the_wide_solver_cannot_fit_goes_to_gram_or_is_refused(model, settings, reason):
    assert chosen(mtl.EM(**settings), **model) == "gram"
    with pytest.raises(ValueError, match=f"The wide solver cannot fit .*{reason}"):
        chosen(mtl.EM(solver="wide", **settings), **model)


@pytest.mark.parametrize(
    ("prior", "solver", "reason"),
    [
        (SPARSE, "gram", "minimum of a penalised loss"),
        (SPARSE, "wide", "a built-in prior with independent entries"),
        (ISOTROPIC, "penalised", "only JointSparse"),
    ],
)
def test_joint_sparse_and_the_penalised_solver_need_each_other(prior, solver, reason):
    with pytest.raises(ValueError, match=f"The {solver} solver cannot fit .*{reason}"):
        chosen(mtl.MAP(solver=solver), prior)


@pytest.mark.parametrize(("engine", "solver"), [(mtl.EM, "penalised"), (mtl.MAP, "narrow")])
def test_an_engine_refuses_a_solver_that_it_does_not_have(engine, solver):
    with pytest.raises(ValueError, match="solver must be"):
        engine(solver=solver)


def test_options_that_a_solver_would_ignore_are_refused():
    tasks = simulate(101).tasks()
    wide = mtl.Model(ISOTROPIC, GAUSSIAN, SCALES)
    penalised = mtl.Model(SPARSE, GAUSSIAN)
    for model, name in [(wide, "wide"), (penalised, "penalised")]:
        earlier = model.fit(tasks, mtl.MAP())
        with pytest.raises(ValueError, match=f"the {name} solver.*init= is refused"):
            model.fit(tasks, mtl.MAP(), init=earlier)
        with pytest.raises(ValueError, match="distributed=True needs EM"):
            model.fit(tasks, mtl.MAP(), distributed=True)
    with pytest.raises(ValueError, match=r"the wide solver.*distributed=True is refused"):
        wide.fit(tasks, mtl.EM(), distributed=True)
    with pytest.raises(ValueError, match="float64 only"):
        wide.fit(tasks, mtl.EM(dtype="float32"))
    with pytest.raises(ValueError, match=r"not made by the gram solver.*init= is refused"):
        wide.fit(tasks, mtl.EM(solver="gram"), init=wide.fit(tasks))
    with pytest.raises(ValueError, match="no evidence that EM could compute"):
        penalised.fit(tasks, mtl.EM())
    with pytest.raises(ValueError, match=r"its own start, so init= is refused"):
        penalised.fit(tasks, mtl.NUTS(), init=penalised.fit(tasks, mtl.MAP()))
    with pytest.raises(
        ValueError, match=r"depends on the other tasks.*distributed=True is refused"
    ):
        mtl.Model(mtl.Evolving(), GAUSSIAN).fit(simulate(3).tasks(), distributed=True)


@pytest.mark.parametrize("likelihood", [GAUSSIAN, mtl.Poisson()], ids=repr)
def test_a_bound_that_does_not_apply_changes_nothing(likelihood):
    tasks = simulate(101, likelihood=likelihood).tasks()
    model = mtl.Model(ISOTROPIC, likelihood, {"slope_scale": 0.05, "mean_scale": 0.05})
    plain = model.fit(tasks, mtl.EM())
    with_bound = model.fit(tasks, mtl.EM(bound="jaakkola_jordan"))
    assert with_bound.solver == plain.solver == "wide"
    assert_array_equal(with_bound.coef, plain.coef)
    assert with_bound.log_evidence == plain.log_evidence
