"""Find the relabellings and turns of a model's sites that leave it unchanged.

Each candidate is tried on a posterior draw, and kept if the prior density and the law of the
coefficients come out the same. So a custom prior declares nothing, and a symmetry that the user
broke, say by fixing one cluster's mean, is left alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.mixture import Path, over, prefix_of
from mtl_ppl.families.opaque import Opaque, is_real
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.priors.base import Values

_MOST_CANDIDATES = 2000
_MOST_FLIPPED = 3
_NAMED_AXES = ("feature", "feature_2", "common_term")

# For each of n labels or sources, a site and the index, after any leading axes, of its part.
Strand = tuple[tuple[str, tuple[Any, ...]], ...]


class SymmetryKind(Enum):
    ORDER = auto()
    SIGNS = auto()
    ROTATION = auto()


class Symmetry(NamedTuple):
    kind: SymmetryKind
    strands: tuple[Strand, ...]  # that change together
    membership: Strand | None = None  # if it relabels a mixture's components


def gather(values: Values, strand: Strand) -> Floats:
    return np.stack([values[name][..., *index] for name, index in strand], axis=-1)


def turned(values: Values, strands: tuple[Strand, ...], matrix: Floats) -> Values:
    """Multiply each strand by a matrix, or by one for each draw."""
    names = {name for strand in strands for name, _ in strand}
    result = values | {name: np.array(values[name]) for name in names}
    for strand in strands:
        old = gather(values, strand)
        new = (old.reshape(*matrix.shape[:-2], -1, len(strand)) @ matrix).reshape(old.shape)
        for slot, (name, index) in enumerate(strand):
            result[name][..., *index] = new[..., slot]
    return result


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Names:
    paths: tuple[Path, ...]
    latent: tuple[str, ...]
    real: frozenset[str]
    local: frozenset[str]


class ModelOutputs(NamedTuple):
    """What the model makes of values for all its sites."""

    names: _Names
    log_prior: Array
    components: Array  # a few numbers for each, which tell any two laws apart
    others: Array  # the common coefficients and the likelihood's parameters
    bases: Values  # under the names that their sources are shown by
    variables: Values  # the deterministic sites among them


@jax.jit
def view(joint: Joint, values: Values) -> ModelOutputs:
    """Run the model's statements. Local values have tasks first, and sticks come as weights."""
    first = joint.trace({})
    latent, axes = first.latent(local=False) | first.latent(local=True), first.sites.task_axes
    sticks = analyse(joint).names("sticks")
    given = {n: jnp.moveaxis(values[n], 0, axes[n]) if n in axes else values[n] for n in latent}
    traced = joint.trace(given | {name: to_sticks(values[name]) for name in sticks})
    mixture, common, params = traced.shared
    sampled = traced.sampled(local=False) | traced.sampled(local=True)
    terms = [
        s["fn"].log_prob(s["value"]).sum() for name, s in sampled.items() if name not in sticks
    ]

    probe = np.random.default_rng(0).normal(size=(joint.num_tasks, len(joint.terms.varying)))
    weights = (mixture.log_weights * probe[:, 0]).mean(axis=1, keepdims=True)
    components = mixture.join([over(lambda one: _summary(one, probe), f) for f in mixture.families])
    others = [jnp.ravel(leaf) for leaf in jax.tree.leaves((common, params))]
    names = _Names(
        tuple(path for block in mixture.paths for path in block),
        tuple(latent),
        frozenset(name for name, site in latent.items() if is_real(site["fn"].support)),
        frozenset(axes),
    )
    bases = {f.shown_as: f.basis for f in mixture.families if getattr(f, "shown_as", None)}
    variables = {name: traced.trace[name]["value"] for name in traced.sites.dims}
    return ModelOutputs(
        names,
        sum(terms, jnp.zeros(())),
        jnp.hstack([weights, components]),
        jnp.concatenate(others),
        bases,
        variables | traced.per_task(),
    )


def _summary(family: Any, probe: Any) -> Array:
    """Return the mean, the noise and the rest of a component, as seen from random directions."""
    rest = jnp.zeros(())
    if isinstance(family, Opaque):
        rest = family.distribution.log_prob(biject_to(family.distribution.support)(probe)).mean()
        family = family.given(jnp.ones(probe.shape[1]))
    elif has_atoms(family):
        family = family.given(family.sources.value[None])
    elif family.sources is not None:
        distribution = family.sources.innovation(family.basis.shape[-1])
        seen = transform(family.basis.mT, family.sources.from_innovations(jnp.asarray(probe)))
        rest = distribution.log_prob(biject_to(distribution.support)(seen)).mean()
    noise = (transform(family.factor.mT, probe) ** 2).sum(axis=1).mean()
    return jnp.stack([(family.mean * probe).sum(axis=1).mean(), noise, rest])


def to_sticks(weights: Any) -> Any:
    return weights[..., :-1] / weights[..., ::-1].cumsum(axis=-1)[..., :0:-1]


def to_weights(sticks: Floats) -> Floats:
    one = np.ones_like(sticks[..., :1])
    left = np.maximum(np.cumprod(1 - sticks, axis=-1), 1e-300)
    return np.concatenate([sticks, one], axis=-1) * np.concatenate([one, left], axis=-1)


def may_turn(joint: Joint) -> bool:
    """Whether the prior may have sources, so that a search for rotations is worth compiling."""
    return joint.prior.is_custom or _has_axis(joint, "source")


def may_relabel(joint: Joint) -> bool:
    return may_turn(joint) or _has_axis(joint, "cluster")


def _has_axis(joint: Joint, name: str) -> bool:
    return any(dim.rpartition(".")[2] == name for _, own in analyse(joint).dims for dim in own)


def symmetries_at(joint: Joint, draw: Values) -> list[Symmetry]:
    sticks = {name: to_weights(draw[name]) for name in analyse(joint).names("sticks")}
    return Search(joint, draw | sticks).symmetries()


class Search:
    """Tries candidates on one draw of every site, and of the memberships and sources."""

    def __init__(self, joint: Joint, point: Values) -> None:
        self.joint, self.point = joint, point
        self.base = self.view(point)
        self.names = self.base.names

    def symmetries(self) -> list[Symmetry]:
        """Return them in the order to apply: a mixture's members before what is inside each."""
        scopes = defaultdict(list)
        for name in filter(self._matters, self.names.latent):
            scopes[name[: name.rfind(".") + 1]].append(name)
        found = list(self._of_members())
        for names in scopes.values():
            found += self._of_sites(names)
        return sorted(found, key=lambda symmetry: symmetry.membership is None)

    def view(self, point: Values) -> ModelOutputs:
        return jax.tree.map(np.asarray, view(self.joint, point))

    def _matters(self, name: str) -> bool:
        # Equal factors would be normalised away in a mixture's weights.
        factors = np.random.default_rng(0).uniform(0.9, 0.99, self.point[name].shape)
        other = self.view(self.point | {name: factors * self.point[name]})
        return not (
            _close(other.components, self.base.components)
            and _close(other.others, self.base.others)
        )

    def _holds(self, strands: tuple[Strand, ...], *matrices: Floats) -> bool:
        for matrix in matrices:
            ours, other = self.base, self.view(turned(self.point, strands, matrix))
            pairs = [[np.sort(one.components.sum(axis=1)), one.others] for one in (ours, other)]
            if not (_close(ours.log_prior, other.log_prior) and all(map(_close, *pairs))):
                return False
        return True

    def _of_members(self) -> Iterator[Symmetry]:
        """Yield the orders of a mixture's members that have the same sites."""
        stems = {path[:depth] for path in self.names.paths for depth in range(len(path))}
        for stem in sorted(stems):
            groups, scope = defaultdict(list), prefix_of(stem)
            for member in sorted(
                {p[len(stem)] for p in self.names.paths if p[: len(stem)] == stem}
            ):
                own = prefix_of((*stem, member))
                inside = sorted(name for name in self.point if name.startswith(own))
                shapes = ((name.removeprefix(own), self.point[name].shape) for name in inside)
                groups[tuple(shapes)].append(member)
            for sites, members in groups.items():
                if len(members) < 2 or not sites or scope + "weights" not in self.point:
                    continue
                strands: tuple[Strand, ...] = tuple(
                    tuple((f"{scope}{i}.{name}", ()) for i in members) for name, _ in sites
                )
                strands += (tuple((scope + "weights", (i,)) for i in members),)
                if self._holds(strands, *_examples(SymmetryKind.ORDER, len(members))):
                    membership = tuple((scope + "membership", (i,)) for i in members)
                    yield Symmetry(SymmetryKind.ORDER, (*strands, membership), membership)

    def _of_sites(self, names: list[str]) -> Iterator[Symmetry]:
        """Yield the smallest sets of these sites that can change together, for each kind."""
        along: dict[int, dict[str, list[Strand]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            along[1][name].append(((name, ()),))
            dims, shape = dict(analyse(self.joint).dims).get(name), self.point[name].shape
            for axis in range(name in self.names.local, len(shape)):
                if shape[axis] > 1 and not (dims and dims[axis] in _NAMED_AXES):
                    along[shape[axis]][name].append(_along(name, axis, shape))
        flipping: set[str] = set()
        for size, options in sorted(along.items(), reverse=True):
            # The sign of a whole site is nothing new if its parts turn or flip one by one.
            turning = set(flipping) if size == 1 else set()
            for kind in (
                [SymmetryKind.ROTATION, SymmetryKind.ORDER, SymmetryKind.SIGNS]
                if size > 1
                else [SymmetryKind.SIGNS]
            ):
                usable = [n for n in options if kind is SymmetryKind.ORDER or n in self.names.real]
                taken, most = set(turning), len(usable) if size > 1 else _MOST_FLIPPED
                for strands in islice(
                    _subsets([options[n] for n in usable], most), _MOST_CANDIDATES
                ):
                    own = {strand[0][0] for strand in strands}
                    if not own & taken and self._holds(strands, *_examples(kind, size)):
                        taken |= own
                        turning |= own if kind is SymmetryKind.ROTATION else set()
                        flipping |= set() if kind is SymmetryKind.ORDER else own
                        yield self._completed(kind, strands)

    def _completed(self, kind: SymmetryKind, strands: tuple[Strand, ...]) -> Symmetry:
        """Add the memberships or sources that change with these sites."""
        size = len(strands[0])
        other = self.view(turned(self.point, strands, _examples(kind, size)[0]))
        pairs = zip(self.names.paths, self.base.components, other.components, strict=True)
        if moved := [path for path, old, new in pairs if not _close(old, new)]:
            depth = next(i for i, at in enumerate(zip(*moved, strict=False)) if len(set(at)) > 1)
            name, members = prefix_of(moved[0][:depth]) + "membership", {p[depth] for p in moved}
            membership = tuple((name, (i,)) for i in sorted(members))
            if len(membership) == size:
                return Symmetry(kind, (*strands, membership), membership)
        for name, basis in self.base.bases.items():
            if basis.shape[-1] == size and not _close(basis, other.bases[name]):
                strands += (_along(name, 1, self.point[name].shape),)
        return Symmetry(kind, strands)


def _along(name: str, axis: int, shape: tuple[int, ...]) -> Strand:
    later = (slice(None),) * (len(shape) - axis - 1)
    return tuple((name, (index, *later)) for index in range(shape[axis]))


def _subsets(options: list[list[Strand]], most: int) -> Iterator[tuple[Strand, ...]]:
    """Yield every way to take one strand each from some of the sites, the fewest first."""
    for count in range(1, most + 1):
        for chosen in combinations(options, count):
            yield from product(*chosen)


def _examples(kind: SymmetryKind, size: int) -> list[Floats]:
    """Return matrices that, with those of any kind that it implies, generate the group."""
    identity = np.eye(size)
    if kind is SymmetryKind.ORDER:
        return [np.roll(identity, 1, axis=0), identity[[1, 0, *range(2, size)]]]
    if kind is SymmetryKind.SIGNS:
        return [identity - 2 * np.diag(row) for row in identity]
    return [np.linalg.qr(np.random.default_rng(0).normal(size=(size, size))).Q]


def _close(left: Any, right: Any) -> bool:
    return bool(np.allclose(left, right, rtol=1e-9, atol=1e-9))
