"""What the regressor and the classifier have in common."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mtl_ppl.data.columns import Floats, as_frame, require_same_order
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.results.prediction import NewTasks
from mtl_ppl.sklearn.inputs import Column, ColumnRoles, Inputs, as_table, check_labels
from mtl_ppl.support.messages import (
    gathering,
    listing,
    require_choice,
    require_flag,
    require_whole,
    warn,
)

T = TypeVar("T")


class Training(NamedTuple):
    """The arguments of `fit`, with `X` and the weights checked."""

    inputs: Inputs
    y: Any  # an array of one or two dimensions, or a frame
    weights: Floats | None


class MultiTaskEstimator(BaseEstimator):
    """Turns scikit-learn's `X, y` into `Tasks`, and a `Fit` into fitted attributes."""

    def __init__(
        self,
        prior: Prior | Callable[[Space], dist.Distribution] | None = None,
        *,
        task: Column | None = None,
        common: Column | Sequence[Column] | None = None,
        fit_intercept: bool = True,
        likelihood: BaseLikelihood | None = None,
        priors: Mapping[str, Any] | None = None,
        standardize: bool = True,
        engine: Engine | None = None,
        new_tasks: NewTasks = "warn",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.prior = prior
        self.task = task
        self.common = common
        self.fit_intercept = fit_intercept
        self.likelihood = likelihood
        self.priors = priors
        self.standardize = standardize
        self.engine = engine
        self.new_tasks = new_tasks
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self.task is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def _read(self, X: Any, y: Any, sample_weight: Any) -> Training:
        # A refit that fails must not leave the old fit behind the new columns.
        self.__dict__.pop("fit_", None)
        require_flag("fit_intercept", self.fit_intercept)
        require_flag("standardize", self.standardize)
        require_choice("new_tasks", self.new_tasks, get_args(NewTasks))
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        X = as_table(X, self)
        validate_data(self, X, y, skip_check_array=True)
        if X.shape[0] == 1:
            raise ValueError("X has 1 sample, and a fit needs at least 2.")
        self._layout = ColumnRoles.learn(X, self.task, self.common)
        inputs, y = self._layout.read(X, self), _as_response(y)
        check_consistent_length(X, y)
        if inputs.task is not None:
            by_position = not isinstance(self.task, str)
            check_labels(inputs.task, by_position, isinstance(self.prior, Evolving))
            if y.ndim == 2 and y.shape[1] > 1:
                raise ValueError(
                    f"task={self.task!r} makes tasks of the rows, but the {y.shape[1]} columns of "
                    "y would be tasks too. Leave task out, or fit one column of y at a time."
                )
        return Training(inputs, y, _weights(sample_weight, inputs.num_rows))

    def _model(self, default: BaseLikelihood) -> Model:
        prior = Noisy() if self.prior is None else self.prior
        likelihood = default if self.likelihood is None else self.likelihood
        return Model(prior, likelihood, self.priors, self.standardize)

    def _fit(self, model: Model, data: Training, responses: Sequence[Any]) -> None:
        """Fit the model to each response: a vector, or a frame with a column per task."""
        default = MAP() if isinstance(model.prior, JointSparse) else EM()
        engine, seed = default if self.engine is None else self.engine, self._seed()
        self._by_output = responses[0].ndim == 2
        # `Tasks.from_multioutput` takes neither weights nor common columns.
        self._stacked = self._by_output and not (
            data.weights is None and data.inputs.common is None
        )
        tasks = _for_each(lambda y: self._tasks(data._replace(y=y)), responses)
        fits = _for_each(lambda each: model.fit(each, engine, seed, progress=False), tasks)
        self._labels = responses[0].columns if self._by_output else tasks[0].labels
        self.tasks_ = self._labels.to_numpy(copy=True)
        self.fit_: Any = fits if len(fits) > 1 else fits[0]

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            require_whole("random_state", self.random_state, 0)
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _tasks(self, data: Training) -> Tasks:
        names, intercept = self._layout.varying_names, self.fit_intercept
        if self._by_output and not self._stacked:
            return Tasks.from_multioutput(data.inputs.varying, data.y, intercept, features=names)
        (varying, common, task), y, weights = _stack(data) if self._stacked else data
        labels = 0 if task is None else task
        return Tasks(varying, y, labels, intercept, common=common, features=names, weights=weights)

    @property
    def _fits(self) -> list[Fit]:
        check_is_fitted(self)
        return self.fit_ if isinstance(self.fit_, list) else [self.fit_]

    @property
    def _has_tasks(self) -> bool:
        return self._by_output or self._layout.task is not None

    def _predict(self, method: Callable[..., Floats], X: Any) -> list[Floats]:
        """Call a method of each fit on these rows."""
        fits, X = self._fits, as_table(X, self)
        validate_data(self, X, reset=False, skip_check_array=True)
        inputs = self._layout.read(X, self)
        varying, common, task = inputs.stacked(self._labels) if self._stacked else inputs
        given = {"task": task if self._has_tasks else 0, "common": common}
        results = _for_each(
            lambda fit: method(fit, varying, new_tasks=self.new_tasks, **given), fits
        )
        if not self._stacked:
            return results
        return [each.reshape(inputs.num_rows, -1, *each.shape[1:]) for each in results]

    def _coefficients(self) -> tuple[Floats, Floats]:
        """Return the intercepts, fits by tasks, and the slopes, fits by tasks by features."""
        fits, is_common = self._fits, self._layout.is_common
        order = fits[0].coef.index.get_indexer(self._labels) if self._stacked else slice(None)
        varying = np.stack([fit.coef.to_numpy()[order] for fit in fits])
        first = varying.shape[-1] - (~is_common).sum()
        slopes = np.empty((*varying.shape[:2], len(is_common)))
        slopes[..., ~is_common] = varying[..., first:]
        names = self._layout.features[is_common]
        slopes[..., is_common] = [[fit.population["mean"].loc[names].to_numpy()] for fit in fits]
        return varying[..., :first].sum(axis=-1), slopes

    def _observed(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[pd.DataFrame, pd.DataFrame, Floats]:
        """Return a column per task of `y` and of its predictions, and each row's weight."""
        predicted, y = pd.DataFrame(self.predict(X), columns=self._labels), _as_response(y)
        frame = pd.DataFrame(y).reset_index(drop=True)
        if frame.shape != predicted.shape:
            raise ValueError(f"y must have shape {predicted.shape}, but has shape {y.shape}.")
        if isinstance(y, pd.DataFrame) and set(y.columns) == set(self._labels):
            frame = frame[self._labels]
        weights = _weights(sample_weight, len(frame))
        weights = np.ones(len(frame)) if weights is None else weights
        return frame.set_axis(self._labels, axis=1), predicted, weights


def _as_response(y: Any) -> Any:
    """Return `y` as a dense array, or as a frame if it names its columns. Values may be missing."""
    y = in_pandas(y)
    if isinstance(y, pd.DataFrame):
        return as_frame(y, "y").infer_objects()
    y = y.infer_objects() if isinstance(y, pd.Series) else y
    y = check_array(y, True, dtype=None, ensure_2d=False, ensure_all_finite=False, input_name="y")
    return y if isinstance(y, np.ndarray) else y.toarray()


def _for_each(call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map a call over several fits of the same rows, and give their warnings once."""
    with gathering() as messages:
        results = [call(item) for item in items]
    for message in dict.fromkeys(messages):
        warn(message)
    return results


def _weights(sample_weight: Any, num_rows: int) -> Floats | None:
    if sample_weight is None:
        return None
    if pd.api.types.is_scalar(sample_weight):
        sample_weight = np.full(num_rows, sample_weight)
    weights = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (num_rows,):
        raise ValueError(f"sample_weight must have shape {(num_rows,)}, not {weights.shape}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there are no rows to use.")
    return weights


def _stack(data: Training) -> Training:
    """Return multi-output data with a row for each observed value of `y`."""
    inputs, frame, weights = data
    weights = np.ones(inputs.num_rows) if weights is None else weights
    observed = frame.notna().to_numpy() & (weights > 0)[:, None]
    if len(empty := frame.columns[~observed.any(axis=0)]):
        raise ValueError(
            f"With sample_weight or common, every column of y needs an observed value, but "
            f"{listing(empty)} has none. Leave it out."
        )
    stacked = inputs.stacked(frame.columns, observed)
    return Training(stacked, frame.to_numpy()[observed], weights[observed.nonzero()[0]])
