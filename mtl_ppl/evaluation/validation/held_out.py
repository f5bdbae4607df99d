"""What is known of tasks that are to be scored: their rows, or a point estimate of each.

Each kind gives the E-step its `ObservedData`, and adds per task the constant that a potential keeps
only in total.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.families.mixture import stacked
from mtl_ppl.kernels.potential import Gram, TaskGram
from mtl_ppl.kernels.rows import predictor, sum_by_task

# The variance, in standard units, of the normal that stands in for a point.
_BLUR = 1e-6


class Responses(NamedTuple):
    """The tasks' rows."""

    gram: Gram  # final if the likelihood is exact, else a start for the rows' sites
    rows: ChunkedRows  # with only the common columns if the likelihood is exact

    @classmethod
    def of(cls, joint: Joint, rows: ChunkedRows) -> "Responses":
        size = len(joint.terms.varying)
        gram = joint.likelihood.summarise(rows, joint.num_tasks, size)
        if joint.likelihood.exact:
            rows = rows._replace(design=rows.design[..., size:])
        return cls(gram, rows)

    def first_sites(self, joint: Joint) -> Gram | None:
        return None if joint.likelihood.exact else self.gram

    def observed(self, joint: Joint, shared: Shared) -> ObservedData:
        return (
            ObservedData(stacked(self.gram))
            if joint.likelihood.exact
            else ObservedData(None, self.rows)
        )

    def constant(self, joint: Joint, shared: Shared) -> Any:
        """Return each task's log-likelihood at θ = 0, if the potential leaves it out."""
        if not joint.likelihood.exact:
            return 0.0
        rows, num_tasks = self.rows, joint.num_tasks
        residual = rows.y - predictor(rows, jnp.zeros((num_tasks, 0)), shared.common)

        def at_zero(squares: Array, count: Array) -> Array:
            gram = Gram(self.gram.tasks, squares[None, None], count)
            return joint.likelihood.potential(gram, shared.params).log_at_zero(jnp.zeros(0))

        sums = (sum_by_task(rows, values, num_tasks) for values in (residual**2, jnp.ones(())))
        return jax.vmap(at_zero)(*sums)


class Points(NamedTuple):
    """An estimate of each task's coefficients, in the data's units (thesis 8.6).

    Their evidence is the prior's density there, which a tight potential gives for any family.
    """

    coef: Float[Any, "tasks features"]

    def first_sites(self, joint: Joint) -> None:
        return None

    def observed(self, joint: Joint, shared: Shared) -> ObservedData:
        (num_tasks, size), others = self.coef.shape, len(shared.common)
        square = jnp.broadcast_to(jnp.eye(size), (num_tasks, size, size))
        cross = jnp.pad(self._standard(joint, shared)[:, :, None], ((0, 0), (0, 0), (others, 0)))
        gram = Gram(TaskGram(square, cross), jnp.zeros((size + others + 1,) * 2), 0.0)
        tight = 1 / (_BLUR * joint.likelihood.potential(gram, shared.params).scale)
        return ObservedData(stacked(jax.tree.map(lambda part: tight * part, gram)))

    def constant(self, joint: Joint, shared: Shared) -> Array:
        squares = self._standard(joint, shared) ** 2 / _BLUR
        jacobian = jnp.log(joint.units.varying(shared.common).gain)
        return -((squares + np.log(2 * np.pi * _BLUR)) / 2 + jacobian).sum(axis=1)

    def _standard(self, joint: Joint, shared: Shared) -> Array:
        return joint.units.varying(shared.common).to_standard(self.coef)


HeldOutData = Responses | Points
