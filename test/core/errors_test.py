import pickle

import pytest

from evolution.cli.parser import make_parser
from evolution.cli.syntax import FlagSyntax
from evolution.core.errors import (
    ParameterError,
    ParameterTypeError,
    format_argument,
    format_parameter,
    use_syntax,
)


def use_flag_syntax(data="a.csv"):
    return use_syntax(FlagSyntax(make_parser().parse_args(["search", data, "-o", "logs"])))


@pytest.mark.parametrize(
    ("name", "value", "python", "shell"),
    [
        ("task", "regression", 'task="regression"', "--task regression"),
        ("test_data", ..., "test_data=", "--test"),
        ("order", False, "order=False", "--no-order"),
        ("int8", True, "int8=True", "--int8"),
        ("sample_weight", "a b", 'sample_weight="a b"', "--sample-weight 'a b'"),
        ("columns", {"$ paid": "id"}, 'columns={"$ paid": "id"}', "--column '$ paid=id'"),
        ("recipe", ..., "recipe=", "recipe="),
    ],
)
def test_arguments_are_formatted_in_the_active_syntax(name, value, python, shell):
    with use_flag_syntax():
        assert format_argument(name, value) == shell
    assert format_argument(name, value) == python


@pytest.mark.parametrize(("data", "expected"), [("a.csv", "--target"), ("x.npy", "--labels")])
def test_flag_for_y_depends_on_the_file_type(data, expected):
    with use_flag_syntax(data):
        assert format_parameter("y") == expected


@pytest.mark.parametrize(
    ("error_type", "base"), [(ParameterError, ValueError), (ParameterTypeError, TypeError)]
)
def test_errors_keep_their_parameter_when_pickled(error_type, base):
    error = pickle.loads(pickle.dumps(error_type("folds", "folds must be at least 2.")))
    assert isinstance(error, base)
    assert (error.parameter, str(error)) == ("folds", "folds must be at least 2.")
