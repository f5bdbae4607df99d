"""Time users' priors against Noisy(), each in a fresh process.

python inference/own_priors.py small    # on W1: first and repeat calls
python inference/own_priors.py large    # the zoo and the gallery, with 400 tasks and 30 terms
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample
from timing import Fitted, time_calls
from workloads import WORKLOADS, Workload

import mtl_ppl as mtl

sys.path.append(str(Path(__file__).parents[1] / "models"))
import gallery
from gallery_tasks import Simulated


def _mean_and_spread(space: Any) -> tuple[Any, Any]:
    mean = sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))
    return mean, sample("spread", dist.HalfNormal(space.scale).to_event(1))


def lkj(space: Any) -> dist.Distribution:
    mean, spread = _mean_and_spread(space)
    correlation = sample("correlation", dist.LKJCholesky(space.num_features, 2))
    return dist.MultivariateNormal(mean, scale_tril=spread[:, None] * correlation)


def switch(space: Any) -> dist.Distribution:
    mean, spread = _mean_and_spread(space)
    share, ratio = sample("share", dist.Beta(1, 4)), sample("ratio", dist.LogNormal(1, 0.5))
    with space.plate:
        is_wide = sample("is_wide", dist.Bernoulli(share))
    return dist.Normal(mean, jnp.where(is_wide[:, None], ratio, 1) * spread).to_event(1)


def student_t(space: Any) -> dist.Distribution:
    return dist.StudentT(3, *_mean_and_spread(space)).to_event(1)


def multivariate_t(space: Any) -> dist.Distribution:
    normal = lkj(space)
    return dist.MultivariateStudentT(4, normal.loc, normal.scale_tril)


def two_laplace_sites(space: Any) -> dist.Distribution:
    mean, spread = _mean_and_spread(space)
    basis = sample("basis", dist.Normal(0, space.scale).expand([2, space.num_features]).to_event(2))
    with space.plate:
        first, second = sample("first", dist.Laplace()), sample("second", dist.Laplace())
    moved = mean + first[:, None] * basis[0] + second[:, None] * basis[1]
    return dist.Normal(moved, spread).to_event(1)


OWN = (lkj, switch, student_t, multivariate_t, two_laplace_sites)
ZOO = (
    mtl.Independent(),
    mtl.Pooled(),
    mtl.Clusters(3),
    mtl.Subspace(3),
    mtl.SparseSources(3),
    mtl.SparseBasis(3),
    mtl.Latent(3, dist.StudentT(4)),
    mtl.SharedComponent(),
    mtl.RelevantDimensions(),
    mtl.Duplicated(),
    mtl.Evolving(),
    mtl.Mixture([mtl.Noisy(), mtl.Subspace(3)]),
    mtl.ProcessClusters(2),
    mtl.JointSparse(),
)
LARGE = Workload(400, 40, 30)


class OwnKind(NamedTuple):
    """Tasks of the kind that a prior of the gallery describes, with `LARGE`'s sizes."""

    name: str

    def simulate(self, seed: int) -> Simulated:
        return Simulated.of(self.name, LARGE.tasks, LARGE.rows, LARGE.features, seed)


def _fitter(prior: Any, workload: Workload | OwnKind) -> Callable[[Any], Fitted]:
    warnings.simplefilter("ignore")  # the table has the stop reason
    engine = mtl.MAP() if isinstance(prior, mtl.JointSparse) else mtl.EM()

    def fit(data: Any) -> Fitted:
        if isinstance(workload, OwnKind):
            tasks = data.tasks()
        else:
            tasks = mtl.Tasks.from_formula(workload.formula, data)
        result = mtl.Model(prior, mtl.Gaussian()).fit(tasks, engine, progress=False)
        return Fitted(lambda: result.stop_reason)

    return fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["small", "large"])
    parser.add_argument("only", nargs="*", help="parts of the priors' names")
    parser.add_argument("--limit", type=float, default=200, help="seconds for one call")
    options = parser.parse_args()
    workload, repeats = (WORKLOADS["W1"], 7) if options.size == "small" else (LARGE, 0)
    cases: list[tuple[Any, Any]] = [(prior, workload) for prior in (OWN if repeats else ZOO)]
    if not repeats:
        cases += [(prior, OwnKind(prior.__name__)) for prior in gallery.GALLERY]

    noisy = time_calls(partial(_fitter, mtl.Noisy()), workload, repeats, options.limit)
    print(f"Noisy(): first call {noisy.first:.2f} s, repeat {noisy.repeat:.3f} s", flush=True)
    for prior, data in cases:
        name = getattr(prior, "__name__", None) or repr(prior)
        if options.only and not any(part in name for part in options.only):
            continue
        timing = time_calls(partial(_fitter, prior), data, repeats, options.limit)
        line = f"{name}: first call {timing.first / noisy.first:.1f}x"
        line += f", repeat {timing.repeat / noisy.repeat:.1f}x" if repeats else ""
        reasons = timing.failure or ", ".join(sorted(set(timing.estimates)))
        print(f"{line}, peak {timing.peak_gb:.1f} GB; {reasons}", flush=True)


if __name__ == "__main__":
    main()
