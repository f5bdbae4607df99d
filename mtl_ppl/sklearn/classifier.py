"""Multi-task classification as a scikit-learn estimator."""

from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted

from mtl_ppl.data.columns import Floats, MatrixLike, holds_numbers
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.table import Mask
from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.likelihoods.softmax import Categorical, DiscreteChoice
from mtl_ppl.model import Model
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.sklearn.base import MultiTaskEstimator, Training
from mtl_ppl.support.messages import listing


class MultiTaskClassifier(ClassifierMixin, MultiTaskEstimator):
    """A logistic regression for each task, with a learned prior through which they share data.

    The tasks are the values of the column `task` of `X`, or else the labels of a multilabel `y`,
    in which NaN is unobserved. With neither, all rows are one task. Three or more classes are
    fitted together, by a softmax.

    Args:
        prior: How the tasks are related: a built-in prior, or a NumPyro function of `space`.
            None is `Noisy()`, or `Noisy("isotropic")` if three or more classes have over 100
            varying coefficients in all.
        task: The name or position of the column of `X` that holds each row's task.
        common: The names or positions of columns with one coefficient for all tasks. The others
            vary by task.
        groups: The names or positions of columns that hold further grouping factors, each with a
            varying intercept. A dictionary also gives their priors, as in `{"week": Evolving()}`.
        fit_intercept: Whether each task has an intercept.
        likelihood: None is `Categorical()`, which for two classes is `Bernoulli()`. `Bernoulli()`
            fits more classes one-vs-rest, and is the default with `groups` or `JointSparse`. For
            ordered classes, use `Ordinal()`, with its `levels` unless `y` holds plain numbers.
        priors: Distributions or fixed values for the shared sites, as in `Model`.
        standardize: Whether the default priors apply to centred and scaled data, as in `Model`.
        engine: None is `EM()`, or `MAP()` under `JointSparse`.
        new_tasks: Whether a task or level that `fit` did not see is predicted from the prior with a
            warning ("warn"), without one ("prior"), or refused ("error").
        random_state: The engine's seed, or a `RandomState` or None to draw one.

    Attributes:
        classes_: The sorted classes, or for a multilabel `y` each label's two values, as rows.
        fit_: The underlying `Fit`, or for one-vs-rest a list with one per class.
        tasks_: The task labels, in the order of `coef_`.
        n_features_in_: The number of columns of `X`, those of labels included.
        feature_names_in_: Their names, if `X` had names.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.task is None
        return tags

    def fit(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit all the tasks, and return the estimator.

        Args:
            X: An array, a pandas or Polars frame, or a sparse matrix, with no missing values.
            y: A class per row. With no `task`, it may be a multilabel matrix of rows by labels,
                which holds two values such as 0 and 1.
            sample_weight: Frequencies: 2 counts a row twice, and 0 leaves it out.
        """
        data = self._read(X, y, sample_weight)
        is_multilabel = data.y.ndim == 2 and data.y.shape[1] > 1
        has_softmax = not (
            is_multilabel or data.inputs.groups is not None or isinstance(self.prior, JointSparse)
        )
        model = self._model(Categorical() if has_softmax else Bernoulli())
        likelihood = model.likelihood
        if type(likelihood) is DiscreteChoice or not isinstance(likelihood, Bernoulli | Ordinal):
            raise ValueError(
                f"likelihood must be Categorical(), Bernoulli() or Ordinal(), which have classes, "
                f"not {likelihood}. MultiTaskRegressor takes those of a number."
            )
        if isinstance(likelihood, Ordinal) and likelihood.levels is None:
            _require_plain_numbers(y)
        if is_multilabel:
            self._fit_labels(model, data)
        else:
            self._fit_classes(model, data)
        return self

    def _fit_labels(self, model: Model, data: Training) -> None:
        """Fit a multilabel `y`, with a task for each of its columns."""
        if isinstance(model.likelihood, Ordinal):
            raise ValueError("Ordinal() takes one column of y. Put the tasks in a column of X.")
        frame = pd.DataFrame(data.y)
        # Drop any categorical dtype, whose order would otherwise decide which value is positive.
        values = frame.to_numpy()
        used = values[_in_use(data)]
        self._class_values = _classes(pd.Series(used[pd.notna(used)]).infer_objects().to_numpy())
        if len(self._class_values) > 2:
            raise ValueError(
                "A y with several columns must hold the same two values in all, such as 0 and 1, "
                f"but has {listing(self._class_values)}. For more classes, fit one column at a "
                "time."
            )
        # If `classes_` held the labels' positions, scorers would take two labels for two classes.
        self.classes_ = np.tile(self._class_values, (frame.shape[1], 1))
        self._fit(model, data, [pd.DataFrame(values, columns=frame.columns)])

    def _fit_classes(self, model: Model, data: Training) -> None:
        """Fit a `y` with one class per row, in one model or one-vs-rest."""
        y = column_or_1d(data.y, warn=True)
        if pd.isna(y).any():
            raise ValueError(
                "Input y contains NaN or another missing value. Drop those rows: only a y with a "
                "column per task may have unobserved values."
            )
        classes = _classes(y[_in_use(data)])
        levels = np.array(getattr(model.likelihood, "levels", None) or classes)
        self._class_order = np.argsort(levels)
        self._class_values = self.classes_ = levels[self._class_order]
        is_softmax = isinstance(model.likelihood, Categorical) and len(levels) > 2
        size = len(levels) * (data.inputs.varying.shape[1] + self.fit_intercept)
        if is_softmax and self.prior is None and size > MOST_NARROW:
            model = Model(Noisy("isotropic"), model.likelihood, model.priors, model.standardize)
        is_one_model = is_softmax or isinstance(model.likelihood, Ordinal) or len(classes) == 2
        self._fit(model, data, [y] if is_one_model else [y == value for value in classes])

    def predict_proba(self, X: MatrixLike) -> Floats:
        """Return probabilities, as rows by `classes_`, or rows by labels for multilabel data.

        A label's probability is that of its second value. Probabilities are averaged over the
        posterior. Those of a one-vs-rest fit are then scaled to add up to 1.
        """
        first, *others = self._predict(Fit.predict_proba, X)
        if not others:
            return first[..., 1] if self._is_multioutput else first[:, self._class_order]
        # Far from the data, every class's probability can underflow.
        unnormalised = np.column_stack([binary[:, 1] for binary in (first, *others)])
        unnormalised += np.finfo(float).tiny
        return unnormalised / unnormalised.sum(axis=1, keepdims=True)

    def predict(self, X: MatrixLike) -> NDArray[np.generic]:
        """Return each row's most probable class, or for multilabel data a value per label."""
        probabilities = self.predict_proba(X)
        chosen = probabilities > 0.5 if self._is_multioutput else probabilities.argmax(axis=1)
        return self._class_values[chosen.astype(np.intp)]

    def score(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy: for multilabel data, the fraction of rows with no wrong label.

        An unobserved label is never wrong, and a row with none observed is left out.
        """
        check_is_fitted(self)
        if not self._is_multioutput:
            return super().score(X, y, sample_weight)
        actual, predicted, weights = self._observed(X, y, sample_weight)
        observed = actual.notna().to_numpy()
        weights = weights * observed.any(axis=1)
        values = actual.to_numpy()[observed]
        if not weights.any():
            raise ValueError("y has no observed values to score.")
        if unknown := set(values.tolist()) - set(self._class_values.tolist()):
            raise ValueError(
                f"y holds {listing(unknown)}, but the fitted values are "
                f"{listing(self._class_values)}."
            )
        wrong = np.zeros_like(observed)
        wrong[observed] = values != predicted.to_numpy()[observed]
        return float(np.average(~wrong.any(axis=1), weights=weights))

    @property
    def coef_(self) -> Floats:
        """The posterior mean slopes: tasks by the columns of `X` other than those of labels.

        Three or more unordered classes have an axis first. With a one-dimensional `y` and no
        `task`, the shape is that of `LogisticRegression`.
        """
        _, slopes = self._coefficients()
        return self._shaped(slopes)

    @property
    def intercept_(self) -> Floats:
        """The posterior mean intercept for each row of `coef_`, or zero without `fit_intercept`."""
        intercepts, _ = self._coefficients()
        return self._shaped(intercepts)

    def _shaped(self, values: Floats) -> Floats:
        """Drop the axis of tasks if there are none, or else that of classes if it has one entry."""
        if len(values) == len(self._class_values) > 2:
            values = values[self._class_order]
        if not self._has_tasks:
            return values[:, 0]
        return values if len(values) > 1 else values[0]


def _in_use(data: Training) -> slice | Mask:
    """Return an index of the rows that have a positive weight."""
    return slice(None) if data.weights is None else data.weights > 0


def _classes(y: NDArray[np.generic]) -> NDArray[np.generic]:
    assert_all_finite(y, input_name="y")
    check_classification_targets(y)
    classes = unique_labels(y)
    if len(classes) < 2:
        description = f"one class, {listing(classes)}" if len(classes) else "no observed value"
        raise ValueError(
            f"y must have at least two classes in the rows in use, but has {description}."
        )
    return classes


def _require_plain_numbers(y: MatrixLike) -> None:
    frame = pd.DataFrame(in_pandas(y))
    if not all(holds_numbers(column) for _, column in frame.items()):
        raise ValueError(
            "List the classes from lowest to highest, in Ordinal(levels=[...]). scikit-learn's "
            "tools sort text and categories alphabetically, which would lose their order."
        )
