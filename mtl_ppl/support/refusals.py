"""Pairings of a prior and a call that have no meaning. The manual's table is made from these."""

from enum import Enum


class Refusal(Enum):
    """Each value names the priors, what they are refused, and the reason with a way forward."""

    NEW_TASKS = (
        "JointSparse, and a custom prior that ties tasks together and is not Gaussian or that "
        "holds its own arrays with a row per task",
        "predicting or adapting to a new task",
        "It has no law for a new task. Include the task in the fit, or use a prior that has one, "
        "such as RelevantDimensions() or a MatrixNormal built from space.covariates.",
    )
    TASK_SCORES = (
        "JointSparse, a custom prior that has no law for a new task, and any prior on wide data",
        "scoring whole held-out tasks",
        "A task's evidence is not available there. Use cross_validate with over='rows'.",
    )
    EVIDENCE = (
        "JointSparse",
        "fitting by EM()",
        "It has no evidence that EM could compute. Use MAP(), or NUTS() on a small problem.",
    )
    LOSS = (
        "JointSparse under MAP(), and selection_path",
        "a likelihood other than Gaussian(), Bernoulli() or Binomial()",
        "The solver has the squared and the logistic loss only. Use NUTS() on a small problem, "
        "or RelevantDimensions().",
    )
    MIXING = (
        "Evolving, JointSparse, or a custom prior that ties tasks together",
        "being part of a mixture",
        "A mixture draws each task on its own. Use the prior alone.",
    )
    NESTING = (
        "ProcessClusters",
        "being part of a Mixture or a custom prior",
        "It replaces the columns by features of its own. Use it alone, with a kernel per cluster.",
    )
    COEFFICIENTS = (
        "ProcessClusters",
        "anything that reads or sets coefficients (coef, coef_sd, top_features, "
        "compare_posteriors, and priors for mean or covariance)",
        "Its tasks are functions, and have none. Use predict, predict_interval and "
        "local['membership'], or Clusters(n) for linear tasks.",
    )
    ROWS = (
        "any prior on wide data, in a fit that was saved without its rows",
        "adapting a task that the fit had when it was saved",
        "Its new rows would have to be weighed with the old ones. Save with rows=True.",
    )
    DISTRIBUTED = (
        "Evolving, ProcessClusters, JointSparse, any prior on wide data, and a custom prior that "
        "ties tasks together or reads their number, times or covariates",
        "fitting with distributed=True",
        "Processes share only sums over exchangeable tasks with the same few features. Fit it in "
        "one process.",
    )
    RESUMING = (
        "JointSparse, and any prior on wide data",
        "init=",
        "Those fits always take their own start. Leave it out.",
    )
    RANK = (
        "a prior with Gaussian sources and a normal basis, such as Subspace",
        "a rank above the number of varying terms",
        "The extra sources would add nothing. Lower the rank, or use SparseSources.",
    )

    def error(self, detail: str) -> ValueError:
        priors, call, reason = self.value
        kind = NoCoefficientsError if self is Refusal.COEFFICIENTS else ValueError
        return kind(f"{detail} For {priors}, {call} is refused. {reason}")


class NoCoefficientsError(ValueError, AttributeError):
    """Being an `AttributeError` too makes `hasattr(fit, "coef")` false."""


def table() -> str:
    """Return all the refusals in Markdown."""
    rows = [("For", "This is refused", "Why, and what to do"), ("---",) * 3]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows + [each.value for each in Refusal])
