"""Full Bayes by NumPyro's No-U-Turn sampler, with Gibbs steps where the prior's structure helps."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import PyTree

from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.modes import has_local_optima
from mtl_ppl.engines.sampling.chains import Chains
from mtl_ppl.engines.sampling.diagnostics import Verdict, calls_for_more, judge_chains
from mtl_ppl.engines.sampling.kernel import Kernel, TaskKernel
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.support.messages import listing, progress_bar, require_whole
from mtl_ppl.support.types import Values

Result = TypeVar("Result")


class _Attempt(NamedTuple):
    """One tuning of the step size."""

    target_accept: float
    most_divergent: float  # the fraction of divergent steps above which the next one is tried


class Summary(NamedTuple, Generic[Result]):
    """What a caller makes of the draws."""

    result: Result
    judged: Values  # the quantities that must have mixed, with first axes of chain and draw


# These are tried in turn, unless the user sets `target_accept`.
_ATTEMPTS = (_Attempt(0.8, 0.0025), _Attempt(0.95, 0.01), _Attempt(0.99, 1.0))
_RETUNING = 0.2  # the length of each later one's warm-up, relative to the first's
_KEPT_DRAWS = 500
# A default run may become this many times as long.
_MOST_THINNING = 16


@dataclass(frozen=True)
class NUTS(Engine):
    """Full Bayes: sample the shared quantities and the coefficients from their exact posterior.

    Use it when tasks are few, or to check `EM`. Chains run in parallel threads, and cluster
    labels and factors are aligned across the draws. Under sparse, heavy-tailed and duplicated
    priors, Gibbs steps for the tasks alternate with NUTS for the shared quantities, and the
    printed fit says so. The fit warns if R-hat exceeds 1.05, an effective sample size is under
    100, or over 1% of transitions diverge.

    Args:
        chains: The number of chains.
        warmup: The steps per chain that tune the sampler and are then discarded.
        draws: The steps per chain after those, which are all kept. By default the chains take
            500, and double that, to at most 8,000, until R-hat is at most 1.05 and each effective
            sample size is at least 100 a chain. They then keep 500 evenly spaced draws.
        target_accept: The acceptance rate aimed at. By default it is 0.8, and if transitions
            diverge the draws are taken again at 0.95 and then 0.99, with shorter steps.
    """

    chains: int = 4
    warmup: int = 300
    draws: int | None = None
    _: KW_ONLY
    target_accept: float | None = None

    def __post_init__(self) -> None:
        require_whole("chains", self.chains, 1)
        require_whole("warmup", self.warmup, 1)
        if self.draws is not None:
            require_whole("draws", self.draws, 4)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept!r}.")

    @property
    def num_draws(self) -> int:
        return self.chains * (self.draws or _KEPT_DRAWS)

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        targets, em_posterior = targets_of(problem, seed, progress, self.chains, hold_labels=True)

        def summarise(draws: PyTree) -> Summary[SampledPosterior]:
            sample, shared = draws
            posterior = SampledPosterior.of(em_posterior, sample, shared, self.chains, seed)
            chains = posterior.chains()
            return Summary(posterior, {x: chains[x] for x in ("coef", *posterior.quantities)})

        kernels = list(map(TaskKernel.of, targets))
        multimodal, rng = has_local_optima(em_posterior.joint), np.random.default_rng(seed)
        return Run(*self.explore(kernels, summarise, multimodal, rng, progress))

    def explore(
        self,
        kernels: Sequence[Kernel],
        summarise: Callable[[PyTree], Summary[Result]],
        multimodal: bool,
        rng: np.random.Generator,
        progress: bool | None,
    ) -> tuple[Result, Outcome]:
        """Run the chains for as long as they need, and return the result and how the run went.

        Args:
            kernels: One density, in the coordinates of each of its modes.
            summarise: Is given the results of `Density.draw`, chain after chain.
            multimodal: Whether the posterior may have several modes.
            rng: The source of all randomness.
            progress: Whether to show a progress bar.
        """
        count = self.num_draws // self.chains
        first, *later = [_Attempt(self.target_accept, 1.0)] if self.target_accept else _ATTEMPTS
        with progress_bar("NUTS", self.chains * (self.warmup + count), progress) as bar:
            chains, attempt = Chains(kernels, self.chains, rng, bar), first
            chains.warm_up(self.warmup, float(attempt.target_accept))
            chains.sample(count)
            while True:
                if (diverging := chains.stats["diverging"]).mean() > attempt.most_divergent:
                    attempt = later.pop(0)
                    chains.retune(max(1, round(_RETUNING * self.warmup)), attempt.target_accept)
                    chains.sample(count)
                    continue
                summary = summarise(chains.draws())
                verdict = judge_chains(summary.judged, diverging, multimodal)
                may_go_on = self.draws is None and chains.thinning < _MOST_THINNING
                if not (may_go_on and calls_for_more(verdict, self.chains)):
                    return summary.result, _outcome(kernels[0], chains, verdict)
                del summary  # which would double the memory that the next one takes
                chains.double()


def _outcome(kernel: Kernel, chains: Chains, verdict: Verdict) -> Outcome:
    by_draw = {name: x.reshape(len(x), -1, chains.thinning) for name, x in chains.stats.items()}
    stats = {name: values[:, :, -1] for name, values in by_draw.items()}
    # No divergence is hidden by thinning, and the steps add up to the work that was done.
    stats["diverging"] = by_draw["diverging"].any(axis=2)
    stats["n_steps"] = by_draw["n_steps"].sum(axis=2)
    sampler, warnings = [kernel.name], verdict.warnings
    if chains.num_modes > 1:
        sampler.append(f"jumps between {chains.num_modes} modes")
    if chains.thinning > 1:
        sampler.append(f"one draw kept in {chains.thinning}")
    if (sites := chains.poor_sites) is not None:
        where = f" for {listing(sites)}" if sites else ""
        warnings = (
            f"EM's mode was a poor start{where}, so NUTS started again without it. Do not rely on "
            "EM() for this model and data.",
            *warnings,
        )
    return Outcome(
        stop_reason=verdict.stop_reason,
        history=stats["lp"].mean(axis=0),
        sample_stats=stats,
        warnings=warnings,
        diagnostics=verdict.diagnostics,
        sampler="; ".join(sampler),
    )
