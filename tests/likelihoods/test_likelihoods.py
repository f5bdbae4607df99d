"""Each likelihood on its own, against SciPy's distributions and numerical integration."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Moments
from mtl_ppl.kernels.special import log_rising_ratio
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.custom import CustomParams, Likelihood
from mtl_ppl.likelihoods.cutpoints import Cutpoints
from mtl_ppl.likelihoods.negative_binomial import NegativeBinomial
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.likelihoods.poisson import Poisson
from mtl_ppl.likelihoods.task_noise import Pool, TaskNoise

pytestmark = pytest.mark.usefixtures("x64")

CUTPOINTS = np.array([-1.5, 0.2, 1.3])
TRIALS = 12.0


def student(eta):
    return dist.StudentT(4, eta, numpyro.sample("noise", dist.HalfNormal(2)))


def gamma(eta):
    shape = numpyro.sample("skew", dist.Exponential(0.1))
    return dist.Gamma(shape, shape * jnp.exp(-eta))


class ProportionalOdds(NamedTuple):
    eta: Any

    def cdf(self, y):
        return special.expit(np.r_[-np.inf, CUTPOINTS, np.inf][np.int_(y) + 1] - self.eta)

    def logpmf(self, y):
        return np.log(np.maximum(self.cdf(y) - self.cdf(y - 1), 1e-300))

    def mean(self):
        return sum(y * np.exp(self.logpmf(y)) for y in range(4))


class Case(NamedTuple):
    likelihood: Any
    params: Any
    distribution: Callable[[Any], Any]  # SciPy's, given the predictor
    y: list[float]

    def log_density(self, eta, y):
        distribution = self.distribution(eta)
        return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)

    @property
    def trials(self):
        """A normal likelihood would read them as precision weights."""
        return 1.0 if self.likelihood.takes_precision else TRIALS

    def given(self, components, rows):
        params = jax.tree.map(lambda value: np.stack([value] * components), self.params)
        return RowContext(params, np.full(rows, self.trials), np.zeros((components, rows, 2)))


BUILDERS = {
    "binomial": lambda: Case(
        Binomial(), None, lambda eta: stats.binom(TRIALS, special.expit(eta)), [0, 5, 12]
    ),
    "poisson": lambda: Case(Poisson(), None, lambda eta: stats.poisson(np.exp(eta)), [0, 3, 40]),
    "negative binomial": lambda: Case(
        NegativeBinomial(),
        1.7,
        lambda eta: stats.nbinom(1.7, 1.7 / (1.7 + np.exp(eta))),
        [0, 3, 40],
    ),
    "ordinal": lambda: Case(Ordinal(range(4)), CUTPOINTS, ProportionalOdds, [0, 2, 3]),
    "gamma": lambda: Case(
        Likelihood(gamma),
        CustomParams({"skew": 3.0}, 1.0),
        lambda eta: stats.gamma(3, scale=np.exp(eta) / 3),
        [0.2, 1.0, 9.0],
    ),
    "laplace": lambda: Case(
        Likelihood(lambda eta: dist.Laplace(eta, 0.6)),
        CustomParams({}, 1.0),
        lambda eta: stats.laplace(eta, 0.6),
        [-0.5, 0.9, 5.0],
    ),
    "student": lambda: Case(
        Likelihood(student),
        CustomParams({"noise": 0.6}, 1.0),
        lambda eta: stats.t(4, eta, 0.6),
        [-0.5, 0.9, 5.0],
    ),
    "task noise": lambda: Case(
        TaskNoise(), Pool(0.6, 4.0, 1.0), lambda eta: stats.t(4, eta, 0.6), [-0.5, 0.9, 5.0]
    ),
}
HEAVY_TAILED = ("student", "task noise")
SIMULATED = ("gamma", "laplace", "student")
MEAN, SD = np.array([-0.7, 0.5, 1.2]), np.array([0.3, 0.8, 0.5])

every_case = pytest.mark.parametrize("name", BUILDERS)


def normal_average(function, mean, sd):
    z = np.linspace(-9, 9, 36001)
    return integrate.trapezoid(function(mean + sd * z) * stats.norm.pdf(z), z)


def one_row_each(y, trials=TRIALS):
    """Return a task per response, each with an unused slot whose predictor is huge."""
    real = np.tile([1.0, 0.0], (len(y), 1))
    design = np.tile([[1.0], [1e4]], (len(y), 1, 1))
    y = np.array(y, dtype=float)[:, None] * real
    return ChunkedRows(design, y, real, 0 * real, np.arange(len(y)), trials * real)


@partial(jax.jit, static_argnums=(0, 1))
def expect(likelihood, bound, rows, params, mean, variance):
    """Return the expectation, and its gradients in the parameters, mean and variance."""

    def total(params, mean, variance):
        moments = Moments(mean[:, None], variance[:, None, None], jnp.zeros(0))
        earlier = jnp.zeros((len(mean), likelihood.local_stats_size))
        result = likelihood.expect(rows, params, moments, bound, earlier)
        return result.values.sum(), result

    return jax.grad(total, (0, 1, 2), has_aux=True)(params, mean, variance)[::-1]


@every_case
def test_log_likelihoods_match_scipy(name):
    case = BUILDERS[name]()
    rows, y = one_row_each(case.y, case.trials), np.array(case.y, dtype=float)
    exact = jax.jit(case.likelihood.log_likelihood)(rows, case.params, MEAN[:, None], np.zeros(0))
    assert_allclose(exact.values, case.log_density(MEAN, y), rtol=1e-10)
    if name != "task noise":
        distribution = jax.jit(lambda p: case.likelihood.distribution(MEAN, p, TRIALS).log_prob(y))
        assert_allclose(distribution(case.params), exact.values, rtol=1e-6)


def test_a_precision_weight_narrows_a_row_under_task_noise():
    case, weights = BUILDERS["task noise"](), np.array([0.1, 1.0, 30.0])
    y = np.array(case.y, dtype=float)
    expected = case.log_density(MEAN, MEAN + (y - MEAN) * weights**0.5)
    rows = one_row_each(case.y, weights[:, None])
    exact = jax.jit(case.likelihood.log_likelihood)(rows, case.params, MEAN[:, None], np.zeros(0))
    assert_allclose(exact.values, expected, rtol=1e-10)
    known = NormalMixture(MEAN[None], np.zeros((1, 3)), np.zeros((1, 3)))
    predicted = case.likelihood.log_predictive(known, case.given(1, 3)._replace(trials=weights), y)
    assert_allclose(predicted, expected + np.log(weights) / 2, rtol=1e-6)


@every_case
def test_expectations_match_integration_and_sites_are_their_derivatives(name):
    case = BUILDERS[name]()
    rows = one_row_each(case.y, case.trials)
    result, (by_params, by_mean, by_variance) = expect(
        case.likelihood, "quadrature", rows, case.params, MEAN, SD**2
    )
    truth = np.array(
        [
            normal_average(partial(case.log_density, y=y), mean, sd)
            for y, mean, sd in zip(case.y, MEAN, SD, strict=True)
        ]
    )
    if name in HEAVY_TAILED:
        assert (truth - 0.3 < result.values).all()
        assert (result.values < truth + 1e-4).all()
    else:
        assert_allclose(result.values, truth, atol=2e-5)
    precision, shift = (np.asarray(part)[:, 0] for part in result.sites)
    assert (precision > -1e-12).all()
    assert_allclose(precision, -2 * by_variance, atol=1e-8)
    assert_allclose(shift, by_mean + MEAN * precision, atol=1e-8)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((by_params, result.sites)))


@every_case
def test_the_start_is_finite_and_pulls_towards_the_response(name):
    case = BUILDERS[name]()
    gram = case.likelihood.summarise(one_row_each(case.y, case.trials), 3, 1)
    assert np.isfinite(gram.total).all()
    assert gram.count == 3
    assert (np.diff(gram.tasks.cross.ravel() / gram.tasks.square.ravel()) > 0).all()


def test_the_binomial_quadratic_bound_is_the_looser_one():
    rows = one_row_each([0, 5, 12])
    loose, tight = (
        expect(Binomial(), bound, rows, None, MEAN, SD**2)[0].values
        for bound in ("jaakkola_jordan", "quadrature")
    )
    assert (loose < tight).all()
    known = expect(Binomial(), "jaakkola_jordan", rows, None, MEAN, 0 * SD)[0].values
    assert_allclose(known, stats.binom.logpmf([0, 5, 12], TRIALS, special.expit(MEAN)))


@every_case
@pytest.mark.parametrize("draws", [False, True])
def test_predictions_match_integration(name, draws):
    case, shares = BUILDERS[name](), np.array([0.3, 0.7])
    mean, sd = np.stack([MEAN, MEAN + 1.5]), np.stack([SD, 2 * SD]) * (not draws)
    eta, given = NormalMixture(mean, sd**2, np.log(shares)[:, None] + 0 * mean), case.given(2, 3)

    def average(function, values):
        return np.array(
            [
                shares
                @ [normal_average(partial(function, y=y), *c) for c in zip(m, s, strict=True)]
                for y, m, s in zip(values, mean.T, sd.T, strict=True)
            ]
        )

    def cdf(eta, y):
        return case.distribution(eta).cdf(y)

    y = np.array(case.y, dtype=float)
    density = average(lambda eta, y: np.exp(case.log_density(eta, y)), y)
    tolerance = 2e-3 if name == "laplace" else 1e-6
    assert_allclose(case.likelihood.log_predictive(eta, given, y), np.log(density), atol=tolerance)
    size = TRIALS if name == "binomial" else 1
    expected = average(lambda eta, y: case.distribution(eta).mean(), y) / size
    assert_allclose(case.likelihood.predictive_mean(eta, given), expected, rtol=1e-6)
    for probability in (0.05, 0.5, 0.95):
        cut = case.likelihood.predictive_quantile(eta, given, probability)
        if hasattr(case.distribution(0.0), "logpmf"):
            assert (average(cdf, cut - 1) < probability).all()
            assert (average(cdf, cut) >= probability).all()
        else:
            assert_allclose(
                average(cdf, cut), probability, atol=8e-3 if name in SIMULATED else 1e-4
            )
        centre = case.distribution(eta.quantile(probability)).mean() / size
        assert_allclose(case.likelihood.mean_quantile(eta, given, probability), centre, rtol=1e-6)


@pytest.mark.parametrize("count", [1e3, 1e6, 1e9])
def test_a_huge_count_under_a_vague_predictor_is_log_normal(count):
    eta = NormalMixture(np.full((1, 1), np.log(count) - 1), np.ones((1, 1)), np.zeros((1, 1)))
    limit, given = stats.lognorm(1, scale=count / np.e), RowContext(None, None, np.zeros(0))
    found = Poisson().log_predictive(eta, given, np.array([count]))
    assert_allclose(found, limit.logpdf(count), atol=3e-3)
    assert_allclose(Poisson().predictive_quantile(eta, given, 0.95), limit.ppf(0.95), rtol=2e-3)


def test_a_count_far_from_a_confident_prediction_has_its_true_density():
    eta = NormalMixture(np.zeros((1, 1)), np.full((1, 1), 0.01), np.zeros((1, 1)))
    grid = np.linspace(0, 10, 200001)
    terms = stats.poisson.logpmf(1000, np.exp(grid)) + stats.norm.logpdf(grid, 0, 0.1)
    found = Poisson().log_predictive(eta, RowContext(None, None, np.zeros(0)), np.array([1e3]))
    assert_allclose(found, special.logsumexp(terms) + np.log(grid[1]), atol=1e-6)


@pytest.mark.parametrize("a", [0.01, 3.0, 999.0, 1001.0, 1e8, 1e15])
def test_the_rising_factorial_is_accurate_at_any_size(a):
    assert log_rising_ratio(a, 7.0) == pytest.approx(np.log1p(np.arange(7) / a).sum(), abs=3e-12)


def test_task_noise_is_integrated_out_in_one_batch_or_two():
    y, pool, likelihood = np.array([0.3, -1.2, 2.0, 0.7]), Pool(1.5, 5.0, 2.0), TaskNoise()
    known = Moments(np.zeros((1, 1)), np.zeros((1, 1, 1)), np.zeros(0))

    @jax.jit
    def add(weights, earlier):
        rows = ChunkedRows(
            np.ones((1, 4, 1)), y[None] / pool.unit, weights[None], 0.0, np.zeros(1, int)
        )
        return likelihood.expect(rows, pool, known, "quadrature", earlier)

    first = add(np.array([2.0, 1, 0, 0]), np.zeros((1, 2)))
    second = add(np.array([0.0, 0, 1, 1]), first.local_stats)
    repeated = np.r_[y[0], y]
    joint = stats.multivariate_t(np.zeros(5), 1.5**2 * np.eye(5), df=5).logpdf(repeated)
    assert_allclose(first.values + second.values, joint)

    precision = stats.gamma(5, scale=2 / (5 * 1.5**2 + repeated @ repeated))
    local_stats = np.asarray(first.local_stats + second.local_stats)
    mean = likelihood.local(pool, local_stats, None)["task_noise_sd"]
    assert_allclose(mean, precision.expect(lambda value: value**-0.5))
    draws = jax.jit(likelihood.local)(pool, local_stats.repeat(4000, 0), jax.random.key(0))
    assert stats.kstest(np.asarray(draws["task_noise_sd"]) ** -2, precision.cdf).pvalue > 0.01


def test_task_noise_intervals_hold_under_many_draws():
    case = BUILDERS["task noise"]()
    eta = NormalMixture(np.zeros((500, 1)), np.zeros((500, 1)), np.full((500, 1), -np.log(500)))
    found = case.likelihood.predictive_quantile(eta, case.given(500, 1), 0.95)
    assert_allclose(found, case.distribution(0.0).ppf(0.95), rtol=2e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_the_prior_of_the_cutpoints_is_a_density_that_matches_its_draws(centred):
    distribution = Cutpoints(3 if centred else 2, centred)
    transform = dist.biject_to(distribution.support)
    first = np.linspace(-14, 4, 300) if centred else np.linspace(-45, 45, 300)
    grid = np.stack(np.meshgrid(first, np.linspace(-14, 4, 300)), axis=-1).reshape(-1, 2)

    @jax.jit
    def weigh(grid):
        points = transform(grid)
        log_density = distribution.log_prob(points) + transform.log_abs_det_jacobian(grid, points)
        return points, jnp.exp(log_density), distribution.sample(jax.random.key(0), (20000,))

    points, density, draws = map(np.asarray, weigh(grid))
    mass = density * np.diff(first)[0] * 18 / 299
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert_allclose(mass @ points, draws.mean(axis=0), atol=0.15)
    assert_allclose(mass @ points**2, (draws**2).mean(axis=0), rtol=0.05)


@pytest.mark.parametrize(
    ("y", "levels", "classes"),
    [
        ([10, 2, 1, 2], None, (1, 2, 10)),
        (pd.Categorical([10, 2, 1, 2], [10, 1, 2]), None, (1, 2, 10)),
        (pd.Categorical(["hi", "lo"], ["lo", "mid", "hi"], True), None, ("lo", "mid", "hi")),
        (["hi", "lo"], ["lo", "mid", "hi"], ("lo", "mid", "hi")),
    ],
)
def test_ordinal_classes_follow_their_stated_order(y, levels, classes):
    likelihood, y = Ordinal(levels), pd.Series(y)
    assert likelihood.classes(y) == classes
    assert_array_equal(likelihood.encode(y, classes, None), [classes.index(value) for value in y])


@pytest.mark.parametrize(
    ("likelihood", "y", "trials", "message"),
    [
        (Poisson(), [1, -2], None, "must be counts.*such as -2"),
        (NegativeBinomial(), [1, 0.5], None, "such as 0.5.*offset"),
        (Poisson(), ["a", "b"], None, "needs counts"),
        (Binomial(), [1, 0], None, "needs each row's number of trials"),
        (Binomial(), [0.5, 0.25], [4.0, 4.0], "not their share"),
        (Binomial(), [5, 1], [4.0, 4.0], "more successes than trials in 1 row, such as 5 of 4"),
        (Ordinal(), ["low", "high"], None, "cannot tell the order"),
        (Ordinal(), pd.Categorical(["low", "high"]), None, "cannot tell the order"),
        (Ordinal(), np.arange(500) / 7, None, "use Gaussian"),
        (Ordinal([1, 2]), [1, 3], None, "has the value 3"),
    ],
)
def test_impossible_responses_are_refused(likelihood, y, trials, message):
    y, trials = pd.Series(y), trials and np.array(trials)
    with pytest.raises(ValueError, match=message):
        likelihood.encode(y, likelihood.classes(y), trials)


@pytest.mark.parametrize("levels", [5, "abc", [1], {1, 2}, [1, 1, 2]])
def test_ordinal_levels_must_be_a_list_of_distinct_classes(levels):
    with pytest.raises(ValueError, match="levels"):
        Ordinal(levels)


def test_an_ordinal_simulation_needs_its_levels():
    with pytest.raises(ValueError, match="cannot know the classes"):
        Ordinal().bound_to((), Terms(("Intercept",), (), 0, (0,)))


def samples(name, distribution, **options):
    return lambda eta: dist.Normal(eta + numpyro.sample(name, distribution, **options), 1.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (dist.Normal(), "takes a function"),
        (lambda: dist.Normal(), "one argument"),
        (lambda eta: None, "returned None"),
        (lambda eta: eta, "must return a NumPyro distribution"),
        (lambda eta: dist.Normal(eta).to_event(1), "one number per predictor"),
        (lambda eta: dist.Normal(), "one number per predictor"),
        (lambda eta: dist.Poisson(eta), "'rate' out of range.*link"),
        (lambda eta: dist.Poisson(np.exp(eta)), "Use jax.numpy"),
        (lambda eta: dist.Normal(eta, 1 if eta[0] > 0 else 2), "jnp.where"),
        (lambda eta: dist.Normal(numpyro.sample("e", dist.Normal(eta))), "a value per row"),
        (lambda eta: dist.Normal(eta, numpyro.param("s", 1.0)), "Give it a prior"),
        (samples("k", dist.Bernoulli(0.5)), "discrete site 'k'"),
        (samples("obs", dist.Normal(), obs=1.0), "Return its distribution"),
        (samples("coef", dist.Normal()), "Rename"),
    ],
)
def test_mistakes_in_a_function_are_explained(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Likelihood(function)


def test_a_function_refuses_a_response_outside_its_support():
    with pytest.raises(ValueError, match=r"Likelihood\(gamma\) cannot give .* 1 row, such as -1"):
        Likelihood(gamma).encode(pd.Series([2.0, -1.0]), (), None)


def test_only_additive_noise_gives_the_response_units():
    assert Likelihood(student).has_units
    assert not Likelihood(gamma).has_units
    assert not Likelihood(lambda eta: dist.Normal(jnp.exp(eta), 1.0)).has_units
