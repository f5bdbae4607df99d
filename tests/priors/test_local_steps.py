"""Each E-step for local sites, against sums and integrals in NumPy."""

import itertools
from functools import partial

import examples
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import twins
from custom_priors import spread, wide_mean
from gallery_tasks import Simulated
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl import binding
from mtl_ppl.core import local_steps
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.fit import state_of

FRAME, ML = examples.simulate(), mtl.EM(hyperprior=False)
TASKS = mtl.Tasks.from_formula(examples.FORMULA, FRAME)
SD = np.array([2.0, 1.2, 0.5])
slow = pytest.mark.slow


def switch(space):
    mean, share = wide_mean(space), sample("share", dist.Beta(2, 2))
    with space.plate:
        is_wide = sample("is_wide", dist.Bernoulli(share))
    return dist.Normal(mean, jnp.where(is_wide[:, None], 2.0, 0.5) * SD).to_event(1)


def spikes(space, spike=0.05):
    mean = wide_mean(space)
    with space.plate:
        used = sample("used", dist.Bernoulli(0.6).expand([space.num_features]).to_event(1))
    return dist.Normal(mean, jnp.where(used, 1.0, spike) * spread(space)).to_event(1)


def student(space):
    return dist.MultivariateStudentT(3, wide_mean(space), np.diag(SD))


def student_by_its_scale(space):
    mean = wide_mean(space)
    with space.plate:
        precision = sample("precision", dist.Gamma(1.5, 1.5))
    return dist.Normal(mean, SD * precision[:, None] ** -0.5).to_event(1)


def traits(space, first=dist.Normal, through=lambda x: x):
    mean = wide_mean(space)
    with space.plate:
        a, b = sample("a", first(1.0, 2.0)), sample("b", dist.Normal())
        numpyro.deterministic("sum", a + b)
    return dist.Normal(mean + through(a)[:, None] * SD + b[:, None], 0.5).to_event(1)


def exact(fit, nodes, frame=FRAME):
    """Sum over (log weight, mean, covariance) nodes. Return the evidence, chances and moments."""
    total, chances, means, sds = 0.0, [], [], []
    noise = fit.shared["noise_sd"].item()
    for _, rows in frame.groupby("g"):
        X, y = twins.design(rows), (rows["y"] - rows["z"] * fit.shared["common"].item()).to_numpy()
        terms, first, second = [], [], []
        for log_weight, mean, cov in nodes:
            marginal = X @ cov @ X.T + noise**2 * np.eye(len(y))
            terms.append(log_weight + stats.multivariate_normal(X @ mean, marginal).logpdf(y))
            gain = np.linalg.solve(marginal, X @ cov).T
            first.append(mean + gain @ (y - X @ mean))
            second.append(np.diag(cov - gain @ X @ cov) + first[-1] ** 2)
        total += special.logsumexp(terms)
        chances.append(special.softmax(terms))
        means.append(chances[-1] @ first)
        sds.append(np.sqrt(chances[-1] @ second - means[-1] ** 2))
    return total, np.array(chances), np.array(means), np.array(sds)


def step_of(prior, tasks=TASKS):
    problem = binding.bind(mtl.Model(prior, mtl.Gaussian()), tasks)
    return gram_problem(problem, mtl.EM()).joint.local_step.value


def test_a_discrete_site_is_summed_out():
    fit = examples.fit(FRAME, switch, engine=ML, priors={"share": 0.3})
    mean = fit.shared["mean"].values
    nodes = [(np.log(p), mean, np.diag((k * SD) ** 2)) for p, k in [(0.7, 0.5), (0.3, 2.0)]]
    evidence, chances, means, _ = exact(fit, nodes)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert_allclose(fit.local["is_wide"], chances[:, 1], atol=1e-8)
    assert_allclose(fit.coef, means, atol=1e-7)
    assert set(fit.local) == {"is_wide"}


@slow
def test_classes_are_the_mixture_that_they_stand_for():
    def means_and_weights(space):
        shape = 2, space.num_features
        means = sample("means", dist.Normal(0, 2).expand(shape).to_event(2))
        return means, dist.Categorical(sample("weights", dist.Dirichlet(jnp.full(2, 5.0))))

    def by_site(space):
        means, classes = means_and_weights(space)
        with space.plate:
            return space.from_standard(dist.Normal(means[sample("kind", classes)], 0.2).to_event(1))

    def by_mixture(space):
        means, classes = means_and_weights(space)
        return space.from_standard(
            dist.MixtureSameFamily(classes, dist.Normal(means, 0.2).to_event(1))
        )

    tasks = Simulated.of("sparse_clusters", 40, 10, 3, seed=1).tasks()
    ours, theirs = (mtl.Model(x, mtl.Gaussian()).fit(tasks) for x in (by_site, by_mixture))
    assert ours.history[-1] == pytest.approx(theirs.history[-1], abs=1e-6)
    assert_allclose(ours.local["kind"], theirs.local["membership"], atol=1e-4)
    assert_allclose(ours.population, theirs.population, rtol=1e-4)
    new = Simulated.of("sparse_clusters", 41, 10, 3, seed=2).frame[-10:]
    assert_allclose(*(x.adapt(new).coef for x in (ours, theirs)), atol=1e-3)
    sampled = mtl.Model(by_site, mtl.Gaussian()).fit(tasks, mtl.NUTS(4, 200, 300))
    assert sampled.converged  # though its chains may number the classes differently
    assert_allclose(np.unique(sampled.draws(20)["kind"]), [0, 1])
    assert sampled.to_arviz().posterior["kind"].shape == (4, 300, 40, 2)


@pytest.mark.parametrize("prior", [student, pytest.param(student_by_its_scale, marks=slow)])
def test_one_scale_matches_quadrature(prior):
    frame = FRAME.assign(y=FRAME["y"] + 80 * (FRAME["g"] == 7))  # one task is far out
    fit = examples.fit(frame, prior, engine=ML)
    precisions = np.geomspace(1e-7, 60, 200)
    log_weights = special.log_softmax(
        stats.gamma(1.5, scale=1 / 1.5).logpdf(precisions) + np.log(precisions)
    )
    mean = fit.shared["mean"].values
    nodes = [(x, mean, np.diag(SD**2) / w) for x, w in zip(log_weights, precisions, strict=True)]
    evidence, chances, means, sds = exact(fit, nodes, frame)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-3)
    assert_allclose(fit.coef, means, atol=1e-3)
    if prior is student_by_its_scale:
        assert_allclose(fit.local["precision"], chances @ precisions, rtol=1e-3)
    # A task of one or two rows has a variance that its far tail decides.
    units = state_of(fit).posterior.joint.units.varying(np.zeros(1))
    at_mean = state_of(fit).posterior.tasks.cov[0]
    ours = np.sqrt(np.einsum("fa,kab,fb->kf", units.matrix, at_mean, units.matrix))
    assert (ours[2:] >= 0.999 * sds[2:]).all()  # ours adds the uncertainty of the mean
    assert_allclose(ours[2:, 1:], sds[2:, 1:], rtol=0.12)


def test_normal_sites_in_the_mean_are_integrated_exactly():
    fit = examples.fit(FRAME, traits, engine=ML)
    cov = 4 * np.outer(SD, SD) + 1 + 0.25 * np.eye(3)
    evidence, _, means, _ = exact(fit, [(0.0, fit.shared["mean"].values + SD, cov)])
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert_allclose(fit.coef, means, atol=1e-7)
    gaps = means - fit.shared["mean"].values - SD
    assert_allclose(fit.local["a"], 1 + gaps @ np.linalg.solve(cov, 4 * SD), atol=1e-7)
    assert_allclose(fit.local["sum"], fit.local["a"] + fit.local["b"])
    assert_allclose(fit.population["mean"][["Intercept", "x1", "x2"]], fit.shared["mean"] + SD)


@slow
def test_laplace_sites_in_the_mean_are_the_zoos_sources():
    def by_sites(space):
        mean, basis = mtl.parts.mean(space), mtl.parts.basis(space, 2)
        with space.plate:
            sources = jnp.stack([sample(name, dist.Laplace()) for name in "ab"], axis=1)
        return space.from_standard(dist.Normal(mean + sources @ basis.T, 0.2).to_event(1))

    def by_structure(space):
        mean, basis = mtl.parts.mean(space), mtl.parts.basis(space, 2)
        return space.from_standard(
            mtl.parts.LatentStructure(mean, basis, dist.Laplace(), 0.2 * np.eye(3))
        )

    theirs = examples.fit(FRAME, by_structure)
    ours = mtl.Model(by_sites, mtl.Gaussian()).fit(TASKS, init=theirs)
    assert ours.history[-1] == pytest.approx(theirs.history[-1], abs=1e-6)
    assert_allclose(ours.local["b"], theirs.local["sources"][:, 1], atol=1e-3)


@slow
@pytest.mark.parametrize("spike", [pytest.param(0.05, marks=pytest.mark.exhaustive), 0.0])
def test_the_termwise_bound_lies_just_below_the_sum_over_combinations(spike, monkeypatch):
    frame = FRAME.assign(x1=FRAME["x1"] - 1, x2=FRAME["x2"] + 2)
    summed = examples.fit(frame, partial(spikes, spike=spike), engine=ML, priors={"spread": SD})
    mean = summed.shared["mean"].values
    used = np.array(list(itertools.product([0, 1], repeat=3)))
    nodes = [
        (stats.bernoulli(0.6).logpmf(z).sum(), mean, np.diag(np.where(z, SD, spike * SD) ** 2))
        for z in used
    ]
    evidence, chances, means, sds = exact(summed, nodes, frame)
    assert summed.log_evidence == pytest.approx(evidence, abs=1e-8)

    monkeypatch.setattr(local_steps, "_FEW_COMBINATIONS", 1)
    fixed = {name: summed.shared[name].values for name in summed.shared} | {"spread": SD}
    bound = examples.fit(frame, partial(spikes, spike=spike), engine=ML, priors=fixed)
    assert state_of(bound).posterior.joint.local_step.value == "termwise"
    assert evidence - 0.15 * 12 < bound.log_evidence < evidence
    assert np.abs(bound.local["used"] - chances @ used).mean() < 0.05
    assert (np.abs(bound.coef - means) / sds).mean(axis=None) < 0.1
    # The samplers do not use the bound.
    sampled = examples.fit(
        frame, partial(spikes, spike=spike), engine=mtl.NUTS(2, 200, 800), priors=fixed
    )
    assert_allclose(sampled.local["used"], chances @ used, atol=0.07)
    assert (np.abs(sampled.coef - means) < 0.15 * sds).all(axis=None)


@slow
def test_the_termwise_bound_is_exact_if_nothing_is_in_doubt(monkeypatch):
    monkeypatch.setattr(local_steps, "_FEW_COMBINATIONS", 1)
    ours = examples.fit(FRAME, partial(spikes, spike=1.0))
    normal = examples.fit(FRAME, lambda s: dist.Normal(wide_mean(s), spread(s)).to_event(1))
    assert state_of(ours).posterior.joint.local_step.value == "termwise"
    assert ours.history[-1] == pytest.approx(normal.history[-1], abs=1e-6)
    assert_allclose(ours.coef, normal.coef, atol=2e-3)
    assert_allclose(ours.population, normal.population, rtol=1e-3)


@slow
@pytest.mark.exhaustive
def test_a_slab_may_be_written_as_a_normal_site(monkeypatch):
    def by_product(space):
        mean, sd = wide_mean(space), spread(space)
        with space.plate:
            used = sample("used", dist.Bernoulli(0.6).expand([3]).to_event(1))
            size = sample("size", dist.Normal(0, sd).to_event(1))
        return dist.Delta(mean + used * size, event_dim=1)

    monkeypatch.setattr(local_steps, "_FEW_COMBINATIONS", 1)
    ours, theirs = (examples.fit(FRAME, x) for x in (by_product, partial(spikes, spike=0.0)))
    assert state_of(ours).posterior.joint.local_step.value == "termwise"
    assert ours.history[-1] == pytest.approx(theirs.history[-1], abs=1e-5)
    assert_allclose(ours.local["used"], theirs.local["used"], atol=1e-3)


def scaled_unevenly(space):
    with space.plate:
        own = sample("own", dist.HalfNormal())
    return dist.Normal(space.location, jnp.hypot(own[:, None], SD)).to_event(1)


def scales_of_terms(space, mixing=np.eye(3), power=1, shift=0.0):  # noqa: B008
    with space.plate:
        own = sample("own", dist.HalfCauchy().expand([3]).to_event(1))
    return dist.Normal(shift * own, own**power @ mixing).to_event(1)


@slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("prior", "step"),
    [
        (partial(traits, first=dist.Laplace), "sources"),
        (partial(traits, first=dist.Gumbel), "generic"),
        (partial(traits, through=jnp.tanh), "generic"),
        (partial(traits, through=jnp.floor), "generic"),
        (partial(traits, through=lambda x: jnp.minimum(x, 1e3)), "generic"),
        (partial(traits, through=jnp.cumsum), "generic"),
        (scaled_unevenly, "generic"),
        (partial(scales_of_terms, power=8), "generic"),
        (partial(scales_of_terms, shift=1.0), "generic"),
        (scales_of_terms, "termwise"),
        (partial(scales_of_terms, mixing=np.eye(3) + 0.01), "generic"),
    ],
)
def test_a_step_is_taken_only_where_it_is_right(prior, step):
    assert step_of(prior) == step


def many_switches(space, through):
    with space.plate:
        used = sample("used", dist.Bernoulli(0.5).expand([9]).to_event(1))
    return dist.Normal(space.location, through(used + 1.0)).to_event(1)


@slow
def test_what_cannot_be_summed_out_is_refused():
    rng = np.random.default_rng(0)
    tasks = mtl.Tasks(rng.normal(size=(60, 8)), rng.normal(size=60), np.arange(60) % 6)
    for through, given, message in [
        (lambda x: x[:, ::-1], tasks, "512 combinations"),
        (lambda x: x[:, :3], TASKS, "512 combinations"),
        (lambda x: x[::-1], tasks, "depend on each other"),
    ]:
        with pytest.raises(ValueError, match=message):
            mtl.Model(partial(many_switches, through=through), mtl.Gaussian()).fit(given)
    with pytest.raises(ValueError, match=r"discrete local sites.*Use EM"):
        examples.fit(FRAME, switch, engine=mtl.MAP())


@slow
def test_a_switch_on_a_normal_site_is_exact():
    def prior(space):
        mean = wide_mean(space)
        with space.plate:
            moves, size = sample("moves", dist.Bernoulli(0.4)), sample("size", dist.Normal())
        return dist.Normal(mean + (moves * size)[:, None] * SD, 1.0).to_event(1)

    fit = examples.fit(FRAME, prior, engine=ML)
    mean = fit.shared["mean"].values
    nodes = [(np.log(0.6), mean, np.eye(3)), (np.log(0.4), mean, np.eye(3) + np.outer(SD, SD))]
    evidence, chances, _, _ = exact(fit, nodes)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert_allclose(fit.local["moves"], chances[:, 1], atol=1e-8)


@slow
@pytest.mark.parametrize("prior", [student, scales_of_terms])
def test_a_new_task_has_the_chances_of_the_priors_own_draws(prior):
    """The variance of these priors would put every chance at a half."""
    frame = examples.simulate(mtl.Bernoulli())
    priors = {"mean": [4.0, 0, 0]} if prior is student else {}
    fit = examples.fit(frame, prior, mtl.Bernoulli(), priors=priors | {"common": [1.0]})
    row, rng = frame[:1].assign(g=99, x1=0.0, x2=0.0, z=3.0), np.random.default_rng(0)
    if prior is student:
        intercepts = 4 + SD[0] * rng.standard_t(3, 10**5)
    else:
        intercepts = rng.normal(0, np.abs(rng.standard_cauchy(10**5)))
    expected = special.expit(intercepts + 3).mean()
    assert fit.predict(row, new_tasks="prior").item() == pytest.approx(expected, abs=0.04)
