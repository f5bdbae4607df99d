"""Whether draws can be trusted, and what to try if not."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.priors.base import Values
from mtl_ppl.support.deferred import stats

LARGEST_R_HAT = 1.05
# With fewer, a posterior mean is off by over a tenth of its standard deviation.
FEWEST_EFFECTIVE = 100
MOST_DIVERGENT = 0.01
LARGEST_PARETO_K = 0.7
# The effective share of importance draws at which a guide is good, whatever its k.
_EFFICIENT = 0.5
# Ranking costs a sort, so of each site only this many of the worst-mixed values get it.
_MOST_RANKED = 200


class Mixing(NamedTuple):
    """The worst of some values."""

    r_hat: float = 1.0
    ess: float = np.inf
    within: float = 1.0  # the R-hat between the halves of a typical chain, at the worst value


class Verdict(NamedTuple):
    stop_reason: StopReason
    warnings: tuple[str, ...]
    diagnostics: dict[str, float]


def mixing(draws: Floats) -> Mixing:
    """Return the rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021).

    The draws lead with axes of chain and draw. Values that never move are left out.
    """
    draws = draws.reshape(*draws.shape[:2], -1)
    with np.errstate(all="ignore"):
        low, high = draws.min(axis=(0, 1)), draws.max(axis=(0, 1))
        (moving,) = np.nonzero(high - low > 1e-11 * np.maximum(np.abs(low), np.abs(high)))
        if not len(moving):
            return Mixing()
        if len(moving) > _MOST_RANKED:
            moving = moving[np.argsort(-split_gelman_rubin(draws)[moving])[:_MOST_RANKED]]
        draws, half = draws[:, :, moving], draws.shape[1] // 2
        bulk, folded = map(_normal_scores, (draws, np.abs(draws - np.median(draws, axis=(0, 1)))))
        r_hat = np.fmax(split_gelman_rubin(bulk), split_gelman_rubin(folded))
        ess = effective_sample_size(np.concatenate([bulk[:, :half], bulk[:, -half:]]))
        within = np.median(
            [split_gelman_rubin(own[None]) for own in bulk[:, :, np.argmax(r_hat), None]]
        )
    # An estimate below zero comes from chains that alternate, which is no fault.
    return Mixing(float(r_hat.max()), float(np.abs(ess).min()), float(within))


def _normal_scores(draws: Floats) -> Floats:
    ranks = stats.rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def judge_chains(chains: Values, diverging: Floats, multimodal: bool) -> Verdict:
    """Return one warning for everything that is wrong with these chains."""
    sites = {name: mixing(draws) for name, draws in chains.items()}
    unmixed = max(sites, key=lambda name: sites[name].r_hat)
    scarce = min(sites, key=lambda name: sites[name].ess)
    (r_hat, _, within), ess = sites[unmixed], min(sites[scarce].ess, 10.0 * diverging.size)
    problems: dict[StopReason, str] = {}
    if not r_hat <= LARGEST_R_HAT and multimodal and within <= LARGEST_R_HAT:
        problems[StopReason.SEVERAL_MODES] = (
            f"The chains found different modes (R-hat is {r_hat:.2f} for {unmixed!r}), and their "
            "draws do not weigh those by their probability. Compare the chains in "
            "to_arviz(), or try fewer clusters or sources."
        )
    elif not r_hat <= LARGEST_R_HAT:
        problems[StopReason.POOR_MIXING] = (
            f"R-hat is {r_hat:.2f} for {unmixed!r}, and should be at most {LARGEST_R_HAT}: raise "
            "warmup and draws."
        )
    if (share := diverging.mean()) > MOST_DIVERGENT:
        problems[StopReason.DIVERGENCES] = (
            f"{share:.1%} of transitions diverged: give the scales narrower priors, or raise "
            "target_accept toward 1."
        )
    if not ess >= FEWEST_EFFECTIVE and StopReason.SEVERAL_MODES not in problems:
        problems[StopReason.FEW_EFFECTIVE_DRAWS] = (
            f"The effective sample size is {ess:.0f} for {scarce!r}, and should be at least "
            f"{FEWEST_EFFECTIVE}: raise draws."
        )
    figures = {"largest R-hat": r_hat, "smallest ESS": ess, "divergences": int(diverging.sum())}
    warnings = (" ".join(["NUTS did not converge.", *problems.values()]),) if problems else ()
    return Verdict(next(iter(problems), StopReason.CONVERGED), warnings, figures)


def pareto_k(log_weights: Floats) -> float:
    """Return the shape of the importance weights' tail (Vehtari et al. 2024; Yao et al. 2018)."""
    largest = np.sort(log_weights)[-int(3 * np.sqrt(len(log_weights))) - 1 :]
    if not largest[-1] - largest[0] < 100:
        return np.inf
    if not largest[-1] - largest[0] > 1e-9:
        return 0.0
    excess = np.expm1(largest[1:] - largest[0])
    with np.errstate(all="ignore"):
        return float(stats.genpareto.fit(excess / np.median(excess), 0.5, floc=0, scale=1.0)[0])


def judge_guide(settled: bool, log_weights: Floats | None) -> Verdict:
    """Return one warning if the guide was still moving, or is unlike the posterior."""
    figures, problem = {}, None
    if log_weights is not None:
        log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
        k = figures["Pareto k"] = pareto_k(log_weights)
        efficiency = 1 / (len(log_weights) * (special.softmax(log_weights) ** 2).sum())
        # k takes no account of the weights' scale, so it can be large when all are nearly equal.
        if k > LARGEST_PARETO_K and efficiency < _EFFICIENT:
            problem = (
                f"SVI's guide is a rough likeness of the posterior: Pareto k is {k:.2f}, and "
                f"should be at most {LARGEST_PARETO_K}. Its intervals may be off. Use NUTS()."
            )
    if not settled:
        problem = "SVI did not converge: its guide was still moving. Try more steps, or NUTS."
    stop_reason = StopReason.CONVERGED if settled else StopReason.STEP_LIMIT
    return Verdict(stop_reason, (problem,) if problem else (), figures)
