"""MAP's modes, against closed forms, scikit-learn and SciPy on the plain NumPyro model."""

import custom_priors
import examples
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import twins
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer.util import constrain_fn, potential_energy
from scipy import optimize, special, stats
from sklearn.linear_model import Lasso, LogisticRegression

import mtl_ppl as mtl

pytestmark = pytest.mark.usefixtures("normal_bound")

slow = pytest.mark.slow

FRAME = examples.simulate()
# The shared sites that only locate the tasks. MAP holds the others where EM left them.
LOCATING = {"mean_std", "common_std", "level", "mean", "effect", "base"}
MIXTURES = (mtl.Clusters, mtl.Duplicated, mtl.Mixture)


def laplace(space, scale):
    return dist.Laplace(0.0, scale).expand([space.num_features]).to_event(1)


def lasso(space):
    return laplace(space, 0.2)


def standard_lasso(space):
    return space.from_standard(laplace(space, numpyro.sample("size", dist.HalfNormal(1))))


def sparse_sites(space):
    """A Laplace site of each kind: one that tasks share, and one that each has."""
    base = numpyro.sample("base", laplace(space, 0.02))
    with space.plate:
        own = numpyro.sample("own", laplace(space, 0.15))
    return space.from_standard(dist.Normal(base + own, 0.05).to_event(1))


def name_of(value):
    return getattr(value, "__name__", None) or repr(value)


def fit_of(model, tasks, seed=0):
    fit = model.fit(tasks, mtl.MAP(), seed, progress=False)
    assert fit.converged
    assert np.diff(fit.history).min(initial=0) > -1e-9
    return fit


def is_laplace(distribution):
    return (
        is_laplace(distribution.base_dist)
        if hasattr(distribution, "base_dist")
        else type(distribution) is dist.Laplace
    )


def scipy_mode(model, tasks, fit, locating):
    """Return the sites at the mode of the NumPyro model, with MAP's variances, by L-BFGS-B.

    A Laplace site is the difference of two parts that are not negative, and each pays its penalty.
    """
    held = {name: x for name, x in examples.sites_of(fit).items() if name not in locating}
    given = handlers.substitute(lambda: model(tasks), held)
    start, kinked = {}, {}

    def examine():
        for name, site in handlers.trace(handlers.seed(given, 0)).get_trace().items():
            if site["type"] == "sample" and not site["is_observed"] and name not in held:
                start[name] = np.zeros(site["value"].shape)
                kinked.update({name: start[name]} if is_laplace(site["fn"]) else {})

    jax.eval_shape(examine)
    point, unravel = ravel_pytree((start, kinked))
    marks = {name: x + (name in kinked) for name, x in start.items()}
    is_part = np.append(ravel_pytree(marks)[0], np.ones(ravel_pytree(kinked)[0].size))

    def joined(point):
        above, below = unravel(point)
        return above | {name: above[name] - below[name] for name in below}

    def energy(point):
        (above, below), values = unravel(point), joined(point)
        total = potential_energy(given, (), {}, values)
        for name, part in below.items():
            fixed = handlers.substitute(given, constrain_fn(given, (), {}, values))
            density = handlers.trace(fixed).get_trace()[name]["fn"].log_prob
            total += (density(values[name]) - density(above[name]) - density(part)).sum()
        return total

    with_gradient = jax.jit(jax.value_and_grad(energy))
    found = optimize.minimize(
        lambda point: jax.tree.map(np.asarray, with_gradient(point)),
        np.asarray(point),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0 if part else None, None) for part in is_part],
        options={"ftol": 0, "gtol": 1e-8, "maxiter": 5000, "maxcor": 40},
    )
    everything = jax.jit(lambda point: constrain_fn(given, (), {}, joined(point), True))
    return held | jax.tree.map(np.asarray, everything(found.x))


def assert_is_the_mode(prior, likelihood=None, frame=FRAME, priors=None, **columns):
    model = mtl.Model(prior, likelihood or mtl.Gaussian(), priors)
    covariates = custom_priors.covariates_for(prior)
    tasks = mtl.Tasks.from_formula(examples.FORMULA, frame, covariates=covariates, **columns)
    fit = fit_of(model, tasks)
    with jax.enable_x64(True):
        # EM cannot tell that the mean of an unknown family only locates it.
        locating = LOCATING - {"mean"} if prior is custom_priors.unknown_family else LOCATING
        mode = scipy_mode(model, tasks, fit, locating)
    for name, ours in {"coef": fit.coef, **fit.local, **fit.shared}.items():
        assert_allclose(ours, mode[name], atol=2e-4, err_msg=name)
        if name in ("sources", "own", "base", "mean"):
            assert_array_equal(ours == 0, mode[name] == 0, err_msg=name)
    return fit


SPARSE = [mtl.SparseSources(2), mtl.SharedComponent("laplace", "laplace")]
SMOOTH = [prior for prior in examples.ZOO if prior not in SPARSE and type(prior) not in MIXTURES]
CUSTOM = ["low_rank", "heavy_tailed", "one_trait", "unknown_family", "shifted_zoo", "by_place"]


@slow
@pytest.mark.parametrize("prior", SMOOTH + [getattr(custom_priors, n) for n in CUSTOM], ids=name_of)
def test_every_prior_gets_its_mode(prior):
    assert_is_the_mode(prior)


@slow
def test_tasks_tied_by_their_local_sites_get_the_same_mode_as_a_matrix_normal():
    priors = custom_priors.by_place, custom_priors.by_place_with_sites
    fixed = {"spread": np.array([2.0, 1.0, 0.5]), "noise_sd": 2.5}
    plain, tied = (
        examples.fit(FRAME, prior, engine=mtl.MAP(), priors=fixed, covariates=custom_priors.PLACES)
        for prior in priors
    )
    assert_allclose(tied.coef, plain.coef, atol=1e-4)


@pytest.mark.slow
def test_sparse_sources_have_exact_zeros_and_keep_them_when_adapted():
    fit = assert_is_the_mode(mtl.SparseSources(2))
    sources = fit.local["sources"].values
    assert 0 < np.count_nonzero(sources) < sources.size
    again = fit.adapt(FRAME.assign(g=FRAME["g"] + 100)).local["sources"].values[len(sources) :]
    assert_array_equal(again == 0, sources == 0)
    assert_allclose(again, sources, atol=1e-8)


@slow
@pytest.mark.parametrize(
    "prior", [mtl.Subspace(2, exponent=1), mtl.Latent(2, dist.Laplace(0, 0.5**0.5))], ids=name_of
)
def test_other_ways_to_write_laplace_sources_give_the_same_zeros(prior):
    priors = prior, mtl.SparseSources(2)
    ours, theirs = (examples.fit(FRAME, p, engine=mtl.MAP()).local["sources"] for p in priors)
    assert (theirs == 0).any()
    assert_array_equal(ours == 0, theirs == 0)
    assert_allclose(ours, theirs, atol=1e-4)


def test_a_shared_component_has_zeros_in_its_base_and_in_each_own_part():
    frame = FRAME.assign(y=FRAME["y"] - 0.81 * FRAME["x2"])
    fit = assert_is_the_mode(SPARSE[1], frame=frame)
    assert fit.shared["mean"].sel(feature="x2") == 0
    assert fit.population.loc["x2", "mean"] == 0
    is_base = fit.coef["x1"] == fit.shared["mean"].sel(feature="x1").item()
    assert 0 < is_base.sum() < len(is_base)


@slow
def test_a_custom_priors_laplace_sites_have_exact_zeros():
    fit = assert_is_the_mode(sparse_sites)
    for values in (fit.shared["base"], fit.local["own"]):
        assert 0 < np.count_nonzero(values) < values.size


@slow
def test_a_laplace_distribution_in_standard_units_has_zero_slopes_and_a_scale_that_stays():
    fit = assert_is_the_mode(standard_lasso)
    assert 0 < (fit.coef[["x1", "x2"]].values == 0).mean() < 1
    assert fit.shared["size"] > 0.1


@slow
def test_a_replaced_mean_has_exact_zeros():
    distribution = dist.Laplace(0, np.array([100, 1, 0.02]))
    fit = assert_is_the_mode(mtl.Noisy(), priors={"mean": distribution})
    assert_array_equal(fit.shared["mean"] == 0, [False, False, True])


def robust(eta):
    return dist.StudentT(8, eta, numpyro.sample("noise", dist.HalfNormal(5)))


@slow
@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (mtl.Evolving(), mtl.Bernoulli()),
        (SPARSE[1], mtl.Poisson()),
        (mtl.Noisy(), mtl.NegativeBinomial()),
        (mtl.Noisy(), mtl.Binomial()),
        (mtl.Independent(), mtl.Ordinal()),
        (mtl.Noisy(), mtl.Likelihood(robust)),
    ],
    ids=name_of,
)
def test_every_likelihood_gets_its_mode(prior, likelihood):
    most = {mtl.Bernoulli: 1, mtl.Binomial: 3, mtl.Ordinal: 3}.get(type(likelihood), 100)
    y = np.clip(np.round((FRAME["y"] - 7) / 3), 0, most)
    frame = FRAME.assign(y=FRAME["y"] if isinstance(likelihood, mtl.Likelihood) else y, n=3)
    columns = {"trials": "n"} if isinstance(likelihood, mtl.Binomial) else {}
    assert_is_the_mode(prior, likelihood, frame, **columns)


@slow
def test_a_noise_level_per_task_is_integrated_out():
    fit = examples.fit(FRAME, likelihood=mtl.Gaussian(per_task=True), engine=mtl.MAP())
    (mean, covariance, common), shared = twins.shared_values(fit), fit.shared
    for task, rows in FRAME.groupby("g"):
        scale = shared["noise_sd"].item() ** 2 * np.eye(len(rows))
        noise = stats.multivariate_t(shape=scale, df=shared["noise_df"].item())

        def cost(coef, rows=rows, noise=noise):
            residual = rows["y"] - rows["z"] * common[0] - twins.design(rows) @ coef
            prior = stats.multivariate_normal(mean, covariance).logpdf(coef)
            return -prior - noise.logpdf(residual.values)

        assert_allclose(fit.coef.loc[task], optimize.minimize(cost, mean).x, atol=1e-4)


def columns(sizes, seed=0):
    """Return correlated columns that are off centre, each row's task, and a sparse predictor."""
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(task), 8)) + rng.normal(1, 1, (len(task), 1))
    coef = rng.normal(size=(len(sizes), 8)) * (rng.random((len(sizes), 8)) < 0.4)
    return x, task, (x * coef[task]).sum(axis=1)


def test_a_laplace_prior_is_the_lasso():
    x, task, eta = columns([1, 4, 15, 60])
    x[:, 0] += 200
    y = np.random.default_rng(1).normal(eta)
    model = mtl.Model(lasso, mtl.Gaussian(), {"noise_sd": 0.7})
    fit = fit_of(model, mtl.Tasks(x, y, task=task))
    for k, coef in enumerate(fit.coef.values):
        design = np.c_[np.ones(len(x)), x][task == k]
        peer = Lasso(0.7**2 / 0.2 / len(design), fit_intercept=False, tol=1e-14, max_iter=10**6)
        peer.fit(design, y[task == k])
        assert_array_equal(coef == 0, peer.coef_ == 0)
        assert_allclose(coef, peer.coef_, atol=1e-7)


def test_under_bernoulli_it_is_l1_logistic_regression_even_for_separated_or_added_tasks():
    x, task, eta = columns([30, 80, 200, 80])
    y = np.random.default_rng(1).binomial(1, special.expit(eta))
    y[task == 0] = x[task == 0, 2] > 1
    old, new = task < 3, task == 3
    tasks = mtl.Tasks(x[old], y[old], task=task[old], intercept=False)
    fit = fit_of(mtl.Model(lasso, mtl.Bernoulli()), tasks).adapt(x[new], y[new], task=task[new])
    for k, coef in enumerate(fit.coef.values):
        peer = LogisticRegression(
            C=0.2, l1_ratio=1, solver="saga", fit_intercept=False, tol=1e-10, max_iter=10**5
        ).fit(x[task == k], y[task == k])
        assert_array_equal(coef == 0, peer.coef_[0] == 0)
        assert_allclose(coef, peer.coef_[0], atol=1e-6)
        ours = fit.predict_proba(x, task=np.full(len(x), k))
        assert_allclose(ours, peer.predict_proba(x), atol=1e-5)


@slow
def test_a_likelihood_with_a_kink_gives_the_linear_programme():
    x, task, eta = columns([10, 25, 40])
    y = np.random.default_rng(1).laplace(eta)
    model = mtl.Model(lasso, mtl.Likelihood(lambda eta: dist.Laplace(eta, 1.0)))
    fit = fit_of(model, mtl.Tasks(x, y, task=task, intercept=False))
    for k, coef in enumerate(fit.coef.values):
        terms = np.c_[x[task == k], np.eye((task == k).sum())]
        costs = np.tile(np.where(np.arange(terms.shape[1]) < 8, 1 / 0.2, 1), 2)
        parts = optimize.linprog(costs, A_eq=np.c_[terms, -terms], b_eq=y[task == k]).x
        assert_allclose(coef, np.subtract(*parts.reshape(2, -1))[:8], atol=2e-3)


def sparse_factor(space):
    basis = numpyro.sample("basis", dist.Laplace(0.0, 0.1).expand([8, 1]).to_event(2))
    return dist.LowRankMultivariateNormal(jnp.zeros(8), basis, jnp.full(8, 0.04))


@pytest.mark.parametrize(
    ("prior", "rate"),
    [(mtl.SparseBasis(2), 4.0), pytest.param(sparse_factor, 10.0, marks=slow)],
    ids=name_of,
)
@pytest.mark.slow
def test_a_laplace_basis_is_the_exact_lasso_solution_with_the_sources_integrated_out(prior, rate):
    rng = np.random.default_rng(0)
    x, true = rng.normal(size=(20, 6, 8)), np.eye(8)[:, :2] * [1.2, 0.8]
    y = rng.normal(np.einsum("knf,kf->kn", x, rng.normal(size=(20, 2)) @ true.T))
    tasks = mtl.Tasks(np.vstack(x), y.ravel(), task=np.arange(120) // 6, intercept=False)
    shared = fit_of(mtl.Model(prior, mtl.Gaussian(), standardize=False), tasks).shared
    basis, noise = shared["basis"].values, shared["noise_sd"].item() ** 2 * np.eye(6)
    covariance = basis @ basis.T + np.asarray(shared.get("covariance", 0.04 * np.eye(8)))
    residual = y - x @ np.asarray(shared.get("mean", np.zeros(8)))
    inverse = np.linalg.inv(x @ covariance @ x.mT + noise)
    pull = x.mT @ inverse @ residual[:, :, None]
    information = x.mT @ inverse @ x
    of_mean = np.linalg.inv(information.sum(axis=0) + np.eye(8) / 25) * ("mean" in shared)
    slope = (pull @ pull.mT - information + information @ of_mean @ information).sum(axis=0) @ basis
    assert (basis == 0).sum() > 1
    assert np.abs(basis).max() > 0.5
    assert (np.abs(slope[basis == 0]) < rate).all()
    assert_allclose(slope[basis != 0], rate * np.sign(basis[basis != 0]), atol=1e-2)


def covariance_given_labels(prior, shared, label):
    """Return the prior covariance of all the coefficients, tasks by tasks by terms by terms."""
    same, own = (label[:, None] == label)[..., None, None], np.eye(len(label))[..., None, None]
    wide, values = 25 * np.eye(3), {name: x.values for name, x in shared.items()}
    if isinstance(prior, mtl.Clusters):
        scatter = np.diag([2.5**2, 4 / 3, 4 / 3])
        within = np.broadcast_to(values["covariance"], (2, 3, 3))[label]
        return wide - scatter + same * scatter + own * within
    if prior is custom_priors.gated:
        return (4 * same + own * values["sd"] ** 2) * np.eye(3)
    if isinstance(prior, mtl.Mixture):
        within = values["1.basis"] @ values["1.basis"].T + values["1.covariance"]
        return same * wide + own * label[:, None, None] * within
    if prior.rank is None:
        return wide + same * values["covariance"]
    return wide + same * (values["basis"] @ values["basis"].T) + own * values["covariance"]


def grouped():
    frame = examples.simulate(sizes=[2] + [11] * 11)
    noise = np.random.default_rng(0).normal(size=len(frame))
    return frame.assign(
        y=noise + frame["z"] + (frame["g"] % 2) * (3 + frame["g"] // 6) * frame["x1"]
    )


@pytest.mark.parametrize(
    "prior",
    [
        pytest.param(prior, marks=() if prior == mtl.Duplicated() else slow)
        for prior in [*(p for p in examples.ZOO if type(p) in MIXTURES), custom_priors.gated]
    ],
    ids=name_of,
)
def test_a_mixture_gives_the_mode_under_each_tasks_likeliest_component(prior):
    frame, model = grouped(), mtl.Model(prior, mtl.Gaussian(), standardize=False)
    covariates = custom_priors.covariates_for(prior)
    tasks = mtl.Tasks.from_formula(examples.FORMULA, frame, covariates=covariates)
    fit = fit_of(model, tasks, seed=3)
    membership, g, x = fit.local["membership"].values, frame["g"].values, twins.design(frame)
    label = membership.argmax(axis=1)
    assert_array_equal(membership, np.eye(membership.shape[1])[label])
    assert len(set(label)) > 1
    assert fit.coef.equals(fit_of(model, tasks, seed=3).coef)

    with_rows = np.einsum(
        "knfg,ng->knf", covariance_given_labels(prior, fit.shared, label)[:, g], x
    )
    of_rows = np.einsum("mnf,mf->mn", with_rows[g], x) + 25 * np.outer(frame["z"], frame["z"])
    of_rows += fit.shared["noise_sd"].item() ** 2 * np.eye(len(g))
    assert_allclose(fit.coef, np.linalg.solve(of_rows, frame["y"]) @ with_rows, atol=1e-5)


def test_a_new_task_repeats_an_atom_or_takes_a_vacant_one():
    frame, model = grouped(), mtl.Model(mtl.Duplicated(), mtl.Gaussian(), standardize=False)
    fit = fit_of(model, mtl.Tasks.from_formula(examples.FORMULA, frame))
    twin = frame[frame["g"] == 3].assign(g=50)
    stranger = twin.assign(g=51, y=twin["y"] - 12 * twin["x1"])
    coef = fit.adapt(pd.concat([twin, stranger])).coef
    shared = (*twins.shared_values(fit), fit.shared["noise_sd"].item())
    assert_allclose(coef.loc[50], fit.coef.loc[3])
    assert_allclose(coef.loc[51], twins.task_posterior(stranger, *shared)[0])


@slow
def test_a_local_scale_does_not_collapse():
    def own_scale(space):
        with space.plate:
            size = numpyro.sample("size", dist.HalfNormal(1))
            own = numpyro.sample("own", dist.Laplace(jnp.zeros(3), size[:, None]).to_event(1))
        return space.from_standard(dist.Delta(own, event_dim=1))

    fit = examples.fit(FRAME, own_scale, engine=mtl.MAP())
    # In logs, the scale's density less Σ |own| / size is highest where this holds.
    size, total = fit.local["size"].values, np.abs(fit.local["own"].values).sum(axis=1)
    assert_allclose(size**2, 1 + total / size, rtol=1e-6)
