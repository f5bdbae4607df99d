"""Convergence diagnostics for NUTS and SVI, and warnings that say what to try if they fail."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels import pareto
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.support.deferred import stats
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import Values

LARGEST_R_HAT = 1.05
# Chains that are each steady, and disagree by this much, will not meet.
_HOPELESS_R_HAT = 1.3
# With fewer effective draws, a posterior mean is off by over a tenth of its standard deviation.
FEWEST_EFFECTIVE = 100
# What a default run aims at for each chain. It is over 100, since estimates of it are rough.
_EFFECTIVE_PER_CHAIN = 110
MOST_DIVERGENT = 0.01
LARGEST_PARETO_K = 0.7
# If this fraction of the importance draws is effective, a guide is good whatever its Pareto k.
_GOOD_EFFICIENCY = 0.5
# Rank normalisation costs a sort, so it is applied to only this many values of each site: those
# with the largest plain R-hat, and as many with the largest autocorrelation.
_MOST_RANKED = 100
# A site is blamed for divergences if at them its normal score is, on average, this far from zero.
_BLAMED_SCORE = 1.0


class Mixing(NamedTuple):
    """How well the chains mixed, for the worst of a site's values."""

    r_hat: float = 1.0
    ess: float = np.inf
    # The median, over the chains, of the R-hat between a chain's two halves. If it is small while
    # `r_hat` is large, each chain is stationary but they are in different modes.
    r_hat_within_chains: float = 1.0


class Verdict(NamedTuple):
    """What the diagnostics say of a run."""

    stop_reason: StopReason
    warnings: tuple[str, ...]
    diagnostics: dict[str, float]


def mixing(draws: Floats) -> Mixing:
    """Return the rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021).

    The first two axes of `draws` are chain and draw. Values that are constant are left out.
    """
    num_chains, num_draws = draws.shape[:2]
    draws = draws.reshape(num_chains, num_draws, -1)
    with np.errstate(all="ignore"):
        (varying,) = np.nonzero(~is_constant(draws.reshape(num_chains * num_draws, -1)))
        if not len(varying):
            return Mixing()
        if len(varying) > 2 * _MOST_RANKED:
            roughness = np.diff(draws, axis=1).var(axis=(0, 1)) / draws.var(axis=(0, 1))
            orders = [np.argsort(x[varying]) for x in (-split_gelman_rubin(draws), roughness)]
            varying = varying[np.union1d(*(order[:_MOST_RANKED] for order in orders))]
        r_hat, ess = mixing_of_each(draws[:, :, varying])
        worst = _normal_scores(draws[:, :, varying[np.argmax(r_hat)], None])
        within_chains = np.median([split_gelman_rubin(chain[None]) for chain in worst])
    return Mixing(float(r_hat.max()), float(ess.min()), float(within_chains))


def is_constant(draws: Floats) -> Mask:
    """Mark the values that do not differ between draws (first axis) by more than rounding."""
    low, high = draws.min(axis=0), draws.max(axis=0)
    with np.errstate(invalid="ignore"):
        return ~(high - low > 1e-11 * np.maximum(np.abs(low), np.abs(high)))


def mixing_of_each(draws: Floats) -> tuple[Floats, Floats]:
    """Return each value's R-hat and effective sample size, given chains by draws by values."""
    with np.errstate(all="ignore"):
        bulk = _normal_scores(draws)
        folded = _normal_scores(np.abs(draws - np.median(draws, axis=(0, 1))))
        r_hat = np.fmax(split_gelman_rubin(bulk), split_gelman_rubin(folded))
        half = draws.shape[1] // 2
        ess = effective_sample_size(np.concatenate([bulk[:, :half], bulk[:, -half:]]))
    # A negative estimate of the sample size comes from antithetic chains, which are no fault.
    return r_hat, np.abs(ess)


def _normal_scores(draws: Floats) -> Floats:
    ranks = stats.rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def judge_chains(chains: Values, diverging: Floats, multimodal: bool) -> Verdict:
    """Diagnose NUTS's chains, with one warning that lists everything wrong with them.

    `diverging` marks every step, of which the chains may hold only every second or fourth, and so
    on. `multimodal` says whether the posterior may have several modes.
    """
    by_site = {name: mixing(draws) for name, draws in chains.items()}
    r_hat_site = max(by_site, key=lambda name: by_site[name].r_hat)
    ess_site = min(by_site, key=lambda name: by_site[name].ess)
    r_hat = by_site[r_hat_site].r_hat
    ess = min(by_site[ess_site].ess, 10.0 * diverging.size)
    unmixed = listing([name for name, own in by_site.items() if not own.r_hat <= LARGEST_R_HAT])
    slow = listing([name for name, own in by_site.items() if not own.ess >= FEWEST_EFFECTIVE])
    each_is_stationary = by_site[r_hat_site].r_hat_within_chains <= LARGEST_R_HAT

    # The comparisons are negated so that a NaN fails them.
    problems: dict[StopReason, str] = {}
    if not r_hat <= LARGEST_R_HAT and multimodal and each_is_stationary:
        problems[StopReason.SEVERAL_MODES] = (
            f"The chains found different modes (R-hat is up to {r_hat:.2f}, for {unmixed}), and "
            "the number of draws from a mode does not reflect its probability. Compare the chains "
            "in to_arviz(), or try fewer clusters or sources."
        )
    elif not r_hat <= LARGEST_R_HAT:
        problems[StopReason.POOR_MIXING] = (
            f"R-hat is up to {r_hat:.2f}, for {unmixed}, and should be at most {LARGEST_R_HAT}: "
            "raise warmup and draws."
        )
    if (divergent := diverging.mean()) > MOST_DIVERGENT:
        blamed = _extreme_at(chains, diverging)
        where = f", at extreme values of {listing(blamed)}" if blamed else ""
        problems[StopReason.DIVERGENCES] = (
            f"{divergent:.1%} of transitions diverged{where}: give the scales narrower priors, or "
            "raise target_accept toward 1."
        )
    if not ess >= FEWEST_EFFECTIVE and StopReason.SEVERAL_MODES not in problems:
        problems[StopReason.FEW_EFFECTIVE_DRAWS] = (
            f"The effective sample size is down to {ess:.0f}, for {slow}, and should be at least "
            f"{FEWEST_EFFECTIVE}: raise draws."
        )
    diagnostics = {"largest R-hat": r_hat, "smallest ESS": ess, "divergences": int(diverging.sum())}
    warnings = (" ".join(["NUTS did not converge.", *problems.values()]),) if problems else ()
    return Verdict(next(iter(problems), StopReason.CONVERGED), warnings, diagnostics)


def _extreme_at(chains: Values, diverging: Floats) -> list[str]:
    """Name the sites that have a value which is far out in one tail where steps diverge."""
    blamed = []
    for name, draws in chains.items():
        marks = diverging.reshape(*draws.shape[:2], -1).any(axis=2)
        scores = _normal_scores(draws.reshape(*marks.shape, -1)[:, :, :_MOST_RANKED])[marks]
        if np.abs(scores.mean(axis=0)).max(initial=0) > _BLAMED_SCORE + 2 / np.sqrt(len(scores)):
            blamed.append(name)
    return blamed


def calls_for_more(verdict: Verdict, num_chains: int) -> bool:
    """Whether the chains fall short of a default run's aim, in a way that more steps may mend."""
    r_hat = verdict.diagnostics["largest R-hat"]
    if verdict.stop_reason is StopReason.SEVERAL_MODES and r_hat > _HOPELESS_R_HAT:
        return False
    is_short = verdict.diagnostics["smallest ESS"] < _EFFECTIVE_PER_CHAIN * num_chains
    return is_short or r_hat > LARGEST_R_HAT


def judge_guide(converged: bool, log_weights: Floats | None) -> Verdict:
    """Diagnose SVI's guide, with one warning if it has not converged or is unlike the posterior.

    `log_weights` are importance weights of draws from the guide, or None if it has no density.
    """
    diagnostics = {}
    warnings: tuple[str, ...] = ()
    if log_weights is not None:
        log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
        k = diagnostics["Pareto k"] = pareto.smooth(log_weights).k
        efficiency = 1 / (len(log_weights) * (special.softmax(log_weights) ** 2).sum())
        # k takes no account of the weights' scale, so it can be large when all are nearly equal.
        if k > LARGEST_PARETO_K and efficiency < _GOOD_EFFICIENCY:
            warnings = (
                f"SVI's guide is a poor approximation of the posterior: Pareto k is {k:.2f}, and "
                f"should be at most {LARGEST_PARETO_K}. Its intervals may be off. Use NUTS().",
            )
    if converged:
        return Verdict(StopReason.CONVERGED, warnings, diagnostics)
    warnings = ("SVI did not converge: its guide was still moving. Try more steps, or NUTS.",)
    return Verdict(StopReason.STEP_LIMIT, warnings, diagnostics)
