"""JointSparse under MAP reaches the minimum that other solvers find."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, special
from sklearn.linear_model import Lasso, MultiTaskLasso

import mtl_ppl as mtl
from mtl_ppl.kernels.row_norms import shrink

EXPONENTS = [1, 1 + 1e-9, 1.001, 1.5, 2, 5, 1e3, 1e9, 1e300, np.inf]


def norms(rows, p):
    peak = np.abs(rows).max(axis=1) + 1e-300
    return peak * np.linalg.norm(rows / peak[:, None], p, axis=1)


def dual(p):
    return np.inf if p == 1 else 1 / (1 - 1 / p)


def fit(tasks, likelihood, p, strength):
    model = mtl.Model(mtl.JointSparse(p, strength), likelihood, standardize=False)
    return model.fit(tasks, mtl.MAP(), progress=False)


def multioutput(rows, features, tasks):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (rows, features)) + 0.5 * rng.normal(size=(rows, 1))
    return X, 3 + X[:, :5] @ rng.normal(size=(5, tasks)) + rng.normal(size=(rows, tasks))


@pytest.mark.parametrize(
    ("shape", "strength"), [((60, 20, 4), 20.0), ((30, 200, 6), 5.0), ((250, 1500, 12), 40.0)]
)
def test_p_2_is_the_multi_task_lasso(shape, strength):
    X, Y = multioutput(*shape)
    peer = MultiTaskLasso(strength / len(X), tol=1e-10, max_iter=100_000).fit(X, Y)
    ours = fit(mtl.Tasks.from_multioutput(X, Y), mtl.Gaussian(), 2, strength)
    slopes = ours.coef.to_numpy()[:, 1:]
    reached, best = (
        ((Y - model.predict(X)) ** 2).sum() / 2 + strength * norms(coef.T, 2).sum()
        for model, coef in ((ours, slopes), (peer, peer.coef_))
    )
    assert reached == pytest.approx(best, rel=1e-8)
    assert -ours.history[-1] == pytest.approx(reached, rel=1e-10)
    np.testing.assert_array_equal(slopes == 0, peer.coef_ == 0)


def test_p_1_is_a_lasso_for_each_task():
    X, Y = multioutput(40, 80, 3)
    Y[:15, 0] = Y[30:, 2] = np.nan
    coef = fit(mtl.Tasks.from_multioutput(X, Y), mtl.Gaussian(), 1, 4.0).coef.to_numpy()
    for y, own in zip(Y.T, coef, strict=True):
        seen = ~np.isnan(y)
        peer = Lasso(4.0 / seen.sum(), tol=1e-12, max_iter=100_000).fit(X[seen], y[seen])
        np.testing.assert_allclose(own, [peer.intercept_, *peer.coef_], atol=1e-4)
        np.testing.assert_array_equal(own[1:] == 0, peer.coef_ == 0)


class Ragged:
    """Tasks with their own rows, and weights, offsets and a common term."""

    def __init__(self, likelihood, seed, sizes, features, intercept=True):
        rng = np.random.default_rng(seed)
        self.likelihood, self.intercept = likelihood, intercept
        self.task = np.repeat(np.arange(len(sizes)), sizes)
        count = len(self.task)
        self.X = rng.normal(0.5, 1, (count, features)) * (rng.random((count, features)) < 0.7)
        self.z, self.offset = rng.normal(size=(2, count))
        self.weights = rng.uniform(0.5, 2, count)
        eta = (self.X[:, :2] * rng.normal(size=(len(sizes), min(2, features)))[self.task]).sum(1)
        self.trials = rng.integers(2, 5, count) if likelihood == mtl.Binomial() else None
        self.size = 1 if self.trials is None else self.trials
        self.y = rng.normal(eta) if self.squared else rng.binomial(self.size, special.expit(eta))

    @property
    def squared(self):
        return self.likelihood == mtl.Gaussian()

    def fit(self, p, strength, form=np.asarray):
        more = {"weights": self.weights, "offset": self.offset, "trials": self.trials}
        given = form(self.X), self.y, self.task, self.intercept
        tasks = mtl.Tasks(*given, common=self.z[:, None], weight_type="frequency", **more)
        result = fit(tasks, self.likelihood, p, strength)
        coef = result.coef.to_numpy().T
        (common,) = result.population["mean"].drop(result.coef.columns)
        return coef[int(self.intercept) :], np.append(coef[0] * self.intercept, common)

    def loss(self, slopes, free):
        """Return the loss, and its gradients in the slopes and in the unpenalised terms."""
        eta = (self.X * slopes.T[self.task]).sum(axis=1) + free[self.task] + free[-1] * self.z
        eta += self.offset
        if self.squared:
            loss, slope = (self.y - eta) ** 2 / 2, eta - self.y
        else:
            loss = self.size * np.logaddexp(0, eta) - self.y * eta
            slope = self.size * special.expit(eta) - self.y
        by_task = (self.weights * slope)[:, None] * np.eye(slopes.shape[1])[self.task]
        of_free = np.append(by_task.sum(axis=0), self.z @ by_task.sum(axis=1))
        return self.weights @ loss, self.X.T @ by_task, of_free


def general_minimum(data, p, strength, shape):
    """Minimise by SLSQP over bounds on the sizes: one per entry, or at p = ∞ one per feature."""
    size, groups = np.prod(shape), shape[0] if p == np.inf else np.prod(shape)

    def objective(x):
        bounds, slopes, free = np.split(x, [groups, groups + size])
        loss, of_slopes, of_free = data.loss(slopes.reshape(shape), free)
        bounds = bounds.reshape(shape[0], -1)
        own = norms(bounds, p)
        of_bounds = strength * (bounds / own[:, None]) ** (0 if p == np.inf else p - 1)
        return loss + strength * own.sum(), np.r_[of_bounds.ravel(), of_slopes.ravel(), of_free]

    spread, rest = np.eye(groups).repeat(size // groups, axis=0), np.zeros((size, shape[1] + 1))
    matrix = np.block([[spread, sign * np.eye(size), rest] for sign in (1, -1)])
    start = np.r_[np.ones(groups), np.zeros(size + shape[1] + 1)]
    return optimize.minimize(
        objective,
        start,
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(np.where(start > 0, 1e-10, -np.inf)),
        constraints=optimize.LinearConstraint(matrix, 0),
        options={"ftol": 1e-12, "maxiter": 2000},
    ).fun


@pytest.mark.parametrize("p", [1, 1.5, 2, 5, np.inf])
@pytest.mark.parametrize("likelihood", [mtl.Gaussian(), mtl.Bernoulli(), mtl.Binomial()], ids=repr)
def test_a_general_convex_solver_agrees(likelihood, p):
    data = Ragged(likelihood, 0, [20, 30, 45], 6)
    strength = 0.4 * norms(data.loss(*data.fit(p, 1e9))[1], dual(p)).max()
    slopes, free = data.fit(p, strength)
    reached = data.loss(slopes, free)[0] + strength * norms(slopes, p).sum()
    assert reached == pytest.approx(general_minimum(data, p, strength, slopes.shape), rel=1e-6)
    assert 0 < slopes.any(axis=1).sum() < len(slopes)


@given(
    st.sampled_from([mtl.Gaussian(), mtl.Binomial()]),
    st.integers(0, 2**32),
    st.lists(st.integers(8, 40), min_size=1, max_size=5),
    st.integers(1, 60),
    st.booleans(),
    st.sampled_from(EXPONENTS),
    st.floats(0.5, 20),
    st.sampled_from([np.asarray, sparse.csr_array, sparse.csc_matrix]),
)
def test_the_optimality_conditions_hold(
    likelihood, seed, sizes, features, intercept, p, strength, form
):
    data = Ragged(likelihood, seed, sizes, features, intercept)
    slopes, free = data.fit(p, strength, form)
    loss, of_slopes, of_free = data.loss(slopes, free)
    assert np.abs(of_free[0 if intercept else -1 :]).max() < 1e-8
    assert norms(of_slopes, dual(p)).max() <= strength * 1.002
    penalty = strength * norms(slopes, p).sum()
    assert abs(penalty + np.vdot(of_slopes, slopes)) <= 1e-3 * (loss + penalty)


@pytest.mark.parametrize("p", EXPONENTS)
@pytest.mark.parametrize("columns", [1, 7])
def test_the_proximal_map_leaves_a_subgradient(p, columns):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 7)) * 10 ** rng.uniform(-2, 3, (300, 1))
    rows[rng.random(rows.shape) < 0.2], rows[:20, 0] = 0, rows[:20, 1]
    steps = 10 ** rng.uniform(-2, 2, (300, columns))
    result = shrink(rows, steps, p, rng.normal(size=rows.shape))
    pull, kept = (rows - result) / steps, result.any(axis=1)
    assert 20 < kept.sum() < 280
    assert norms(pull, dual(p)).max() < 1 + 1e-7
    np.testing.assert_allclose((pull * result).sum(axis=1), norms(result, p), rtol=1e-7)
