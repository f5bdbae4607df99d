"""Whatever runs under `jax.jit` gives the same result in the runtime, in stages or without them."""

import math

import examples
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import lax
from numpy.testing import assert_allclose

import mtl_ppl as mtl
from mtl_ppl.core import blocks
from mtl_ppl.runtime import cache, rules, stages
from mtl_ppl.runtime.layout import TaskMinorLayout
from mtl_ppl.runtime.marks import PerTask, gradient_over_all, over_all, unmarked
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.sweep import BlockRunner

SIZE = 7
# Multiples of 1/8 are exact in float32, so no comparison or rounding depends on the precision.
X = np.random.default_rng(0).integers(-20, 20, size=(1, 2 * SIZE, 3)) / 8
M = np.random.default_rng(1).integers(-20, 20, size=(3, 3)) / 8
KEY = jax.random.key(3)
in_both_precisions = pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-12), ("float32", 1e-4)]
)


def sweep_of(num_blocks, dtype="float64", **settings):
    layout = TaskMinorLayout((SIZE,), np.dtype(dtype))
    return BlockRunner(range(0, SIZE * num_blocks + 1, SIZE), SIZE, layout, **settings)


def assert_same_as_jit(function, num_blocks, dtype="float64", error=1e-12):
    x = X[:, : SIZE * num_blocks]
    results = sweep_of(num_blocks, dtype).run(function, None, PerTask(x), M)
    expected = unmarked(jax.jit(function)(None, x, M))
    for name, value in expected.items():
        assert results[name].dtype == value.dtype, name
        assert_allclose(results[name] * 1.0, value * 1.0, rtol=error, atol=error, err_msg=name)


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[0]))


@jax.custom_vjp
def clipped_gradient(x):
    return x**2


clipped_gradient.defvjp(lambda x: (x**2, x), lambda x, cotangent: (jnp.clip(x * cotangent, -1, 1),))


def other_dtypes(_, x, m):
    whole, positive = (8 * x).astype(int), x > 0
    small = whole.astype(jnp.int8)
    inner = (([2], [0]), ([], []))
    return {
        "booleans by floats": PerTask(positive @ m),
        "booleans by a vector": PerTask(positive @ m[0]),
        "booleans by booleans": PerTask(positive @ (m > 0)),
        "integers by floats": PerTask(whole @ m),
        "integers by integers": PerTask(whole @ (8 * m).astype(int)),
        "float32 by float64": PerTask(x.astype("float32") @ m),
        "float32 by float32": PerTask(x.astype("float32") @ m.astype("float32")),
        "complex": PerTask(jnp.abs((x + 1j) @ m)),
        "wide sum of small integers": PerTask(
            lax.dot_general(small, np.full((3, 2), 100, "int8"), inner, preferred_element_type=int)
        ),
        "booleans over tasks": over_all(positive[0].T @ x[0]),
        "half precision over tasks": over_all(x.astype("float16").sum(axis=1)),
        "integer total": over_all(positive.sum()) // 2 + 1,
        "bits": PerTask((whole << 1) ^ whole % 3),
    }


def other_operations(_, x, m):
    keys = jax.random.split(KEY, SIZE)
    seeded = jax.vmap(jax.random.fold_in, (None, 0))(KEY, (8 * x[0, :, 0]).astype(int))
    centred = x - over_all(x.sum()) / 64
    return {
        "sort": PerTask(jnp.sort(x, axis=2) + jnp.argsort(x, axis=2)),
        "top": PerTask(lax.top_k(x, 2)[0]),
        "cumulative": PerTask(x.cumsum(axis=2) + lax.cummax(x, 2) + x.cumprod(axis=2)),
        "extremes": PerTask(x.min(axis=2) + x.argmax(axis=2) + (x > 0).any(axis=2)),
        "indexing": PerTask(x.at[..., 1].mul(2.0)[..., ::-1] + m[(x[..., 0] > 0).astype(int)]),
        "transposing reshape": PerTask(
            lax.reshape(x, (3, x.shape[1]), (2, 0, 1)).T[None] + x.reshape(-1).reshape(x.shape)
        ),
        "empty": PerTask(x[..., :0] @ m[:0] + x[..., :0].sum(axis=2, keepdims=True)),
        "scan": PerTask(lax.scan(lambda y, row: (y * row, None), x, m)[0]),
        "while": PerTask(
            lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ m), (0, x))[1]
        ),
        "cond": PerTask(lax.cond(m[0, 0] > 0, jnp.sin, jnp.cos, x)),
        "checkpoint": PerTask(jax.grad(lambda x: jax.checkpoint(jnp.tanh)(x).sum())(x)),
        "custom_jvp": PerTask(jax.grad(lambda x: steep(x).sum())(x) + steep(x)),
        "custom_vjp": PerTask(jax.grad(lambda x: clipped_gradient(x).sum())(x)),
        "fft": PerTask(jnp.fft.fft(x).real),
        "constant keys": PerTask(x + jax.vmap(jax.random.normal)(keys).sum()),
        "keys before a total": over_all(jax.vmap(jax.random.uniform)(seeded).sum()),
        "keys after a total": PerTask(centred[..., 0] * jax.vmap(jax.random.normal)(seeded)),
        "callback": PerTask(
            jax.pure_callback(
                np.cbrt, jax.ShapeDtypeStruct(x.shape, "float32"), x.astype("float32")
            )
        ),
    }


@pytest.mark.usefixtures("x64")
@in_both_precisions
@pytest.mark.parametrize("function", [other_dtypes, other_operations])
def test_unusual_code_runs_in_stages(function, dtype, error, fallbacks):
    assert_same_as_jit(function, 2, dtype, error)
    assert fallbacks() == 0


@pytest.mark.usefixtures("x64")
def test_products_of_every_arrangement_match_jit(fallbacks):
    rng = np.random.default_rng(2)
    factors, subscripts = [], []
    for _ in range(40):
        sizes = dict(zip("abcde", rng.choice([1, 2, 3, SIZE, SIZE, 9], 5), strict=True))
        left, right = ("".join(rng.permutation(list(sizes))[: rng.integers(4)]) for _ in "lr")
        kept = [
            i for i in sizes if (i in left) != (i in right) or (i in left and rng.random() < 0.4)
        ]
        subscripts.append(f"{left},{right}->{''.join(kept)}")
        factors.append([rng.normal(size=[sizes[i] for i in side]) for side in (left, right)])

    def products(_, factors):
        return [jnp.einsum(s, *pair) for s, pair in zip(subscripts, factors, strict=True)]

    results = sweep_of(1).run(products, None, factors)
    for result, subscript, pair in zip(results, subscripts, factors, strict=True):
        assert_allclose(result, np.einsum(subscript, *pair), atol=1e-12, err_msg=subscript)
    assert fallbacks() == 0


@pytest.mark.usefixtures("x64")
def test_side_effects_happen_once_for_shared_values_and_once_per_block_for_others(fallbacks):
    totals, in_blocks = [], []

    def watched(_, x, m):
        total = over_all(x.sum())
        for _ in range(2):
            jax.debug.callback(lambda value: totals.append(float(value)), total)
        jax.debug.callback(lambda value: in_blocks.append(float(value)), (x / total).sum())
        return PerTask(x / total), 2 * total

    sweep_of(2).run(watched, None, PerTask(X), M)
    jax.effects_barrier()
    assert totals == [X.sum()] * 2
    assert len(in_blocks) == 2
    assert sum(in_blocks) == pytest.approx(1)
    assert fallbacks() == 0


def total_in_a_loop(_, x, m):
    def scale(_, x):
        return x / jnp.sqrt(over_all((x**2).sum()))

    slope = gradient_over_all(lambda m: jnp.sin(over_all((x @ m).sum()) / 9) + (m**2).sum(), m)
    return {"scaled": PerTask(lax.fori_loop(0, 3, scale, x)), "slope": slope}


def mutable_array(_, x, m):
    reference = jax.new_ref(x)
    reference[..., 0] += over_all(x.sum())
    return {"changed": PerTask(reference[...] @ m), "total": over_all(reference[...].sum())}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("num_blocks", "dtype"), [(1, "float64"), (2, "float64"), (2, "float32")])
@pytest.mark.parametrize("function", [total_in_a_loop, mutable_array])
def test_code_that_cannot_be_cut_runs_under_plain_jit(function, num_blocks, dtype):
    assert_same_as_jit(function, num_blocks, dtype)
    assert sweep_of(num_blocks, dtype).program(function, None, PerTask(X), M).staged() is None


@pytest.mark.usefixtures("x64")
def test_code_that_cannot_be_cut_is_refused_for_several_processes():
    sweep = sweep_of(2, processes=ProcessGroup(size=2))
    with pytest.raises(ValueError, match=r"several processes.*not an ordinary array"):
        sweep.run(mutable_array, None, PerTask(X), M)


@pytest.mark.usefixtures("x64")
def test_the_functions_own_error_reaches_the_caller(fallbacks):
    with pytest.raises(TypeError, match="dot_general requires"):
        sweep_of(2).run(lambda _, x: PerTask(x @ np.ones(5)), None, PerTask(X))
    assert fallbacks() == 0


@pytest.fixture
def broken_rule(monkeypatch):
    """Make every stage with a matrix product fail to compile, as a new release of JAX might."""

    def broken(*_):
        raise TypeError("This primitive has changed.")

    monkeypatch.setitem(rules.RULES, "dot_general", rules.Rule(broken))
    monkeypatch.setattr(stages, "_EXECUTABLES", {})
    monkeypatch.setattr(cache, "CACHE", cache.BoundedCache(math.inf, 1))


@pytest.mark.slow
def test_a_fit_in_blocks_is_the_same_under_plain_jit(monkeypatch, request, fallbacks):
    monkeypatch.setattr(blocks, "_VALUES_ON_CPU", 1)
    monkeypatch.setattr(blocks, "_FEWEST_TASKS", 8)
    frame = examples.simulate(mtl.Bernoulli(), 1, examples.SIZES * 3)
    staged = examples.fit(frame, likelihood=mtl.Bernoulli())
    assert fallbacks() == 0
    request.getfixturevalue("broken_rule")
    plain = examples.fit(frame, likelihood=mtl.Bernoulli())
    assert fallbacks() > 0
    examples.assert_same_fit(plain, staged)
    assert plain.log_evidence == pytest.approx(staged.log_evidence, abs=1e-6)


def test_a_prior_may_multiply_booleans_by_its_effects(fallbacks):
    def prior_with(indicators):
        def prior(space):
            effects = numpyro.sample("effects", dist.Normal(0, 1).expand([2, 3]).to_event(2))
            mean = indicators(space.covariates > 0) @ effects
            return space.from_standard(dist.Normal(mean, 0.5).to_event(1))

        return prior

    covariates = pd.DataFrame(np.random.default_rng(3).normal(size=(12, 2)), columns=["a", "b"])
    booleans, floats = (
        examples.fit(examples.simulate(), prior_with(indicators), covariates=covariates)
        for indicators in (lambda positive: positive, lambda positive: 1.0 * positive)
    )
    assert booleans.converged
    examples.assert_same_fit(booleans, floats)
    assert fallbacks() == 0


@pytest.mark.slow
def test_a_likelihood_may_print_and_use_other_dtypes(capsys):
    def plain(eta):
        return dist.Poisson(jnp.exp(eta))

    def unusual(eta):
        jax.debug.print("in the likelihood")
        pair = jnp.stack([eta, eta - 1], axis=-1)
        return dist.Poisson(jnp.exp(jnp.sort(pair) @ jnp.array([False, True])))

    frame = examples.simulate(mtl.Bernoulli())
    fits = [examples.fit(frame, likelihood=mtl.Likelihood(f)) for f in (plain, unusual)]
    jax.effects_barrier()
    examples.assert_same_fit(*fits)
    assert fits[1].converged
    assert capsys.readouterr().out.count("in the likelihood") >= len(fits[1].history)
