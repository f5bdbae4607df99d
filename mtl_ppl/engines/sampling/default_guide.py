"""SVI's default guide: a normal for the shared sites, and a choice of candidates for each task."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr
from jax.tree_util import Partial
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling import candidates, importance
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.candidates import Proposal
from mtl_ppl.engines.sampling.guides import NUM_WEIGHTS, Guide, GuideDraws, MeanAndSd, Parameters
from mtl_ppl.engines.sampling.target import Density, Target
from mtl_ppl.families.mixture import choose
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, ArrayT

# With more shared values than this, the guide keeps the correlations that EM's curvature implies.
_MOST_CORRELATED = 200
# The further coordinates follow at most so many shared ones, with at most so many slopes in all.
_MOST_FOLLOWED, _MOST_SLOPES = 40, 500_000
# The normal is kept for the shared coordinates if this fraction of its draws is effective.
_GOOD_EFFICIENCY = 0.8
# Importance sampling reads every task at each draw, and its weights grow more uneven with each
# dimension. So it needs few shared values, and either few tasks and coordinates or little data.
_MOST_SHARED, _MOST_TASKS, _MOST_COORDINATES = 40, 100, 1000
# The number of draws that are resampled, and the fewest effective ones that will do.
_NUM_RESAMPLED, _FEWEST_EFFECTIVE = 10_000, 400
# The number of draws of the shared coordinates that are weighed with one set of candidates.
_GROUP_SIZE = 500


class _Normal(NamedTuple):
    """The distribution of mean + sd ∘ L ε, for a standard normal ε and a unit triangular L.

    The methods that take `xp`, which is `numpy` or `jax.numpy`, also run outside compiled code.
    """

    mean: AnyArray
    log_sd: AnyArray
    lower: AnyArray | None = None  # L's lower triangle times the root of its size; None for L = I

    def factor(self, xp: ModuleType = jnp) -> AnyArray:
        return xp.eye(len(self.mean)) + xp.tril(self.lower, -1) / max(len(self.mean), 1) ** 0.5

    def from_noise(self, noise: ArrayT, xp: ModuleType = jnp) -> ArrayT:
        correlated = noise if self.lower is None else noise @ self.factor(xp).T
        return self.mean + xp.exp(self.log_sd) * correlated

    def log_density(self, value: Array) -> Array:
        noise = (value - self.mean) * jnp.exp(-self.log_sd)
        if self.lower is not None:
            noise = solve_triangular(self.factor(), noise, lower=True, unit_diagonal=True)
        return standard_log_density(noise) - self.log_sd.sum(axis=-1)


class _Following(NamedTuple):
    """Independent normals whose means and log sds are linear in the first shared coordinates."""

    at_zero: _Normal
    slopes: _Normal  # with a first axis for those coordinates

    def given(self, shared: Array) -> _Normal:
        count = len(self.slopes.mean)
        units = shared[:count] / max(count, 1) ** 0.5
        return jax.tree.map(lambda at_zero, slope: at_zero + units @ slope, *self)


class _Common(NamedTuple):
    """The guide for the coordinates that belong to no task."""

    shared: _Normal
    further: _Following


class _Noise(NamedTuple):
    """The standard normal values behind one draw of the guide."""

    shared: Array
    further: Array
    tasks: Float[Array, "candidates tasks width"]
    choices: Float[Array, " tasks"]


class _Integrated(NamedTuple):
    """The target at one value of the shared coordinates, with the tasks' nearly integrated out."""

    log_density: AnyArray
    rest: AnyArray  # a draw of all the other coordinates, in the order of a position


class StructuredGuide(Guide):
    """A multivariate normal for the shared coordinates, and simple proposals for the others.

    The target's coordinates supply most of the dependence: what is Gaussian is integrated out, and
    each task's coefficients follow the shared sites with the correlations that its rows imply.

    With few tasks the shared coordinates are far from normal, since the scales are skewed and the
    means spread with them. They are then drawn by importance sampling, which starts at the normal.
    """

    def __init__(self, target: Density, batches: Batches | None) -> None:
        self.target = target
        self._tasks = np.arange(target.num_tasks)[None]
        if batches is not None:
            self._tasks = np.asarray(batches.tasks)
            self.num_batches = len(batches.tasks)
        size = target.num_shared
        lower = np.zeros((size, size)) if 1 < size <= _MOST_CORRELATED else None
        num_further = target.num_further
        num_followed = min(size, _MOST_FOLLOWED, _MOST_SLOPES // max(num_further, 1))
        further = _Following(_standard(num_further), _standard(num_followed, num_further))
        self.start = Parameters(
            shared=_Common(_standard(size)._replace(lower=lower), further),
            local=Proposal(*np.zeros((4, *self._tasks.shape, target.width))),
        )
        self.loss = Partial(_loss, target, batches)

    def _in_task_order(self, local: Proposal) -> Proposal:
        """Undo the shuffling of the tasks into batches, and drop the padding."""
        order = np.argsort(self._tasks.ravel()[: self.target.num_tasks])
        return jax.tree.map(lambda x: np.concatenate(x)[order], local)

    def moments(self, parameters: Parameters) -> list[MeanAndSd]:
        (shared, (further, _)), local = parameters
        row_norms = 1.0 if shared.lower is None else np.linalg.norm(shared.factor(np), axis=1)
        other_sds = np.append(local.sd, np.exp(further.log_sd))
        return [
            MeanAndSd(shared.mean, row_norms * np.exp(shared.log_sd)),
            MeanAndSd(np.append(local.median, further.mean), other_sds),
        ]

    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        # Antithetic pairs take the Monte Carlo error out of the means.
        noise = rng.standard_normal((number // 2, self.target.num_shared))
        return self._completed(parameters, rng.permutation(np.vstack([noise, -noise])), rng)

    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats:
        """Return weights for the shared coordinates alone, with one set of candidates.

        In weights for all the unknowns, the tasks' tiny errors add up, so that any guide would
        fail given enough tasks.
        """
        noise = rng.standard_normal((NUM_WEIGHTS, self.target.num_shared))
        return self._log_posterior(parameters, noise, rng) + (noise**2).sum(axis=1) / 2

    def sample(self, parameters: Parameters, number: int, rng: np.random.Generator) -> GuideDraws:
        """Return the normal's draws, with the shared coordinates resampled if that is better."""
        log_weights = self.log_weights(parameters, rng)
        size = self.target.num_shared
        efficiency = importance.effective_number(importance.normalised(log_weights)) / NUM_WEIGHTS
        if efficiency >= _GOOD_EFFICIENCY or size > _MOST_SHARED or not is_small(self.target):
            return GuideDraws(self.positions(parameters, number, rng), log_weights)

        weigh = partial(self._weigh_in_groups, parameters, rng)
        proposal = importance.fit_proposal(weigh, size, rng)
        draws, weights = importance.weighted_draws(proposal, weigh, _NUM_RESAMPLED, rng)
        if importance.effective_number(weights) < _FEWEST_EFFECTIVE:
            return GuideDraws(self.positions(parameters, number, rng), log_weights)
        chosen = draws[importance.resample(weights, number, rng)]
        noise = proposal.sample(NUM_WEIGHTS, rng)
        log_weights = self._log_posterior(parameters, noise, rng) - proposal.log_density(noise)
        return GuideDraws(self._completed(parameters, chosen, rng), log_weights)

    def _weigh_in_groups(
        self, parameters: Parameters, rng: np.random.Generator, noise: Floats, log_proposal: Floats
    ) -> Floats:
        """Return log weights that each group, which has its own candidates, shares equally."""
        groups = noise.reshape(-1, _GROUP_SIZE, noise.shape[1])
        log_densities = np.array([self._log_posterior(parameters, own, rng) for own in groups])
        log_weights = log_densities - log_proposal.reshape(log_densities.shape)
        if not self.target.width + self.target.num_further:  # so that the groups are all alike
            log_weights = log_weights.ravel()
        with np.errstate(divide="ignore"):
            return np.log(importance.normalised(log_weights).ravel())

    def _log_posterior(
        self, parameters: Parameters, noise: Floats, rng: np.random.Generator
    ) -> Floats:
        """Return the shared coordinates' log density at each row, with one set of candidates."""
        key, groups = random_keys(rng), np.split(noise, len(noise) // _GROUP_SIZE)
        each = [self._integrate(parameters, own, key, is_fresh=False).log_density for own in groups]
        return np.concatenate(each)

    def _completed(self, parameters: Parameters, noise: Floats, rng: np.random.Generator) -> Floats:
        """Return a position for each row of the shared coordinates' noise."""
        positions = np.zeros((len(noise), self.target.size))
        for start in range(0, len(noise), _GROUP_SIZE):
            own = noise[start : start + _GROUP_SIZE]
            rest = self._integrate(parameters, own, random_keys(rng), is_fresh=True).rest
            both = np.hstack([parameters.shared.shared.from_noise(own, np), rest])
            positions[start : start + _GROUP_SIZE, : both.shape[1]] = both
        return positions

    def _integrate(
        self, parameters: Parameters, noise: Floats, key: np.ndarray, is_fresh: bool
    ) -> _Integrated:
        guide = parameters.shared, self._in_task_order(parameters.local)
        return in_double(_integrate_each, self.target, *guide, noise, key, is_fresh)


def is_small(target: Density) -> bool:
    """Whether the density has few tasks or little data, so that it can be read again and again."""
    has_few_tasks = target.num_tasks <= _MOST_TASKS and target.size <= _MOST_COORDINATES
    return has_few_tasks or candidates.pairs_in_draw(target) > candidates.PAIRS_IN_STEP


def _standard(*shape: int) -> _Normal:
    return _Normal(np.zeros(shape), np.zeros(shape))


def _noise(target: Density, local: Proposal, num_pairs: int, key: Array) -> _Noise:
    can_choose, (num_tasks, width) = candidates.can_choose(target), local.median.shape
    shape = num_pairs if can_choose else 1, num_tasks, width
    edges = np.cumsum([target.num_shared, target.num_further, np.prod(shape), num_tasks]).tolist()
    shared, further, tasks, choices = jnp.split(jax.random.normal(key, edges[-1:]), edges[:-1])
    tasks = tasks.reshape(shape)
    return _Noise(shared, further, candidates.spread(tasks) if can_choose else tasks, choices)


def _loss(
    target: Density,
    batches: Batches | None,
    common: _Common,
    local: Proposal,
    batch: Array,
    key: Array,
) -> Array:
    """Estimate -ELBO from one draw of the default guide."""
    noise = _noise(target, local, candidates.PAIRS_IN_STEP, key)
    shared = common.shared.from_noise(noise.shared)
    further = common.further.given(shared).from_noise(noise.further)
    values = local.from_noise(noise.tasks)
    # Dropping the score term (Roeder et al. 2017) leaves no noise where the guide is exact.
    common, local = jax.lax.stop_gradient((common, local))
    terms, counts = target.terms, jnp.ones(())
    if batches is not None:
        assert isinstance(target, Target)
        terms = partial(batches.terms, target, batch)
        counts = len(batches.tasks) * batches.present[batch]

    def elbo(shared: Array, values: Array) -> tuple[Array, Array]:
        shared_term, task_terms = jax.vmap(terms, (None, 0))(shared, values)
        log_weights = task_terms - local.log_density(values)
        return shared_term[0] + (counts * candidates.log_marginals(log_weights)).sum(), log_weights

    both = jnp.concatenate([shared, further])
    (value, log_weights), (by_both, by_values) = jax.value_and_grad(elbo, (0, 1), has_aux=True)(
        *jax.lax.stop_gradient((both, values))
    )
    # Without the score term, a candidate's gradient takes its weight again (Tucker et al. 2019).
    by_values *= jax.nn.softmax(log_weights, axis=0)[:, :, None]
    linear = by_both @ both + (by_values * values).sum()
    value += linear - jax.lax.stop_gradient(linear)
    of_further = common.further.given(shared).log_density(further)
    return common.shared.log_density(shared) + of_further - value


@jit
def _integrate_each(
    target: Density, common: _Common, local: Proposal, rows: Array, key: Array, is_fresh: bool
) -> _Integrated:
    """Return the target where the shared normal's noise is each of these rows.

    If `is_fresh`, each row has candidates of its own. Otherwise all have those of the key.
    """
    make_noise = partial(_noise, target, local, candidates.pairs_in_draw(target))

    def integrate(noise: _Noise, index: Array) -> tuple[_Noise, _Integrated]:
        noise = jax.lax.cond(
            is_fresh | (index == 0), make_noise, lambda _: noise, jax.random.fold_in(key, index)
        )
        shared, values = common.shared.from_noise(rows[index]), local.from_noise(noise.tasks)
        normals = common.further.given(shared)
        further = normals.from_noise(noise.further)
        both = jnp.concatenate([shared, further])
        shared_term, task_terms = jax.vmap(target.terms, (None, 0))(both, values)
        log_weights = task_terms - local.log_density(values)
        marginals = candidates.log_marginals(log_weights) + candidates.log_bias(log_weights)
        tasks = (choose(log_weights, ndtr(noise.choices))[:, :, None] * values).sum(axis=0)
        log_density = shared_term[0] + marginals.sum() - normals.log_density(further)
        return noise, _Integrated(log_density, jnp.append(tasks, further))

    unset = jax.tree.map(jnp.zeros_like, make_noise(key))
    return jax.lax.scan(integrate, unset, jnp.arange(len(rows)))[1]
