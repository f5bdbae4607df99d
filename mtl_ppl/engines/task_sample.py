"""A weighted sample of a problem's tasks, which stands for them all where a few percent will do."""

from dataclasses import replace

import jax
import numpy as np

from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.table import Table

# A curvature from so many tasks is right to about 3%, and so a standard deviation to half of that.
SAMPLE_SIZE = 5000
# With fewer tasks than this, a sample would save too little.
FEWEST_SAMPLED = 4 * SAMPLE_SIZE


def sample_tasks(joint: Joint, table: Table, y: Floats) -> ObservedData:
    """Return a systematic sample under an exact likelihood, weighted by its inverse chances.

    Half of the chance goes by a task's rows, since the largest tasks say most about the noise.
    """
    sizes, rng = np.bincount(table.task, table.weights, joint.num_tasks), np.random.default_rng(0)
    chance = np.minimum(SAMPLE_SIZE * (1 / len(sizes) + sizes / sizes.sum()) / 2, 1.0)
    order = rng.permutation(len(sizes))
    is_chosen = np.zeros(len(sizes), bool)
    is_chosen[order] = np.diff(np.floor(chance[order].cumsum() + rng.random()), prepend=0) > 0
    is_kept, weights = is_chosen[table.task], 1 / chance[is_chosen]
    task = (is_chosen.cumsum() - 1)[table.task[is_kept]]
    sample = replace(table.only(is_kept), task=task, labels=table.labels[is_chosen])
    rows = lay_out(sample, y[is_kept], joint.units, False, num_common=len(joint.terms.common))
    weighted = rows._replace(weights=rows.weights * weights[rows.task, None])
    of_tasks, of_all = (
        joint.likelihood.summarise(own, len(weights), len(joint.terms.varying))
        for own in (rows, weighted)
    )
    gram = jax.tree.map(lambda part: np.asarray(part)[None], of_all._replace(tasks=of_tasks.tasks))
    return ObservedData(gram, present=weights[None])
