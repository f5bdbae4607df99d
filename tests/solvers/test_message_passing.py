"""The wide solver on indicators and on huge counts, against exact answers."""

import numpy as np
import pytest
import wide_twins as twins
from numpy.testing import assert_allclose
from scipy import sparse, special

import mtl_ppl as mtl
from mtl_ppl.solvers.wide import form, message_passing, route
from mtl_ppl.solvers.wide.message_passing import Connections, pass_messages


def ratings(per_row=1, users=30, movies=120, each=20):
    """Return rows of indicators, none of which a task has twice."""
    rng = np.random.default_rng(0)
    seen = np.array([rng.permutation(movies)[: each * per_row] for _ in range(users)])
    X = np.eye(movies)[seen.reshape(-1, per_row)].sum(axis=1)
    user = np.repeat(np.arange(users), each)
    y = X @ rng.normal(0, 0.5, movies) + rng.normal(0, 0.4, users)[user] + rng.normal(size=len(X))
    return twins.Rows(sparse.csr_array(X), y, user)


@pytest.mark.parametrize("as_given", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("precision", [1.0, 1e6])
def test_messages_are_exact_on_a_design_with_no_loops(precision, as_given):
    X = np.c_[np.ones(6), np.kron(np.eye(6), [1.0, -2.0])]
    prior = np.linspace(0.5, 2, 13)[None]
    links = Connections(as_given(X**2), np.arange(13) > 0, np.arange(6), np.zeros(6, int), 1)
    messages = pass_messages(prior, np.full(6, precision), links, None)
    posterior = np.diag(1 / prior[0]) + precision * X.T @ X
    variance = 1 / (1 / prior + messages.coef_precision)
    assert_allclose(variance[0], np.diagonal(np.linalg.inv(posterior)), rtol=1e-6)
    assert_allclose(messages.log_det, np.linalg.slogdet(posterior * prior).logabsdet, rtol=1e-6)


@pytest.mark.parametrize(
    ("per_row", "room", "as_given"),
    [(1, 10**6, sparse.csr_array), (1, 0, sparse.csr_array.toarray), (4, 10**6, sparse.csr_array)],
)
def test_indicators_keep_their_noise_under_the_diagonal_form(per_row, room, as_given, monkeypatch):
    X, y, user = ratings(per_row)
    tasks = mtl.Tasks(as_given(X), y, user)
    model = mtl.Model(mtl.SharedComponent(), mtl.Gaussian())
    exact = model.fit(tasks)
    assert "log evidence = " in repr(exact)
    monkeypatch.setattr(route, "_MOST_WORK", 0)
    monkeypatch.setattr(message_passing, "_MOST_MESSAGES", room)
    fit = model.fit(tasks)
    assert fit.converged
    for name in ("noise_sd", "slope_scale", "mean_scale", "intercept_scale"):
        assert_allclose(fit.shared[name], exact.shared[name], rtol=0.1)
    assert abs(fit.log_evidence - exact.log_evidence) < 0.01 * len(y)


def test_a_failed_linear_solve_is_named(monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", 0)
    monkeypatch.setattr(form, "_MAX_STEPS", 0)
    with pytest.warns(UserWarning, match="a linear system could not be solved") as caught:
        fit = mtl.Model(mtl.Pooled(), mtl.Gaussian()).fit(twins.simulate().tasks())
    assert "max_steps" not in str(caught[0].message)
    assert fit.stop_reason == "a linear system could not be solved"


@pytest.mark.parametrize("likelihood", [mtl.Poisson(), mtl.Binomial()], ids=repr)
@pytest.mark.parametrize("work", [route._MOST_WORK, 0], ids=["rows", "diagonal"])
def test_huge_counts_pin_each_row_to_its_observed_rate(likelihood, work, monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", work)
    X, eta, task = twins.simulate()
    rng, size = np.random.default_rng(0), np.full(len(eta), 2e7)
    if isinstance(likelihood, mtl.Poisson):
        y = rng.poisson(size * np.exp(eta))
        tasks, observed = mtl.Tasks(X, y, task), np.log(y)
    else:
        y = rng.binomial(size.astype(int), special.expit(eta))
        tasks, observed = mtl.Tasks(X, y, task, trials=size), special.logit(y / size)
    fit = mtl.Model(mtl.SharedComponent(), likelihood).fit(tasks)
    assert fit.converged
    coef = fit.coef.sort_index().values[task]
    assert_allclose(coef[:, 0] + (X.toarray() * coef[:, 1:]).sum(axis=1), observed, atol=1e-4)
