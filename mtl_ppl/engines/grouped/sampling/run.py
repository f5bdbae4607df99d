"""SVI and NUTS for several grouping factors: from EM's mode to a posterior of draws."""

from collections.abc import Sequence

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.core.problem import Problem
from mtl_ppl.engines import checks
from mtl_ppl.engines.em.modes import has_local_optima
from mtl_ppl.engines.grouped.mode import GroupedMode, find_mode
from mtl_ppl.engines.grouped.sampling.effects import FurtherDraw
from mtl_ppl.engines.grouped.sampling.target import GroupedDraw
from mtl_ppl.engines.grouped.sampling.whitening import Whitened, whitened
from mtl_ppl.engines.grouped.summary import site_values_at
from mtl_ppl.engines.grouped.task_prior import Cavities
from mtl_ppl.engines.sampling.default_guide import StructuredGuide
from mtl_ppl.engines.sampling.guides import Guide
from mtl_ppl.engines.sampling.kernel import TaskKernel
from mtl_ppl.engines.sampling.numpyro_guides import makes_autoguide, whitened_guide
from mtl_ppl.engines.sampling.nuts import NUTS, Summary
from mtl_ppl.engines.sampling.svi import SVI, in_place_of_guide
from mtl_ppl.engines.sampling.whitening import settings_for
from mtl_ppl.posteriors.base import values_per_draw
from mtl_ppl.posteriors.outcome import Run
from mtl_ppl.posteriors.sampled.alignment import aligned
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.solvers.grouped.sampled import FactorDraws, SampledGroupedPosterior
from mtl_ppl.support.types import Values


def run_nuts(
    problem: Problem,
    joints: Sequence[Joint],
    engine: NUTS,
    exact: bool,
    seed: int,
    progress: bool | None,
) -> Run:
    _require_room_for_draws(engine.num_draws, joints)
    mode = find_mode(problem, joints, settings_for(*joints), exact, seed, progress and None)
    start = whitened(problem, mode, engine, seed, engine.chains, hold_labels=True)

    def summarise(draws: GroupedDraw) -> Summary[SampledGroupedPosterior]:
        posterior = _posterior_of(mode, start, draws, engine.chains, seed)
        judged = {name: x for name, x in posterior.chains().items() if name not in posterior.local}
        return Summary(posterior, judged)

    kernels = list(map(TaskKernel.of, start.targets))
    multimodal, rng = has_local_optima(start.em_posterior.joint), np.random.default_rng(seed)
    return Run(*engine.explore(kernels, summarise, multimodal, rng, progress))


def run_svi(
    problem: Problem,
    joints: Sequence[Joint],
    engine: SVI,
    exact: bool,
    seed: int,
    progress: bool | None,
) -> Run:
    if engine.batch_size is not None and engine.batch_size < joints[0].num_tasks:
        raise ValueError(
            "A further grouping factor ties the tasks together, so they cannot be read in "
            "batches. Leave out batch_size, or use EM(), whose time is linear in the rows."
        )
    if engine.guide is not None and not makes_autoguide(engine.guide, problem.call.tasks):
        raise ValueError(
            "With several grouping factors, guide must be an autoguide's class such as AutoNormal, "
            "or a function from a model to an autoguide. For a guide of the plain model(tasks), "
            "use NumPyro's own SVI."
        )
    _require_room_for_draws(engine.num_draws, joints)
    mode = find_mode(problem, joints, settings_for(*joints), exact, seed, progress and None)
    start, rng = whitened(problem, mode, engine, seed, 1), np.random.default_rng(seed)
    (target,) = start.targets
    # Under such a likelihood the guide biases a large factor's variance, which Pareto k cannot see.
    is_biased = target.num_further > 0 and target.tasks.observed.rows is not None
    if is_biased and engine == SVI():
        return in_place_of_guide(run_nuts(problem, joints, NUTS(), exact, seed, progress))
    guide: Guide = StructuredGuide(target, None)
    if engine.guide is not None:
        guide = whitened_guide(engine.guide, target, rng)
    draws, outcome = engine.approximate(guide, rng, progress)
    if outcome.warnings and engine.may_give_way(target):
        return in_place_of_guide(run_nuts(problem, joints, NUTS(), exact, seed, progress))
    return Run(_posterior_of(mode, start, draws, 1, seed), outcome)


def _require_room_for_draws(num_draws: int, joints: Sequence[Joint]) -> None:
    sizes = [values_per_draw(own.num_tasks, len(own.terms.varying)) for own in joints]
    checks.require_room_to_keep(num_draws, joints[0].num_tasks, sum(sizes))


def _posterior_of(
    mode: GroupedMode, start: Whitened, draws: GroupedDraw, num_chains: int, seed: int
) -> SampledGroupedPosterior:
    tasks = SampledPosterior.of(start.em_posterior, draws.sample, draws.shared, num_chains, seed)
    by_position, estimates = (
        dict(zip(start.order, draws.further, strict=True)),
        site_values_at(mode.at),
    )
    further = [
        _aligned(mode.joints[index], by_position[index], estimates[index])
        for index in sorted(by_position)
    ]
    solution = mode.at.solution
    potentials = None if solution.factors[0].is_coupled else Cavities.of(solution).tasks
    return SampledGroupedPosterior.of(tasks, further, potentials)


def _aligned(joint: Joint, draws: FurtherDraw, reference: Values) -> FactorDraws:
    """Return a further factor's draws, with any basis turned to match EM's."""
    changed = aligned(joint, draws.values | draws.reported, reference)
    values, reported = (
        {name: changed.get(name, x) for name, x in own.items()}
        for own in (draws.values, draws.reported)
    )
    reported.pop("mean", None)  # it is zero
    traits = analyse(joint).traits
    return FactorDraws(joint, traits, draws.effects, parameters_of(joint, values), reported)
