"""Multi-task classification as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted

from mtl_ppl.data.columns import Floats, holds_numbers
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.model import Model
from mtl_ppl.sklearn.base import MultiTaskEstimator, Training
from mtl_ppl.support.messages import listing


class MultiTaskClassifier(ClassifierMixin, MultiTaskEstimator):
    """A logistic regression for each task, with a learned prior through which they share data.

    The tasks are the values of the column `task` of `X`, or else the labels of a multilabel `y`,
    in which NaN is unobserved. With neither, all rows are one task. Three or more classes are
    fitted one against the rest, unless the likelihood is `Ordinal`.

    Args:
        prior: How the tasks are related: one of the zoo, or a NumPyro function of `space`. None
            is `Noisy()`.
        task: The name or position of the column of `X` that holds each row's task.
        common: The names or positions of columns with one coefficient for all tasks. The others
            vary by task.
        fit_intercept: Whether each task has an intercept.
        likelihood: None is `Bernoulli()`. For ordered classes, use `Ordinal()`, with its `levels`
            unless `y` holds plain numbers.
        priors: Distributions or fixed values for the shared sites, as in `Model`.
        standardize: Whether the default priors apply to centred and scaled data, as in `Model`.
        engine: None is `EM()`, or `MAP()` under `JointSparse`.
        new_tasks: Whether a task that `fit` did not see is predicted from the prior with a warning
            ("warn"), without one ("prior"), or refused ("error").
        random_state: The engine's seed, or a `RandomState` or None to draw one.

    Attributes:
        classes_: The sorted classes, or for a multilabel `y` a row with the two values per label.
        fit_: The underlying `Fit`, or for one against the rest a list with one per class.
        tasks_: The task labels, in the order of `coef_`.
        n_features_in_: The number of columns of `X`, the task's included.
        feature_names_in_: Their names, if `X` had names.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.task is None
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all the tasks, and return the estimator.

        Args:
            X: An array, a pandas or Polars frame, or a sparse matrix, with no missing values.
            y: A class per row, or with no `task`, rows by labels with two values, such as 0 and 1.
            sample_weight: Frequencies: 2 counts a row twice, and 0 leaves it out.
        """
        data, model = self._read(X, y, sample_weight), self._model(Bernoulli())
        likelihood = model.likelihood
        if not isinstance(likelihood, Bernoulli | Ordinal):
            raise ValueError(
                f"likelihood must be Bernoulli() or Ordinal(), which have classes, not "
                f"{likelihood}. MultiTaskRegressor takes the others."
            )
        if isinstance(likelihood, Ordinal) and likelihood.levels is None:
            _require_plain_numbers(y)
        if data.y.ndim == 2 and data.y.shape[1] > 1:
            self._fit_labels(model, data)
        else:
            self._fit_classes(model, data)
        return self

    def _fit_labels(self, model: Model, data: Training) -> None:
        if isinstance(model.likelihood, Ordinal):
            raise ValueError("Ordinal() takes one column of y. Put the tasks in a column of X.")
        frame = pd.DataFrame(data.y)
        # As plain values, or a categorical's own order would choose the positive one.
        values = frame.to_numpy()
        used = values[_in_use(data)]
        self._values = _classes(pd.Series(used[pd.notna(used)]).infer_objects().to_numpy())
        if len(self._values) > 2:
            raise ValueError(
                "A y with several columns must hold the same two values in all, such as 0 and 1, "
                f"but has {listing(self._values)}. For more classes, fit one column at a time."
            )
        # Were these the labels' positions, scorers would take two labels for two classes.
        self.classes_ = np.tile(self._values, (frame.shape[1], 1))
        self._fit(model, data, [pd.DataFrame(values, columns=frame.columns)])

    def _fit_classes(self, model: Model, data: Training) -> None:
        y = column_or_1d(data.y, warn=True)
        if pd.isna(y).any():
            raise ValueError(
                "Input y contains NaN or another missing value. Drop those rows: only a y with a "
                "column per task may have unobserved values."
            )
        classes = _classes(y[_in_use(data)])
        is_ordinal = isinstance(model.likelihood, Ordinal)
        levels = np.array(getattr(model.likelihood, "levels", None) or classes)
        self._order = np.argsort(levels)
        self._values = self.classes_ = levels[self._order]
        at_once = is_ordinal or len(classes) == 2
        self._fit(model, data, [y] if at_once else [y == each for each in classes])

    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities: rows by `classes_`, or for multilabel data rows by labels.

        A label's probability is that of its second value. All average over the posterior. One
        against the rest, they are then scaled to add up to 1.
        """
        first, *others = self._predict(Fit.predict_proba, X)
        if not others:
            return first[..., 1] if self._by_output else first[:, self._order]
        # Far from the data, every class's probability can underflow.
        shares = np.column_stack([each[:, 1] for each in (first, *others)]) + np.finfo(float).tiny
        return shares / shares.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's likeliest class, or rows by labels in the two values that `y` had."""
        probabilities = self.predict_proba(X)
        chosen = probabilities > 0.5 if self._by_output else probabilities.argmax(axis=1)
        return self._values[chosen.astype(np.intp)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: for multilabel data, the share of rows with no wrong label.

        An unobserved label is never wrong, and a row with none observed is left out.
        """
        check_is_fitted(self)
        if not self._by_output:
            return super().score(X, y, sample_weight)
        y, predicted, weights = self._observed(X, y, sample_weight)
        observed = y.notna().to_numpy()
        weights, values = weights * observed.any(axis=1), y.to_numpy()[observed]
        if not weights.any():
            raise ValueError("y has no observed values to score.")
        if unknown := set(values.tolist()) - set(self._values.tolist()):
            raise ValueError(
                f"y holds {listing(unknown)}, but the fitted values are {listing(self._values)}."
            )
        wrong = np.zeros_like(observed)
        wrong[observed] = values != predicted.to_numpy()[observed]
        return float(np.average(~wrong.any(axis=1), weights=weights))

    @property
    def coef_(self) -> Floats:
        """The posterior mean slopes: tasks by the columns of `X` other than the task's.

        One against the rest, an axis of classes comes first. With a one-dimensional `y` and no
        `task`, the shape is that of `LogisticRegression`.
        """
        return self._shaped(self._coefficients()[1])

    @property
    def intercept_(self) -> Floats:
        """The posterior mean intercept for each row of `coef_`, or zero without `fit_intercept`."""
        return self._shaped(self._coefficients()[0])

    def _shaped(self, values: Floats) -> Floats:
        if not self._has_tasks:
            return values[:, 0]
        return values if len(values) > 1 else values[0]


def _in_use(data: Training) -> Any:
    return slice(None) if data.weights is None else data.weights > 0


def _classes(y: NDArray[Any]) -> NDArray[Any]:
    assert_all_finite(y, input_name="y")
    check_classification_targets(y)
    classes = unique_labels(y)
    if len(classes) < 2:
        found = f"one class, {listing(classes)}" if len(classes) else "no observed value"
        raise ValueError(f"y must have at least two classes in the rows in use, but has {found}.")
    return classes


def _require_plain_numbers(y: Any) -> None:
    frame = pd.DataFrame(in_pandas(y))
    if not all(holds_numbers(column) for _, column in frame.items()):
        raise ValueError(
            "List the classes from lowest to highest, in Ordinal(levels=[...]). scikit-learn's "
            "tools sort text and categories alphabetically, which would lose their order."
        )
