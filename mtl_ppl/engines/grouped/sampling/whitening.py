"""Run EM on all the factors, and then on the tasks alone, to choose the samplers' coordinates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.analysis import analyse, coordinates_where
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import lay_out
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.restarts import Mode
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.grouped.given_effects import gram_at, in_slots, sites_in_slots
from mtl_ppl.engines.grouped.mode import GroupedMode
from mtl_ppl.engines.grouped.sampling.potentials import effects_and_gradient, further_factors
from mtl_ppl.engines.grouped.sampling.target import GroupedTarget, block_response
from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.engines.sampling.whitening import modes_of, targets_around
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.solvers.grouped.effects import places_of


class Whitened(NamedTuple):
    targets: list[GroupedTarget]  # one density, centred on each of the modes of the tasks' prior
    order: list[int]  # the position of each of their further factors among all the factors
    em_posterior: GaussianPosterior  # of the tasks, at one draw of the further effects


def whitened(
    problem: Problem,
    mode: GroupedMode,
    engine: Engine,
    seed: int,
    count: int,
    hold_labels: bool = False,
) -> Whitened:
    """Return up to `count` targets. `hold_labels` is as in `targets_of`."""
    solution, joint = mode.at.solution, problem.joint
    rows = lay_out(problem.table, problem.y, joint.units, False, num_common=len(joint.terms.common))
    further, order = further_factors(mode.at, rows)

    # At the effects' mean, the rows would seem less noisy than they are.
    places = places_of([solution.factors[index] for index in order])
    noise = np.random.default_rng(seed).standard_normal(further.num_small + further.num_large)
    anchor = np.asarray(effects_and_gradient(further, noise, np.zeros(len(places)))[0])
    added = solution.system.design[:, places] @ anchor
    rows = rows._replace(offset=rows.offset + in_slots(rows, added))
    of_tasks = gram_problem(_with_offset(problem, added), engine)
    modes, em_posterior = modes_of(of_tasks, seed, False, count)

    gram = None
    if not joint.likelihood.exact:
        gram = gram_at(em_posterior.joint, rows, sites_in_slots(rows, solution.sites))
    rows = device_put(rows)

    def around(tasks: Target, own: Mode) -> GroupedTarget:
        if gram is not None:
            observed, state = tasks.observed._replace(rows=rows), tasks.state._replace(gram=gram)
            tasks = tasks._replace(observed=observed, state=state)
        analysis = analyse(tasks.joint)
        (linear_places,) = np.nonzero(coordinates_where(analysis.free, lambda site: site.linear))
        follows = np.zeros((len(linear_places), len(anchor)))
        responsibilities = own.state.responsibilities
        target = GroupedTarget(
            tasks, further, rows, anchor, responsibilities, linear_places, follows
        )
        if len(linear_places):
            follows = np.array(block_response(device_put(target), own.values))
        if tasks.block_map is not None:  # which makes these sites follow already
            follows[coordinates_where(analysis.sites("linear"), lambda site: site.solvable)] = 0.0
        return device_put(target._replace(follows=follows))

    targets = list(map(around, targets_around(modes, of_tasks, seed, hold_labels), modes))
    return Whitened(targets, order, em_posterior)


def _with_offset(problem: Problem, added: Floats) -> Problem:
    """Return the problem of the tasks alone. `added` is in standard units, and sorted by task."""
    table = problem.table
    offset = np.array(table.offset)
    offset[np.argsort(table.task, kind="stable")] += problem.joint.units.response * added
    return replace(problem, table=replace(table, offset=offset, groups={}), groups={})
