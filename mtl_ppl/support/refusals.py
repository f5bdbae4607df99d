"""Errors for unsupported requests that more than one package has to raise."""

from collections.abc import Iterable

from mtl_ppl.support.messages import listing


class NoCoefficientsError(ValueError, AttributeError):
    """Raised when coefficients are asked of a fit that has none.

    It is also an `AttributeError`, so that `hasattr(fit, "coef")` is False.
    """


def no_coefficients(consequence: str) -> NoCoefficientsError:
    """Return the error for a call that needs coefficients, under `ProcessClusters`."""
    return NoCoefficientsError(
        f"Under ProcessClusters the tasks are functions and have no coefficients, so "
        f"{consequence}. Use predict, predict_interval and local['membership'], or Clusters(n) for "
        "linear tasks."
    )


def no_new_tasks(prior: object, labels: Iterable[object] | None = None) -> ValueError:
    """Return the error for new tasks under a prior that describes only the fitted ones."""
    if labels is None:
        return ValueError(
            f"at='new' needs a distribution for a new task, and {prior} has none. Use at='typical'."
        )
    return ValueError(
        f"The fit has not seen {listing(labels)}, and {prior} has no distribution for a new task. "
        "Include the task in the fit, or use a prior that has one, such as RelevantDimensions() "
        "or a MatrixNormal built from space.covariates."
    )


def no_task_scores(prior: object, is_wide: bool) -> ValueError:
    """Return the error for scoring held-out tasks whose marginal likelihood is not available."""
    reason = (
        "the wide solver does not compute the evidence of a new task"
        if is_wide
        else "it has no distribution for a new task"
    )
    return ValueError(
        f"Whole held-out tasks cannot be scored under {prior}: {reason}. Use cross_validate with "
        "over='rows'."
    )
