"""Dirichlet processes given the tasks' labels, as NUTS sees them.

With the labels summed out, a spare atom has its wide prior while its weight is small, and is pinned
once it takes a few tasks. No step size suits both. Given the labels, the sticks integrate out, and
each atom is whitened by the pooled rows of its own tasks, which is exact under normal noise.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import EStepInputs
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import FamilyMixture, component
from mtl_ppl.families.slots import Role
from mtl_ppl.kernels import sticks
from mtl_ppl.kernels.reallocation import AtomPotentials, memberships
from mtl_ppl.priors.parts.dirichlet import Sticks
from mtl_ppl.support.types import AnyArray, Values

Labels = Int[AnyArray, " tasks"]  # each task's component, among all those of the prior


class Process(NamedTuple):
    """Where one Dirichlet process is in a model."""

    sticks: str  # these two are the names of sites
    atoms: str
    stack: int  # among the mixture's families
    first: int  # its first component
    size: int

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + self.size)

    def members(self, labels: Labels) -> Array:
        return memberships(jnp.asarray(labels) - self.first, self.size)

    def concentration(self, evaluation: Evaluation) -> Array:
        return core_of(evaluation.distributions[self.sticks]).concentration0

    def potentials(self, mixture: FamilyMixture, inputs: list[EStepInputs]) -> AtomPotentials:
        family, own = component((mixture.families[self.stack], inputs[self.stack]))
        return AtomPotentials(*family.source_potential(own))


def can_hold_labels(joint: Joint) -> bool:
    """Whether the prior has Dirichlet processes, with sticks that only weigh their atoms."""
    analysis = analyse(joint)
    roles = [placement.role for part, placement in analysis.parts if isinstance(part, Sticks)]
    names = set(analysis.names("sticks")) - joint.overrides.keys()
    return analysis.has_atoms and roles == [Role.WEIGHTS] * len(names)


def processes_of(joint: Joint, mixture: FamilyMixture) -> list[Process]:
    analysis = analyse(joint)
    firsts = np.cumsum([0, *map(len, mixture.paths)]).tolist()
    stacks = [index for index, family in enumerate(mixture.families) if has_atoms(family)]
    named = zip(analysis.names("sticks"), analysis.names("integrated"), stacks, strict=True)
    return [
        Process(of_sticks, of_atoms, stack, firsts[stack], len(mixture.paths[stack]))
        for of_sticks, of_atoms, stack in named
    ]


def without_sticks(joint: Joint, evaluation: Evaluation, labels: Labels) -> Evaluation:
    """Return the model with the sticks integrated out.

    The labels' probability takes the place of the sticks' prior, and each atom is given the weight
    of its whole process.
    """
    mixture, log_priors = evaluation.shared.mixture, dict(evaluation.log_priors)
    log_weights = mixture.log_weights
    for process in processes_of(joint, mixture):
        counts = process.members(labels).sum(axis=1)
        log_priors[process.sticks] = sticks.log_probability(
            counts, process.concentration(evaluation)
        )
        of_process = jax.nn.logsumexp(log_weights[process.rows], axis=0)
        log_weights = log_weights.at[process.rows].set(of_process)
    shared = evaluation.shared._replace(mixture=replace(mixture, log_weights=log_weights))
    return evaluation._replace(shared=shared, log_priors=log_priors)


def draw_sticks(joint: Joint, evaluation: Evaluation, labels: Labels, key: Array) -> Values:
    """Draw the sticks' unconstrained values, given the labels."""
    return {
        process.sticks: sticks.draw_logits(
            jax.random.fold_in(key, process.stack),
            process.members(labels).sum(axis=1),
            process.concentration(evaluation),
        )
        for process in processes_of(joint, evaluation.shared.mixture)
    }
