"""``search`` as scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from evolution.core.budget import Duration
from evolution.data.inputs import Array
from evolution.data.metrics import MetricLike
from evolution.encoding.edge import Edge
from evolution.evolve.study import Strategy
from evolution.layer_search.result import Result
from evolution.layer_search.search import search
from evolution.plan.constraints import Constraint
from evolution.train.recipe import Recipe

_DEFAULT_TIME_BUDGET = "1m"  # Less than search's: cross-validation fits many times.


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The parameters, input validation and search call that both estimators share."""

    result_: Result

    def __init__(
        self,
        *,
        time_budget: Duration | None = None,
        trials: int | None = None,
        metric: MetricLike = None,
        kind: str | None = None,
        columns: dict[str, str] | None = None,
        space: Edge | None = None,
        constraints: Sequence[Constraint] = (),
        recipe: Recipe | None = None,
        strategy: Strategy | None = None,
        inherit: bool = True,
        workers: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.time_budget = time_budget
        self.trials = trials
        self.metric = metric
        self.kind = kind
        self.columns = columns
        self.space = space
        self.constraints = constraints
        self.recipe = recipe
        self.strategy = strategy
        self.inherit = inherit
        self.workers = workers
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self.trials is None or self.time_budget is not None
        tags.non_deterministic |= self.workers not in (None, 1)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def _run_search(self, x: Any, y: Array, task: str, groups: Any) -> Self:
        """Run ``search`` for ``task`` with this estimator's parameters, and set ``result_``."""
        if hasattr(self, "result_"):  # A failed fit must not keep the old model with new columns.
            del self.result_
        x = self._validate_features(x, reset=True)
        options = self.get_params(deep=False)
        seed = options.pop("random_state")
        if isinstance(seed, np.random.RandomState):
            seed = int(seed.randint(2**31 - 1))
        if self.time_budget is None and self.trials is None:
            options["time_budget"] = _DEFAULT_TIME_BUDGET
        self.result_ = search(x, y, task=task, groups=groups, seed=seed, **options)
        return self

    def _validate_features(self, x: Any, *, reset: bool) -> Any:
        """Validate ``x``, and record its features if ``reset``.

        A DataFrame with column names stays a table, so it may have strings and missing values.
        """
        if not reset:
            check_is_fitted(self)
        has_column_names = isinstance(x, pd.DataFrame) and all(
            isinstance(name, str) for name in x.columns
        )
        if has_column_names and (reset or hasattr(self, "feature_names_in_")):
            return validate_data(self, x, reset=reset, skip_check_array=True)
        min_samples = 2 if reset else 1
        x = validate_data(self, x, reset=reset, allow_nd=True, ensure_min_samples=min_samples)
        return pd.DataFrame(x, columns=self.feature_names_in_) if self._was_fitted_on_table else x

    @property
    def _was_fitted_on_table(self) -> bool:
        return hasattr(self, "feature_names_in_") and hasattr(self, "result_")

    def _validate_targets(self, y: Any, dtype: Any) -> Array:
        """Return ``y`` as a finite array of ``dtype``, or of its own dtype if that is ``None``."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return np.asarray(check_array(y, input_name="y", ensure_2d=False, dtype=dtype))


class EvolutionClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier whose ``fit`` runs ``evolution.search``.

    A pickled estimator can be loaded only by the same version of Evolution.

    Args:
        time_budget: The duration of each fit. Defaults to one minute if ``trials`` is not given.
        trials: The number of candidate networks for each fit.
        metric: The validation metric: a name, a function or a ``Metric``.
        kind: The input modality, such as ``"image"``. Inferred from the shape by default.
        columns: Column types by name, which override the inferred ones.
        space: The search space. The default depends on the data.
        constraints: The constraints that every candidate must satisfy.
        recipe: The training hyperparameters.
        strategy: The search strategy. Defaults to ``AgingEvolution``.
        inherit: Whether a child is initialized with its parent's weights.
        workers: The number of worker processes. The default depends on the machine.
        random_state: The ``seed`` of the search. With ``trials`` and no ``time_budget``, it makes
            a fit reproducible.
        verbose: Whether to print progress to standard error.

    Attributes:
        result_: The ``Result`` of the search. ``result_.model`` is the Keras model.
        classes_: The labels, in the column order of ``predict_proba``.

    >>> EvolutionClassifier(trials=5, random_state=0).get_params()["trials"]
    5
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Search for a classifier, holding out validation and test sets as ``search`` does.

        Args:
            X: An array with any number of axes, or a DataFrame, which may have strings, dates and
                missing values.
            y: One label for each sample.
            groups: A group for each sample. No group is divided between the sets.

        Returns:
            This estimator.

        Raises:
            ValueError: The data or a parameter is invalid.
            SearchError: No trial succeeded.
        """
        y = column_or_1d(self._validate_targets(y, dtype=None), warn=True)
        check_classification_targets(y)
        self._run_search(X, y, "classification", groups)
        self.classes_ = np.array(self.result_.classes, y.dtype)
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict class probabilities.

        Args:
            X: Samples with the features, in the same order, that ``fit`` received.

        Returns:
            An array of shape ``(samples, classes)``, with columns in the order of ``classes_``.

        Raises:
            ValueError: The estimator is not fitted, or ``X`` has other features.
        """
        x = self._validate_features(X, reset=False)
        return self.result_.predict_proba(x)

    def predict(self, X: Any) -> Array:
        """Predict labels.

        Args:
            X: Samples with the features, in the same order, that ``fit`` received.

        Returns:
            The most probable label of each sample.

        Raises:
            ValueError: The estimator is not fitted, or ``X`` has other features.
        """
        x = self._validate_features(X, reset=False)
        return self.result_.predict(x).astype(self.classes_.dtype)


class EvolutionRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor for one or more targets, whose ``fit`` runs ``evolution.search``.

    It takes the same parameters as ``EvolutionClassifier``. A pickled estimator can be loaded only
    by the same version of Evolution.

    Attributes:
        result_: The ``Result`` of the search. ``result_.model`` is the Keras model.

    >>> EvolutionRegressor(time_budget="5m")
    EvolutionRegressor(time_budget='5m')
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Search for a regressor, holding out validation and test sets as ``search`` does.

        Args:
            X: An array with any number of axes, or a DataFrame, which may have strings, dates and
                missing values.
            y: The targets, of shape ``(samples,)`` or ``(samples, targets)``.
            groups: A group for each sample. No group is divided between the sets.

        Returns:
            This estimator.

        Raises:
            ValueError: The data or a parameter is invalid.
            SearchError: No trial succeeded.
        """
        return self._run_search(
            X, self._validate_targets(y, dtype=np.float64), "regression", groups
        )

    def predict(self, X: Any) -> Array:
        """Predict target values.

        Args:
            X: Samples with the features, in the same order, that ``fit`` received.

        Returns:
            A float64 array, with the shape per sample and the units of the ``y`` given to ``fit``.

        Raises:
            ValueError: The estimator is not fitted, or ``X`` has other features.
        """
        x = self._validate_features(X, reset=False)
        return self.result_.predict(x).astype(np.float64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
