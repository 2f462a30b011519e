"""Griffe extensions that prepare the docstrings and signatures of the API reference."""

import re

import griffe

DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1.+)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    """Wraps each doctest in a code fence. Markdown would render ``>>>`` as a block quote."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)


class EvaluateDefaults(griffe.Extension):
    """Shows the value of a dataclass default, instead of the private call that creates it."""

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if "dataclass" not in cls.labels:
            return
        for parameter in cls.parameters:
            default = parameter.default
            if isinstance(default, griffe.ExprCall) and str(default).startswith("_"):
                parameter.default = repr(griffe.dynamic_import(f"{cls.path}.{parameter.name}"))
