"""The judgement of NUTS's chains."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from mtl_ppl.engines.sampling.diagnostics import judge_chains, mixing
from mtl_ppl.optimize.stopping import StopReason

NONE = np.zeros((4, 500), bool)


def chains(correlation=0.0, seed=0, shape=()):
    noise = np.random.default_rng(seed).normal(size=(4, 500, *shape))
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


@given(st.integers(0, 1000), st.floats(0, 0.7), st.floats(1, 3))
def test_r_hat_and_effective_size_are_arvizs(seed, correlation, stretch):
    draws = np.exp(chains(correlation, seed) * np.array([1, 1, 1, stretch])[:, None])
    assert mixing(draws).r_hat == pytest.approx(float(az.rhat(draws)), abs=1e-3)
    assert mixing(draws).ess == pytest.approx(float(az.ess(draws)), rel=0.1)


def test_good_chains_and_fixed_sites_pass():
    verdict = judge_chains({"coef": chains(shape=(300,)), "fixed": np.ones((4, 500))}, NONE, True)
    assert verdict[:2] == (StopReason.CONVERGED, ())


@pytest.mark.parametrize(
    ("multimodal", "reason", "words"),
    [
        (True, StopReason.SEVERAL_MODES, "found different modes"),
        (False, StopReason.POOR_MIXING, "raise warmup and draws"),
    ],
)
def test_one_stray_chain_in_one_of_many_values_is_found(multimodal, reason, words):
    draws = chains(shape=(300,))
    draws[2, :, 250] += 3
    stop_reason, (warning,), _ = judge_chains({"mean": chains(), "coef": draws}, NONE, multimodal)
    assert stop_reason == reason
    assert words in warning
    assert "'coef'" in warning


def test_the_warning_names_every_site_at_fault_and_no_other():
    funnel = chains(seed=1)
    sites = {"slow": chains(0.998), "slower": chains(0.999, 2), "scale": funnel, "fine": chains()}
    _, (warning,), _ = judge_chains(sites, funnel < -1.8, False)
    assert "for 'slow', 'slower'" in warning
    assert "extreme values of 'scale':" in warning
    assert "'fine'" not in warning


def test_every_fault_is_in_one_warning_with_its_remedy():
    diverging = np.random.default_rng(0).random(NONE.shape) < 0.05
    _, (warning,), figures = judge_chains({"slow": chains(0.998)}, diverging, True)
    for words in ("R-hat is", "raise target_accept", "effective sample size is", "raise draws"):
        assert words in warning
    assert figures["divergences"] == diverging.sum()
