"""Find where the value of each part of a prior ends up.

A part's closed-form step is right only if its value goes unchanged into one place of the prior's
distribution, and nothing else in the model depends on it. The function that calls the part may be
anyone's, so this is read from the graph of the model's operations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpyro.distributions as dist
from jax import Array
from jax.extend.core import JaxprEqn

from mtl_ppl.core.traced import Traced
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.part import Part


class Watched(NamedTuple):
    """The arrays to find in the graph. Once they are found, each is replaced by its node's id."""

    parts: list[Array | int]
    slots: list[Array | int]
    densities: list[Array | int]  # everything that the model's density is computed from

    @classmethod
    def of(cls, traced: Traced) -> "Watched":
        statements = traced.sampled(local=False) | traced.sampled(local=True)
        of_sites = [
            (site["fn"], site["scale"], site["value"] if site["is_observed"] else None)
            for site in statements.values()
        ]
        leaves = jax.tree.leaves((traced.shared, of_sites))
        return cls(
            parts=list(traced.sites.parts.values()),
            slots=[slot.value for slot in traced.slots],
            densities=[leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)],
        )


def placements(
    traced: Traced, nodes: Watched, operations: Sequence[JaxprEqn]
) -> tuple[tuple[Part, Placement], ...]:
    """Return each part with its place, or with an empty one if it has no single place."""
    found = []
    for part, node in zip(traced.sites.parts, nodes.parts, strict=True):
        copies, dependents = _descendants(node, operations)
        slots = [index for index, slot in enumerate(nodes.slots) if slot in dependents]
        is_placed = (
            len(slots) == 1
            and nodes.slots[slots[0]] in copies
            and sum(leaf in dependents for leaf in nodes.densities) == 1
            and not _is_reweighted(part, traced)
        )
        found.append((part, traced.slots[slots[0]].placement if is_placed else Placement()))
    return tuple(found)


def _descendants(node: object, operations: Sequence[JaxprEqn]) -> tuple[set[object], set[object]]:
    """Return the nodes that are this one but for leading axes of 1, and all that depend on it."""
    copies, dependents = {node}, {node}
    for operation in operations:
        if dependents.isdisjoint(map(id, operation.invars)):
            continue
        dependents.update(map(id, operation.outvars))
        if operation.primitive is jax.lax.reshape_p and id(operation.invars[0]) in copies:
            source = operation.invars[0].aval
            assert isinstance(source, jax.core.ShapedArray)
            before, after = source.shape, operation.params["new_sizes"]
            is_padded = after == (1,) * (len(after) - len(before)) + before
            if is_padded and operation.params["dimensions"] is None:
                copies.add(id(operation.outvars[0]))
    return copies, dependents


def _is_reweighted(part: Part, traced: Traced) -> bool:
    """Whether a NumPyro handler scales or masks the prior that the closed form assumes."""
    latent = traced.latent(local=False)
    sites = [latent[name] for name in part.sites if name in latent]
    return any(
        site["scale"] is not None or isinstance(site["fn"], dist.MaskedDistribution)
        for site in sites
    )
