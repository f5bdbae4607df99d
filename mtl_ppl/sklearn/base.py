"""The base class of the regressor and the classifier."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mtl_ppl.data.columns import Floats, MatrixLike, as_frame, require_same_order
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.results.sources import NewTasks
from mtl_ppl.sklearn.inputs import Column, ColumnRoles, Inputs, as_table, check_labels, listed
from mtl_ppl.support.messages import (
    gathering,
    listing,
    require_choice,
    require_flag,
    require_whole,
    warn,
)

Item = TypeVar("Item")
T = TypeVar("T")
PriorLike: TypeAlias = Prior | Callable[[Space], dist.Distribution]
# A checked response: an array of one or two dimensions, or a frame if it names its columns.
Response: TypeAlias = np.ndarray | pd.DataFrame


class Training(NamedTuple):
    """The checked arguments of `fit`."""

    inputs: Inputs
    y: Response
    weights: Floats | None


class MultiTaskEstimator(BaseEstimator):
    """Turns scikit-learn's `X, y` into `Tasks`, and a `Fit` into fitted attributes."""

    def __init__(
        self,
        prior: PriorLike | None = None,
        *,
        task: Column | None = None,
        common: Column | Sequence[Column] | None = None,
        groups: Column | Sequence[Column] | Mapping[Column, PriorLike | None] | None = None,
        fit_intercept: bool = True,
        likelihood: BaseLikelihood | None = None,
        priors: Mapping[str, dist.Distribution | ArrayLike] | None = None,
        standardize: bool = True,
        engine: Engine | None = None,
        new_tasks: NewTasks = "warn",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.prior = prior
        self.task = task
        self.common = common
        self.groups = groups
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

    def _read(self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None) -> Training:
        """Check the settings and the arguments of `fit`, and learn the role of each column."""
        # A refit that fails must not leave the old fit in place, with the new columns' roles.
        self.__dict__.pop("fit_", None)
        require_flag("fit_intercept", self.fit_intercept)
        require_flag("standardize", self.standardize)
        require_choice("new_tasks", self.new_tasks, get_args(NewTasks))
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        table = as_table(X, self)
        validate_data(self, table, y, skip_check_array=True)
        if table.shape[0] == 1:
            raise ValueError("X has 1 sample, and a fit needs at least 2.")
        self._roles = ColumnRoles.learn(table, self.task, self.common, self.groups)
        inputs = self._roles.read(table, self)
        response = _as_response(y)
        check_consistent_length(table, response)
        if inputs.task is not None:
            by_position = not isinstance(self.task, str)
            check_labels(inputs.task, by_position, isinstance(self.prior, Evolving))
            if response.ndim == 2 and response.shape[1] > 1:
                raise ValueError(
                    f"task={self.task!r} makes tasks of the rows, but the {response.shape[1]} "
                    "columns of y would be tasks too. Leave task out, or fit one column of y at a "
                    "time."
                )
        if inputs.groups is not None:
            priors = self._priors_of_groups()
            for (name, labels), column in zip(
                inputs.groups.items(), listed(self.groups), strict=True
            ):
                are_times = isinstance(priors.get(name), Evolving)
                check_labels(labels, not isinstance(column, str), are_times, "groups")
        return Training(inputs, response, _weights(sample_weight, inputs.num_rows))

    def _model(self, default: BaseLikelihood) -> Model:
        prior = Noisy() if self.prior is None else self.prior
        likelihood = default if self.likelihood is None else self.likelihood
        return Model(
            prior, likelihood, self.priors, self.standardize, groups=self._priors_of_groups()
        )

    def _priors_of_groups(self) -> dict[str, PriorLike]:
        """Return the priors that `groups` gives, under the names of their columns."""
        if not isinstance(self.groups, Mapping):
            return {}
        pairs = zip(self._roles.groups, self.groups.values(), strict=True)
        return {name: prior for name, prior in pairs if prior is not None}

    def _fit(
        self, model: Model, data: Training, responses: Sequence[pd.DataFrame | np.ndarray]
    ) -> None:
        """Fit the model to each response: a vector, or a frame with a column per task."""
        default = MAP() if isinstance(model.prior, JointSparse) else EM()
        engine = default if self.engine is None else self.engine
        seed = self._seed()
        self._is_multioutput = responses[0].ndim == 2
        # `Tasks.from_multioutput` takes no weights, common columns or further factors. With any,
        # the data is stacked into one row per observed value of `y`.
        self._is_stacked = self._is_multioutput and not (
            data.weights is None and data.inputs.common is None and data.inputs.groups is None
        )
        tasks = _for_each(lambda y: self._tasks(data._replace(y=y)), responses)
        fits = _for_each(lambda item: model.fit(item, engine, seed, progress=False), tasks)
        first: pd.DataFrame = responses[0]
        self._labels = first.columns if self._is_multioutput else tasks[0].labels
        self.tasks_ = self._labels.to_numpy(copy=True)
        self.fit_: Fit | list[Fit] = fits if len(fits) > 1 else fits[0]

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            require_whole("random_state", self.random_state, 0)
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _tasks(self, data: Training) -> Tasks:
        names = self._roles.varying_names
        intercept = self.fit_intercept
        if self._is_multioutput and not self._is_stacked:
            return Tasks.from_multioutput(data.inputs.varying, data.y, intercept, features=names)
        data = _stack(data) if self._is_stacked else data
        return Tasks(
            data.inputs.varying,
            data.y,
            task=0 if data.inputs.task is None else data.inputs.task,
            intercept=intercept,
            common=data.inputs.common,
            groups=data.inputs.groups,
            features=names,
            weights=data.weights,
            weight_type=None if data.weights is None else "frequency",
        )

    @property
    def _fits(self) -> list[Fit]:
        check_is_fitted(self)
        return self.fit_ if isinstance(self.fit_, list) else [self.fit_]

    @property
    def _has_tasks(self) -> bool:
        return self._is_multioutput or self._roles.task is not None

    def _predict(self, method: Callable[..., Floats], X: MatrixLike) -> list[Floats]:
        """Call a method of each fit on these rows."""
        fits = self._fits
        table = as_table(X, self)
        validate_data(self, table, reset=False, skip_check_array=True)
        inputs = self._roles.read(table, self)
        rows = inputs.stacked(self._labels) if self._is_stacked else inputs
        task = rows.task if self._has_tasks else 0

        def predict(fit: Fit) -> Floats:
            return method(
                fit,
                rows.varying,
                task=task,
                groups=rows.groups,
                common=rows.common,
                new_tasks=self.new_tasks,
            )

        results = _for_each(predict, fits)
        if not self._is_stacked:
            return results
        return [values.reshape(inputs.num_rows, -1, *values.shape[1:]) for values in results]

    def _coefficients(self) -> tuple[Floats, Floats]:
        """Return the intercepts and the slopes, as fits or classes by tasks by any features."""
        fits = self._fits
        is_common = self._roles.is_common
        order = fits[0].coef.index.get_indexer(self._labels) if self._is_stacked else slice(None)
        terms = state_of(fits[0]).reader.terms

        def by_class(values: Floats) -> Floats:
            return np.moveaxis(values.reshape(*values.shape[:-1], -1, terms.num_classes), -1, 0)

        varying = np.concatenate([by_class(fit.coef.to_numpy()[order]) for fit in fits])
        first_slope = varying.shape[-1] - (~is_common).sum()  # 1 with an intercept, or else 0
        slopes = np.empty((*varying.shape[:2], len(is_common)))
        slopes[..., ~is_common] = varying[..., first_slope:]
        # `population` would also work out the standard errors.
        means = np.concatenate([by_class(state_of(fit).posterior.population.mean) for fit in fits])
        names = pd.Index((terms.of_each_class or terms).names)
        slopes[..., is_common] = means[:, None, names.get_indexer(self._roles.features[is_common])]
        return varying[..., :first_slope].sum(axis=-1), slopes

    def _observed(
        self, X: MatrixLike, y: MatrixLike, sample_weight: ArrayLike | None
    ) -> tuple[pd.DataFrame, pd.DataFrame, Floats]:
        """Return multi-output `y` and its predictions as matching frames, and the rows' weights."""
        predicted = pd.DataFrame(self.predict(X), columns=self._labels)
        response = _as_response(y)
        frame = pd.DataFrame(response).reset_index(drop=True)
        if frame.shape != predicted.shape:
            raise ValueError(
                f"y must have shape {predicted.shape}, but has shape {response.shape}."
            )
        if isinstance(response, pd.DataFrame) and set(frame.columns) == set(self._labels):
            frame = frame[self._labels]
        weights = _weights(sample_weight, len(frame))
        weights = np.ones(len(frame)) if weights is None else weights
        return frame.set_axis(self._labels, axis=1), predicted, weights


def _as_response(y: MatrixLike) -> Response:
    """Return `y` as a dense array, or as a frame if it names its columns. Values may be missing."""
    values = in_pandas(y)
    if isinstance(values, pd.DataFrame):
        return as_frame(values, "y").infer_objects()
    values = check_array(
        values.infer_objects() if isinstance(values, pd.Series) else values,
        accept_sparse=True,
        dtype=None,
        ensure_2d=False,
        ensure_all_finite=False,
        input_name="y",
    )
    return values if isinstance(values, np.ndarray) else values.toarray()


def _for_each(call: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Call a function on each item, and issue each distinct warning only once."""
    with gathering() as messages:
        results = [call(item) for item in items]
    for message in dict.fromkeys(messages):
        warn(message)
    return results


def _weights(sample_weight: ArrayLike | None, num_rows: int) -> Floats | None:
    """Check `sample_weight`, and return one weight per row, or None if it was not given."""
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
    inputs = data.inputs
    frame: pd.DataFrame = data.y
    weights = np.ones(inputs.num_rows) if data.weights is None else data.weights
    observed = frame.notna().to_numpy() & (weights > 0)[:, None]
    if len(empty := frame.columns[~observed.any(axis=0)]):
        raise ValueError(
            f"With sample_weight, common or groups, every column of y needs an observed value, but "
            f"{listing(empty)} has none. Leave it out."
        )
    rows, _ = observed.nonzero()
    return Training(
        inputs=inputs.stacked(frame.columns, observed),
        y=frame.to_numpy()[observed],
        weights=weights[rows],
    )
