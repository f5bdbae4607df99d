"""Gibbs and split-merge moves for the labels of Dirichlet processes, at fixed shared sites."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import analyse, flatten
from mtl_ppl.engines.sampling.partition import Labels, Process, processes_of
from mtl_ppl.engines.sampling.target import ModelAtPosition, Target
from mtl_ppl.families.atoms import Atom
from mtl_ppl.families.mixture import choose
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.kernels import sticks
from mtl_ppl.kernels.linalg import inverse_root, transform
from mtl_ppl.kernels.reallocation import AtomPotentials, TaskFits, memberships, propose
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian


class _Effort(NamedTuple):
    """The work between two steps of NUTS."""

    splits: int  # rounds of splits and merges
    sweeps: int  # of Gibbs draws of all the labels, after each of those


# Under normal noise a move reads no rows, and so costs far less.
_EXACT, _INEXACT = _Effort(splits=2, sweeps=8), _Effort(splits=2, sweeps=1)


class Grouping(NamedTuple):
    labels: Array  # the slots of one process; that of a task outside it is out of range
    whitened: Float[Array, "slots sources"]  # the atoms' coordinates


class Moves(NamedTuple):
    """The moves within one process, each of which leaves the posterior invariant."""

    potentials: AtomPotentials  # exact, or else from the rows' Gaussian sites
    log_likelihoods: Callable[[Array], Array]  # slots by tasks, at given atoms; always exact
    concentration: Array
    is_exact: bool

    def atoms(self, grouping: Grouping) -> tuple[Array, Array]:
        """Return the atoms, and the log Jacobian of each."""
        members = memberships(grouping.labels, len(grouping.whitened))
        return unwhiten_gaussian(*self.potentials.pooled(members), grouping.whitened)

    def around(self, labels: Array, atoms: Array) -> Grouping:
        """Return the grouping with these labels and atoms."""
        precision, shift = self.potentials.pooled(memberships(labels, len(atoms)))
        return Grouping(
            labels, transform(inverse_root(precision).mT, transform(precision, atoms) - shift)
        )

    def run(self, key: Array, grouping: Grouping) -> Grouping:
        effort, fits = _EXACT if self.is_exact else _INEXACT, TaskFits.of(self.potentials)

        def split_and_sweep(grouping: Grouping, key: Array) -> tuple[Grouping, None]:
            keys = jax.random.split(key, 1 + effort.sweeps)
            grouping = self.split_or_merge(keys[0], grouping, fits)
            return jax.lax.scan(lambda old, key: (self.sweep(key, old), None), grouping, keys[1:])

        return jax.lax.scan(split_and_sweep, grouping, jax.random.split(key, effort.splits))[0]

    def sweep(self, key: Array, grouping: Grouping) -> Grouping:
        """Draw the weights, and then every label given those and the atoms."""
        for_atoms, for_sticks, for_labels = jax.random.split(key, 3)
        if self.is_exact:  # or else NUTS moves the atoms
            fresh = jax.random.normal(for_atoms, grouping.whitened.shape)
            grouping = grouping._replace(whitened=fresh)
        atoms, _ = self.atoms(grouping)
        members = memberships(grouping.labels, len(atoms))
        logits = sticks.draw_logits(for_sticks, members.sum(axis=1), self.concentration)
        log_odds = sticks.log_weights(logits)[:, None] + self.log_likelihoods(atoms)
        drawn = _draw_labels(for_labels, log_odds)
        return self.around(jnp.where(members.any(axis=0), drawn, grouping.labels), atoms)

    def split_or_merge(self, key: Array, grouping: Grouping, fits: TaskFits) -> Grouping:
        """Redivide pairs of slots, accept each pair on its own, and then reorder the slots.

        The whitened atoms stay as they are, so each atom moves to suit its new tasks.
        """
        for_horizon, for_proposal, for_acceptance, for_order = jax.random.split(key, 4)
        labels, size = grouping.labels, len(grouping.whitened)
        members = memberships(labels, size)
        horizon = sticks.draw_horizon(for_horizon, members.sum(axis=1), self.concentration)

        def log_factors(counts: Array) -> Array:
            return sticks.log_factors(counts, self.concentration, horizon)

        def log_densities(labels: Array) -> Float[Array, " slots"]:
            members = memberships(labels, size)
            atoms, log_jacobians = self.atoms(grouping._replace(labels=labels))
            of_rows = jnp.where(members > 0, self.log_likelihoods(atoms), 0.0).sum(axis=1)
            of_atoms = standard_log_density(atoms) + log_jacobians
            return of_rows + of_atoms + log_factors(members.sum(axis=1))

        proposal = propose(for_proposal, self.potentials, fits, labels, size, log_factors)
        present, new = jax.lax.map(log_densities, jnp.stack([labels, proposal.labels]))
        each = jnp.where(proposal.pairs > 0, new - present + proposal.log_ratios, 0.0)
        thresholds = jax.random.exponential(for_acceptance, (size,))[proposal.pairs.argmax(axis=1)]
        is_accepted = each.sum(axis=1) > -thresholds
        labels = jnp.where(is_accepted @ members > 0, proposal.labels, labels)

        counts = memberships(labels, size).sum(axis=1)
        places = sticks.draw_order(for_order, counts, self.concentration, horizon)
        return Grouping(
            labels=jnp.where(members.any(axis=0), places[labels], labels),
            whitened=memberships(places, size) @ grouping.whitened,
        )


def _draw_labels(key: Array, log_odds: Float[Array, "components tasks"]) -> Array:
    return choose(log_odds, jax.random.uniform(key, log_odds.shape[1:])).argmax(axis=0)


def regrouped(
    target: Target, shared: Array, standard_normal: Array, key: Array
) -> tuple[Array, Labels]:
    """Return the shared coordinates, with new ones for the atoms, and the tasks' new labels."""
    assert target.labels is not None
    labels, sites = jnp.asarray(target.labels), analyse(target.joint).sites("integrated")
    for_sticks, for_labels, for_moves = jax.random.split(key, 3)
    model = target.model_at(shared, sticks_key=for_sticks)
    mixture = model.evaluation.shared.mixture
    processes = processes_of(target.joint, mixture)
    if processes[0].size < mixture.size:  # Tasks also move between the members of a mixture.
        labels = _draw_labels(for_labels, target.task_densities(model, standard_normal)[0])

    whitened = {}
    for process in processes:
        moves = _moves_of(target, model, standard_normal, process)
        grouping = moves.around(labels - process.first, model.evaluation.values[process.atoms])
        grouping = moves.run(jax.random.fold_in(for_moves, process.stack), grouping)
        labels, whitened[process.atoms] = grouping.labels + process.first, grouping.whitened
    of_atoms = flatten(whitened, sites)
    return jnp.concatenate([shared[: len(shared) - len(of_atoms)], of_atoms]), labels


def _moves_of(
    target: Target, model: ModelAtPosition, standard_normal: Array, process: Process
) -> Moves:
    evaluation, mixture = model.evaluation, model.evaluation.shared.mixture
    potentials = process.potentials(mixture, model.e_step_inputs)
    is_exact = target.observed.rows is None

    def from_rows(atoms: Array) -> Array:
        alone = replace(
            mixture,
            log_weights=jnp.zeros((process.size, 1)),
            families=(replace(mixture.families[process.stack], sources=Atom(atoms)),),
            paths=(mixture.paths[process.stack],),
        )
        given = model._replace(
            evaluation=evaluation._replace(shared=evaluation.shared._replace(mixture=alone)),
            e_step_inputs=[model.e_step_inputs[process.stack]],
        )
        return target.task_densities(given, standard_normal)[0]

    log_likelihoods = potentials.at if is_exact else from_rows
    return Moves(potentials, log_likelihoods, process.concentration(evaluation), is_exact)
