"""Slow, obvious versions of what the library computes, on dense matrices in the data's units."""

import numpy as np
from scipy import linalg, stats


def design(frame):
    return np.c_[np.ones(len(frame)), frame[["x1", "x2"]]]


def shared_values(fit):
    """Return the mean, covariance and common coefficients; Independent learns no mean."""
    shared = fit.shared
    mean = shared["mean"].values if "mean" in shared else None
    covariance = shared["covariance"].values if "covariance" in shared else np.zeros((3, 3))
    return mean, covariance, shared["common"].values


def response_covariance(frame, covariance, noise_sd):
    x, g = design(frame), frame["g"].to_numpy()
    return (x @ covariance @ x.T) * (g[:, None] == g) + noise_sd**2 * np.eye(len(frame))


def log_evidence(frame, mean, covariance, common, noise_sd):
    centre = design(frame) @ mean + frame["z"] * common[0]
    distribution = stats.multivariate_normal(
        centre, response_covariance(frame, covariance, noise_sd)
    )
    return distribution.logpdf(frame["y"])


def task_posterior(rows, mean, covariance, common, noise_sd):
    x = design(rows)
    gain = covariance @ x.T @ np.linalg.inv(x @ covariance @ x.T + noise_sd**2 * np.eye(len(x)))
    residual = rows["y"].to_numpy() - rows["z"].to_numpy() * common[0] - x @ mean
    return mean + gain @ residual, covariance - gain @ x @ covariance


def joint_posterior(frame, covariance, noise_sd, num_tasks):
    """Return the mean and covariance of [μ, β, θ₀ - μ, θ₁ - μ, ...] under a flat prior on μ, β."""
    matrix = joint_design(frame, num_tasks)
    prior = linalg.block_diag(np.zeros((4, 4)), *[np.linalg.inv(covariance)] * num_tasks)
    posterior = np.linalg.inv(prior + matrix.T @ matrix / noise_sd**2)
    return posterior @ matrix.T @ frame["y"].to_numpy() / noise_sd**2, posterior


def joint_design(frame, num_tasks):
    x, member = design(frame), np.eye(num_tasks)[frame["g"]]
    return np.c_[x, frame["z"], (member[:, :, None] * x[:, None]).reshape(len(x), -1)]
