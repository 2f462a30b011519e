"""The manual and the docstrings: their examples run, and they cover the public API."""

import doctest
import inspect
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from enum import EnumType
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC_MODULES = [
    "evolution",
    "evolution.data.files",
    "evolution.deploy",
    "evolution.layers",
    "evolution.neat",
    "evolution.neat.foreign",
    "evolution.weights",
]
# Only the library calls these constructors.
INTERNAL_CONSTRUCTORS = {"evolution.Result", "evolution.weights.Network"}
PAGE_RUNNER = (
    "import os, runpy; os.chdir(directory); runpy.run_path('page.py', run_name='__main__')"
)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def find_modules_with_examples():
    return [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("evolution/**/*.py"))
        if ">>> " in path.read_text()
    ]


def find_public_objects():
    """Return the exported objects by public path, without modules."""
    objects = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(import_module, PUBLIC_MODULES)
        for name in module.__all__
    }
    return {path: value for path, value in objects.items() if not inspect.ismodule(value)}


def find_undocumented_parameters(value):
    """Return the parameters of ``value`` that have no entry in its docstring."""
    # A class may rely on the entries of its bases, or of a sibling whose arguments it takes.
    sources = list(getattr(value, "__mro__", [value]))
    for name in re.findall(r"takes the (?:arguments of|same parameters as) ``(\w+)", value.__doc__):
        sources.append(getattr(inspect.getmodule(value), name))
    docstring = "\n".join(inspect.getdoc(source) or "" for source in sources)
    try:
        names = list(inspect.signature(value).parameters)
    except ValueError:  # An exception with the built-in constructor.
        return []
    if names == ["given"]:  # A dataclass that records which of its fields were passed.
        names = [field.name for field in fields(value)]
    return [name for name in names if not re.search(rf"^ +\**{name}:", docstring, re.MULTILINE)]


@pytest.fixture(scope="module")
def executor():
    """One process for all pages, so that TensorFlow is imported only once."""
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        patch.setenv("PYTHONPATH", str(ROOT))
        yield pool


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=get_page_id
)
def test_page_code_blocks_run_as_one_script(page, tmp_path, executor):
    (tmp_path / "page.py").write_text("\n".join(CODE_BLOCK.findall(page.read_text())))
    executor.submit(exec, PAGE_RUNNER, {"directory": tmp_path}).result()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", CODE_BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_site_navigation_lists_every_page():
    listed = re.findall(r'"([^"]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert {ROOT / "docs" / name for name in listed} == set(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("module_name", find_modules_with_examples())
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module_name), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0


def test_reference_lists_every_public_object_once():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    objects = find_public_objects()
    listed = [id(objects[path]) for path in re.findall(r"^::: (\S+)", text, re.MULTILINE)]
    assert [path for path, value in objects.items() if listed.count(id(value)) != 1] == []


def test_public_docstrings_describe_every_parameter():
    problems = {}
    for path, value in find_public_objects().items():
        value = getattr(value, "py_func", value)  # The function of a Numba dispatcher.
        if not callable(value) or isinstance(value, EnumType) or path in INTERNAL_CONSTRUCTORS:
            continue
        # A dataclass without a docstring gets its signature as one.
        if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):
            problems[path] = "no docstring"
        elif names := find_undocumented_parameters(value):
            problems[path] = names
    assert problems == {}
