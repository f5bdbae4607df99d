"""Draw the zoo page's pictures: tasks simulated from each prior, with its shared sites held."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mtl_ppl as mtl

TASKS = 300
ORIGIN, SMALL, TILTED = np.zeros(2), 0.01 * np.eye(2), np.array([[1.0, 0.6], [0.6, 0.7]])
LINE = {"mean": ORIGIN, "basis": [[1.2], [0.7]], "covariance": SMALL}
PLANE = {"mean": ORIGIN, "basis": [[1.0, -0.2], [0.3, 0.9]], "covariance": SMALL / 10}
GROUPS = {
    "mean": [[-2, 1], [1.5, 1.8], [1, -1.5]],
    "covariance": [0.2 * TILTED, 0.1 * np.eye(2), 0.25 * np.eye(2)],
    "weights": [0.3, 0.3, 0.4],
}
CORE = {"0.mean": ORIGIN, "0.covariance": 3 * SMALL, "1.mean": ORIGIN, "1.covariance": 2 * TILTED}
PICTURES = {
    "independent": (mtl.Independent(), {"slope_scale": 1.0}),
    "pooled": (mtl.Pooled(), {"mean": [1.0, 0.5]}),
    "noisy": (mtl.Noisy(), {"mean": [1.0, 0.5], "covariance": 0.5 * TILTED}),
    "clusters": (mtl.Clusters(3), GROUPS),
    "latent": (mtl.Latent(2, dist.Exponential()), PLANE | {"mean": [-2.0, -2.5]}),
    "subspace": (mtl.Subspace(1), LINE),
    "sparse_sources": (mtl.SparseSources(2), PLANE),
    "sparse_basis": (mtl.SparseBasis(1), LINE | {"basis": [[1.2], [0.0]], "mean": [0.0, 1.0]}),
    "shared_component": (
        mtl.SharedComponent(own="laplace"),
        {"mean": [1.5, 1], "slope_scale": 0.5},
    ),
    "relevant_dimensions": (mtl.RelevantDimensions(), {"relevance": [1.5, 0.001]}),
    "joint_sparse": (mtl.JointSparse(float("inf"), strength=TASKS / 2), {}),
    "duplicated": (
        mtl.Duplicated(),
        {"mean": ORIGIN, "covariance": 2 * np.eye(2), "concentration": 2},
    ),
    "evolving": (mtl.Evolving(), {"mean": ORIGIN, "drift": 0.02 * np.eye(2)}),
    "mixture": (mtl.Mixture([mtl.Noisy(), mtl.Noisy()]), CORE | {"weights": [0.8, 0.2]}),
}


def draw_curves(path: Path, count: int = 30) -> None:
    x = np.linspace(-4, 4, 60)
    tasks = mtl.Tasks(np.tile(x, count)[:, None], task=np.repeat(np.arange(count), len(x)))
    values = {"weights": [0.5, 0.5], "slope_scale": 0.15, "intercept_scale": 0.1, "noise_sd": 1e-3}
    y = mtl.Model(mtl.ProcessClusters(2), mtl.Gaussian()).simulate(tasks, values=values)["y"]
    figure, axes = plt.subplots(figsize=(2.4, 2.4), layout="constrained")
    axes.plot(x, y.values.reshape(count, -1).T, "C0", linewidth=0.6, alpha=0.6)
    axes.set(xlabel="x", ylabel="f(x)", xticks=[0], yticks=[])
    figure.savefig(path, dpi=80)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path(__file__).parent)
    folder = parser.parse_args().to
    tasks = mtl.Tasks(np.ones((TASKS, 2)), task=np.arange(TASKS), intercept=False)
    for name, (prior, values) in PICTURES.items():
        model = mtl.Model(prior, mtl.Gaussian(), standardize=False)
        coef = model.simulate(tasks, values=values, seed=1)["coef"].values[0]
        points, repeats = np.unique(coef.round(9), axis=0, return_counts=True)
        figure, axes = plt.subplots(figsize=(2.4, 2.4), layout="constrained")
        axes.scatter(*points.T, s=5 * repeats**0.7, alpha=0.6, linewidths=0)
        if isinstance(prior, mtl.Evolving):
            axes.plot(*coef.T, linewidth=0.5)
        axes.set(xlim=(-4, 4), ylim=(-4, 4), xlabel="θ₁", ylabel="θ₂", xticks=[0], yticks=[0])
        figure.savefig(folder / f"{name}.png", dpi=80)
        plt.close(figure)
    draw_curves(folder / "process_clusters.png")


if __name__ == "__main__":
    main()
