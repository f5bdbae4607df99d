"""How much of a simulation's structure a fit recovered."""

import numpy as np
from scipy import linalg, optimize
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import mtl_ppl as mtl

Truth = dict[str, np.ndarray]
Measures = dict[str, float]


def assignments(fit: mtl.Fit) -> np.ndarray:
    """Return each task's most probable cluster."""
    return np.asarray(fit.local["membership"]).argmax(axis=1)


def memberships(fit: mtl.Fit, truth: Truth) -> Measures:
    agreement = adjusted_rand_score(truth["clusters"], assignments(fit))
    return {"memberships, adjusted Rand index (1 is exact)": agreement}


def distinct_tasks(fit: mtl.Fit, truth: Truth) -> Measures:
    return {
        "distinct tasks, found": len(np.unique(assignments(fit))),
        "distinct tasks, true": len(np.unique(truth["clusters"])),
    }


def subspace(fit: mtl.Fit, truth: Truth) -> Measures:
    basis = np.asarray(fit.shared["basis"])
    angles = linalg.subspace_angles(basis, truth["basis"])
    # A basis that lost a dimension has fewer angles, and those may all be small.
    largest = angles.max() if len(angles) == truth["basis"].shape[1] else np.pi / 2
    return {"subspace, largest angle in degrees": np.degrees(largest)}


def directions(fit: mtl.Fit, truth: Truth) -> Measures:
    """Match the columns of the basis to the true ones, up to order and sign."""
    found, true = (
        basis / np.linalg.norm(basis, axis=0).clip(1e-300)
        for basis in (np.asarray(fit.shared["basis"]), truth["basis"])
    )
    angles = np.degrees(np.arccos(np.abs(found.T @ true).clip(max=1)))
    worst = angles[optimize.linear_sum_assignment(angles)].max()
    return {"source directions, worst angle in degrees": worst}


def relevant_features(fit: mtl.Fit, truth: Truth) -> Measures:
    relevance, relevant = np.asarray(fit.shared["relevance"]), truth["relevant"]
    return {
        "relevant features, AUC (1 is exact)": roc_auc_score(relevant, relevance),
        "share of the relevance on them": relevance[relevant].sum() / relevance.sum(),
    }


def base(fit: mtl.Fit, truth: Truth) -> Measures:
    return {"base, relative error": _relative_error(fit.shared["mean"], truth["mean"])}


def drift(fit: mtl.Fit, truth: Truth) -> Measures:
    found, true = np.asarray(fit.shared["drift"]), truth["drift"]
    return {
        "drift sd, found over true": np.sqrt(np.trace(found) / np.trace(true)),
        "drift covariance, relative error": _relative_error(found, true),
    }


def _relative_error(found: np.ndarray, true: np.ndarray) -> float:
    return np.linalg.norm(np.asarray(found) - true) / np.linalg.norm(true)
