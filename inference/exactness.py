"""Compare NUTS with NumPyro's plain NUTS on `model(tasks)`, for each prior, on one small problem.

The mean and the variance of every coefficient, and of the shared quantities that have no labels
or signs, are compared in units of their Monte Carlo error. Among so many, the largest gap of two
exact samplers is usually between 2 and 3.5.
"""

import argparse
import sys
from pathlib import Path

import arviz as az
import jax
import numpy as np
import pandas as pd
from numpyro import infer
from replicates import quiet_fit

import mtl_ppl as mtl

sys.path.append(str(Path(__file__).parent.parent / "models"))
from simulated import student_t

PRIORS = {
    "Noisy": mtl.Noisy(),
    "Independent": mtl.Independent(),
    "Pooled": mtl.Pooled(),
    "Clusters": mtl.Clusters(2),
    "Latent": mtl.Latent(1),
    "Subspace": mtl.Subspace(2),
    "SparseSources": mtl.SparseSources(2),
    "SparseBasis": mtl.SparseBasis(2),
    "SharedComponent": mtl.SharedComponent("laplace", "laplace"),
    "RelevantDimensions": mtl.RelevantDimensions(),
    "Duplicated": mtl.Duplicated(truncation=8),
    "Evolving": mtl.Evolving(),
    "Evolving-sources": mtl.Evolving(2, reverting=True),
    "Mixture": mtl.Mixture([mtl.Pooled(), mtl.Noisy()]),
    "Student-t": student_t,
    "crossed": mtl.Noisy(),
}
SITES = (
    "coef",
    "common",
    "noise_sd",
    "concentration",
    "timescale",
    "spread",
    "relevance",
    "item.coef",
)


def small_problem(is_crossed: bool) -> mtl.Tasks:
    rng, task = np.random.default_rng(0), np.repeat(np.arange(6), 4)
    x, z = rng.normal(size=(2, len(task)))
    intercept, slope = rng.normal([0.3, 0.8], 0.5, (6, 2))[task].T
    frame = pd.DataFrame({"y": rng.normal(intercept + slope * x + z / 2), "x": x, "z": z})
    frame = frame.assign(task=task, item=np.arange(len(task)) % 5)
    return mtl.Tasks.from_formula("y ~ x + z + (x | task)" + " + (1 | item)" * is_crossed, frame)


def moments(draws: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two moments of each value, and their Monte Carlo errors."""
    powers = np.moveaxis(np.dstack([draws - centre, (draws - centre) ** 2]), 2, 0)
    effective = np.array([float(az.ess(own, method="mean")) for own in powers])
    return powers.mean(axis=(1, 2)), powers.std(axis=(1, 2)) / np.sqrt(effective)


def measure(name: str, draws: int) -> dict[str, object]:
    model, tasks = mtl.Model(PRIORS[name], mtl.Gaussian()), small_problem(name == "crossed")
    fit = quiet_fit(model, tasks, mtl.NUTS(4, 500, draws), 0)
    tuned = fit.to_arviz(log_likelihood=False, posterior_predictive=False, prior=False).posterior
    with jax.enable_x64(True):
        kernel = infer.NUTS(model, target_accept_prob=0.95)
        mcmc = infer.MCMC(kernel, num_warmup=1000, num_samples=4 * draws, progress_bar=False)
        mcmc.run(jax.random.key(0), tasks)
        plain = jax.tree.map(np.asarray, mcmc.get_samples())
    ours, theirs = (
        np.dstack([np.reshape(np.asarray(own[n]), (4, draws, -1)) for n in SITES if n in tuned])
        for own in (tuned, plain)
    )
    (a, error_a), (b, error_b) = (moments(own, theirs.mean(axis=(0, 1))) for own in (ours, theirs))
    error = np.hypot(error_a, error_b)
    return {
        "largest gap": f"{np.abs((a - b) / error).max():.1f}",
        "moments": len(a),
        "error of a mean, in sd": f"{np.median(np.split(error, 2)[0] / theirs.std((0, 1))):.3f}",
        "outcome": fit.stop_reason,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PRIORS, default=list(PRIORS))
    parser.add_argument("--draws", type=int, default=1500, help="for each of 4 chains")
    arguments, table = parser.parse_args(), {}
    for name in arguments.only:
        table[name] = measure(name, arguments.draws)
        print(name, table[name], file=sys.stderr)
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
