"""SVI's minibatches, guides and check of its own approximation."""

from contextlib import nullcontext
from typing import NamedTuple

import custom_priors as own
import examples
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
import saved
from examples import FORMULA
from numpy.testing import assert_allclose
from numpyro.infer import autoguide
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.sampling import candidates, importance, svi
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.default_guide import StructuredGuide
from mtl_ppl.engines.sampling.diagnostics import judge_guide
from mtl_ppl.engines.sampling.student_mixture import DEGREES_OF_FREEDOM, StudentMixture
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.kernels.pareto import smooth

pytestmark = pytest.mark.usefixtures("normal_bound")

TASKS = mtl.Tasks.from_formula(FORMULA, examples.simulate())
# With the variances fixed the posterior is normal, and EM's is exact.
NORMAL = mtl.Model(mtl.Noisy(), mtl.Gaussian(), {"covariance": np.eye(3), "noise_sd": 2})


def assert_near(fit, exact, share):
    shared = mtl.compare_posteriors(fit, exact).shared.filter(like="population", axis=0)
    assert shared["shift"].abs().max() < share
    assert_allclose(shared["sd_ratio"], 1, atol=share)
    assert ((fit.coef - exact.coef) / exact.coef_sd).abs().max(axis=None) < share


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (mtl.Noisy(), mtl.Bernoulli()),
        pytest.param(own.gated, mtl.Gaussian(), marks=pytest.mark.slow),
        pytest.param(mtl.SparseSources(2), mtl.Gaussian(), marks=pytest.mark.slow),
    ],
)
def test_a_pass_over_the_batches_adds_up_to_the_whole_density(prior, likelihood, x64):
    frame, rng = examples.simulate(likelihood), np.random.default_rng(0)
    tasks = mtl.Tasks.from_formula(FORMULA, frame, covariates=own.covariates_for(prior))
    problem = gram_problem(bind(mtl.Model(prior, likelihood), tasks), mtl.SVI())
    (target,), _ = targets_of(problem, 0, False)
    batches = Batches.of(target, 5, rng)
    shared, standard_normal = (
        rng.normal(size=target.num_shared),
        rng.normal(size=(12, target.width)),
    )

    @jax.jit
    def both(target, batches, standard_normal):
        each = jax.vmap(batches.terms, (None, 0, None, 0))
        return each(target, np.arange(3), shared, standard_normal[batches.tasks]), target.terms(
            shared, standard_normal
        )

    (once, per_task), whole = both(target, batches, standard_normal)
    assert_allclose(once.mean(), whole[0])
    assert_allclose(per_task[batches.present], whole[1][batches.tasks[batches.present]])
    assert not per_task[~batches.present].any()


@pytest.mark.parametrize(
    "engine",
    [
        mtl.SVI(),
        mtl.SVI(batch_size=5),
        pytest.param(mtl.SVI(guide=autoguide.AutoMultivariateNormal), marks=pytest.mark.slow),
        pytest.param(mtl.SVI(optimizer=optax.polyak_sgd(0.02, f_min=-1e9)), marks=pytest.mark.slow),
    ],
    ids=lambda engine: engine.name,
)
def test_a_normal_posterior_is_found_and_passes_the_check(engine):
    fit = NORMAL.fit(TASKS, engine, progress=False)
    assert fit.converged
    assert "Pareto k" in repr(fit)
    assert_near(fit, NORMAL.fit(TASKS), 0.15)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_minibatches_reach_the_same_fit_under_a_logistic_likelihood():
    frame = examples.simulate(mtl.Bernoulli(), sizes=[15] * 70)
    whole, batched = (
        examples.fit(frame, likelihood=mtl.Bernoulli(), engine=mtl.SVI(batch_size=size))
        for size in (None, 16)
    )
    assert_near(batched, whole, 0.2)


@pytest.mark.slow
def test_a_hand_written_guide_for_the_plain_model_is_fitted_and_found_rough():
    def guide(tasks):
        for name, shape in {"mean_std": (3,), "common_std": (1,), "coef_raw": (12, 3)}.items():
            mean = numpyro.param(f"{name} mean", np.zeros(shape))
            distribution = dist.Normal(mean, 0.02).to_event(1)
            with numpyro.plate("task", 12) if len(shape) == 2 else nullcontext():
                numpyro.sample(name, distribution)

    with pytest.warns(UserWarning, match="poor approximation"):
        fit = NORMAL.fit(TASKS, mtl.SVI(guide=guide, optimizer=optax.adam(0.003)), progress=False)
    exact = NORMAL.fit(TASKS).population
    assert ((fit.population["mean"] - exact["mean"]).abs() < 0.2 * exact["sd"]).all()
    assert fit.population["sd"]["x1"] < 0.5 * exact["sd"]["x1"]


@pytest.mark.slow
def test_only_the_default_engine_gives_way_to_nuts_when_its_guide_fails(monkeypatch):
    monkeypatch.setattr(svi, "judge_guide", lambda _, log_weights: judge_guide(False, log_weights))
    fit = NORMAL.fit(TASKS, mtl.SVI(), progress=False)
    assert "Sampler: NUTS; run because SVI's guide fits badly" in str(fit)
    assert_near(fit, NORMAL.fit(TASKS), 0.15)
    assert str(saved.reloaded(fit)) == str(fit)
    with pytest.warns(UserWarning, match="SVI did not converge"):
        assert "NUTS;" not in str(NORMAL.fit(TASKS, mtl.SVI(1000), progress=False))


class Funnel(NamedTuple):
    """The log of a Gamma(2) precision, a normal mean with that precision, and any tasks' values.

    The mean's marginal is Student's t with 4 degrees of freedom. The tasks' values follow it.
    """

    coupling: np.ndarray  # by task and coordinate
    num_shared, num_further, is_coupled = 2, 0, False

    num_tasks = property(lambda self: self.coupling.shape[0])
    width = property(lambda self: self.coupling.shape[1])
    size = property(lambda self: 2 + self.coupling.size)

    def terms(self, shared, standard_normal):
        log_precision, mean = shared
        shared_term = 2.5 * log_precision - jnp.exp(log_precision) * (2 + mean**2 / 2)
        return shared_term, -((standard_normal - self.coupling * mean) ** 2).sum(axis=1) / 2


def draws_from_the_start(target):
    guide = StructuredGuide(target, None)
    return guide.sample(guide.start, 2000, np.random.default_rng(0))


@pytest.mark.parametrize("width", [0, 1])
def test_resampling_finds_the_tails_of_a_funnel(width, x64):
    positions, log_weights = draws_from_the_start(Funnel(np.full((3, width), 0.05)))
    levels = np.array([0.01, 0.05, 0.5, 0.95, 0.99])
    ranks = stats.gamma(2, scale=0.5).cdf(np.exp(positions[:, 0])), stats.t(4).cdf(positions[:, 1])
    error = np.sqrt(levels * (1 - levels) / len(positions))
    assert (np.abs(np.quantile(ranks, levels, axis=1).T - levels) < 3 * error).all()
    assert smooth(log_weights).k < 0.5


def test_with_much_data_the_normal_is_kept_and_judged(x64, monkeypatch):
    monkeypatch.setattr(candidates, "_PAIRS_BY_WORK", ())
    positions, log_weights = draws_from_the_start(Funnel(np.zeros((101, 0))))
    assert_allclose(positions.mean(axis=0), 0, atol=1e-12)
    assert smooth(log_weights).k > 0.5


def test_if_few_draws_are_effective_the_normal_is_kept_and_found_rough(x64):
    positions, log_weights = draws_from_the_start(Funnel(np.full((3, 1), 1e6)))
    assert_allclose(positions[:, :2].mean(axis=0), 0, atol=1e-12)
    assert "poor approximation" in judge_guide(True, log_weights).warnings[0]


@pytest.mark.parametrize("num_pairs", [1, 2, 5])
def test_each_candidate_is_standard_normal_and_a_tasks_are_stratified(num_pairs, x64):
    noise = np.random.default_rng(0).normal(size=(num_pairs, 4000, 2))
    values = np.asarray(candidates.spread(noise))
    for one in values:
        assert stats.kstest(one.ravel(), "norm").pvalue > 0.001
        assert abs(np.corrcoef(np.abs(one).T)[0, 1]) < 0.06
    strata = np.sort((2 * num_pairs * stats.norm.cdf(values)).astype(int), axis=0)
    assert (strata == np.arange(2 * num_pairs)[:, None, None]).all()


@pytest.mark.parametrize(("log_tail", "skew"), [(-0.4, 0.5), (0, 0), (0.7, -1)])
def test_a_tasks_proposal_has_the_density_of_its_draws(log_tail, skew, x64):
    proposal = candidates.Proposal(*np.array([[0.3], [-0.5], [log_tail], [skew]]))
    noise = np.linspace(-4, 4, 8001)
    values = np.asarray(proposal.from_noise(noise[:, None]))
    expected = stats.norm.pdf(noise) / np.gradient(values[:, 0], noise, edge_order=2)
    assert_allclose(np.exp(proposal.log_density(values)), expected, rtol=1e-5)
    assert proposal.sd == pytest.approx((values[5000] - values[3000]) / 2)


def test_the_bias_of_a_log_average_is_estimated(x64):
    of_pairs = np.log(np.random.default_rng(0).gamma(4, 1 / 4, (4, 200_000)))
    log_weights = np.vstack([of_pairs, of_pairs])
    plain = candidates.log_marginals(log_weights).mean()
    assert plain == pytest.approx(special.digamma(16) - np.log(16), abs=0.002)
    assert abs(plain + candidates.log_bias(log_weights).mean()) < 0.15 * abs(plain)


def scaled(distribution):
    def prior(space):
        spread = numpyro.sample("spread", dist.LogNormal(0, 1))
        return distribution(np.zeros(1), spread).to_event(1)

    return prior


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "likelihood", "num_tasks"),
    [
        (dist.Normal, mtl.Bernoulli(), 300),
        pytest.param(dist.Normal, mtl.Bernoulli(), 5, marks=pytest.mark.exhaustive),
        pytest.param(dist.Laplace, mtl.Gaussian(), 300, marks=pytest.mark.exhaustive),
    ],
)
def test_the_tasks_own_values_do_not_narrow_their_scale(distribution, likelihood, num_tasks):
    rng, grid = np.random.default_rng(0), np.linspace(-60, 60, 4801)
    if likelihood.exact:
        y = rng.normal(rng.laplace(0, 0.3, (num_tasks, 1)), 1, (num_tasks, 4))
        each, log_prior = stats.norm.logpdf(y[..., None], grid), stats.laplace.logpdf
    else:
        y = rng.binomial(1, special.expit(rng.normal(0, 3, (num_tasks, 1))), (num_tasks, 4))
        each, log_prior = special.log_expit((2 * y[..., None] - 1) * grid), stats.norm.logpdf
    logs = np.linspace(-3, 3.5, 1301)
    marginals = np.exp(log_prior(grid, 0, np.exp(logs)[:, None])) @ np.exp(each.sum(axis=1)).T
    weights = special.softmax(np.log(marginals).sum(axis=1) + stats.norm.logpdf(logs))
    mean = weights @ logs
    sd = np.sqrt(weights @ (logs - mean) ** 2)

    frame = pd.DataFrame({"y": y.ravel(), "g": np.repeat(range(num_tasks), 4)})
    fixed = {"noise_sd": 1.0} if likelihood.exact else {}
    model = mtl.Model(scaled(distribution), likelihood, fixed, standardize=False)
    fit = model.fit(mtl.Tasks.from_formula("y ~ (1 | g)", frame), mtl.SVI(), progress=False)
    found = np.log(fit.draws(2000)["spread"].values)
    assert found.mean() == pytest.approx(mean, abs=0.25 * sd)
    assert found.std() == pytest.approx(sd, rel=0.1)


def test_the_proposal_draws_from_its_density():
    rng = np.random.default_rng(0)
    scale_tril = np.eye(3) + np.tril(rng.uniform(size=(2, 3, 3)))
    mixture = StudentMixture(rng.normal(size=(2, 3)), scale_tril)
    components = [
        stats.multivariate_t(location, tril @ tril.T, DEGREES_OF_FREEDOM, seed=rng)
        for location, tril in zip(*mixture, strict=True)
    ]
    draws = mixture.sample(10_000, rng)
    expected = np.mean([own.pdf(draws) for own in components], axis=0)
    assert_allclose(mixture.log_density(draws), np.log(expected))
    theirs = np.vstack([own.rvs(5000) for own in components])
    assert stats.ks_2samp(*map(mixture.log_density, (draws, theirs))).pvalue > 0.01


def test_draws_with_no_finite_density_get_no_weight():
    weights = importance.normalised(np.array([[0.0, np.nan, -np.inf, np.log(3)], [np.nan] * 4]))
    assert_allclose(weights, [[0.25, 0, 0, 0.75], [0] * 4])
    chosen = importance.resample(weights[0], 8, np.random.default_rng(0))
    assert np.bincount(chosen).tolist() == [2, 0, 0, 6]


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = stats.genpareto(shape).rvs((10, 20_000), random_state=0)
    assert np.mean([smooth(np.log(own)).k for own in weights]) == pytest.approx(shape, abs=0.07)


def test_only_weights_that_are_uneven_and_heavy_tailed_warn():
    heavy = np.log1p(stats.genpareto(1.2).rvs(1000, random_state=0))
    assert "Pareto k is" in judge_guide(True, heavy).warnings[0]
    assert "Pareto k is inf" in judge_guide(True, 1e4 * heavy).warnings[0]
    for even in (np.log1p(1e-6 * np.exp(heavy)), np.zeros(1000)):
        assert not judge_guide(True, even).warnings


def test_refusals_say_what_to_leave_out():
    with pytest.raises(ValueError, match="Leave out batch_size"):
        mtl.Model(mtl.Evolving(), mtl.Gaussian()).fit(TASKS, mtl.SVI(batch_size=4))
    with pytest.raises(ValueError, match="needs the default guide"):
        mtl.SVI(batch_size=4, guide=autoguide.AutoNormal)
    with pytest.raises(ValueError, match="batch_size must be"):
        mtl.SVI(batch_size=0)
    with pytest.raises(TypeError, match="AutoNormal"):
        mtl.SVI(guide="normal")
