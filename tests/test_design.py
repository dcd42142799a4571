"""What docs/architecture.md promises, and import-linter cannot check."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import resunet_cmb
import skyreconnet
from tests.helpers import run_python

ROOT = Path(__file__).parents[1]


def nodes(*packages):
    for package in packages:
        for path in (ROOT / package).rglob("*.py"):
            yield from ast.walk(ast.parse(path.read_text("utf-8")))


def test_no_two_classes_share_a_name():
    found = nodes("resunet_cmb", "skyreconnet", "pipelines")
    names = Counter(node.name for node in found if isinstance(node, ast.ClassDef))
    assert names["SkyMap"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_the_libraries_do_not_print():
    calls = [node for node in nodes("resunet_cmb", "skyreconnet") if isinstance(node, ast.Call)]
    assert calls
    assert not [call for call in calls if getattr(call.func, "id", "") == "print"]


@pytest.mark.parametrize(
    "function",
    [resunet_cmb.reconstruct, resunet_cmb.simulate, skyreconnet.inpaint],
    ids=lambda function: function.__name__,
)
def test_a_public_function_lists_and_explains_its_keywords(function):
    explained = re.findall(r"^    ([\w, ]+):", inspect.getdoc(function), re.MULTILINE)
    assert set(", ".join(explained).split(", ")) == set(inspect.signature(function).parameters)


def test_every_path_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    homes = [ROOT / home for home in ("", "resunet_cmb", "resunet_cmb/common", "skyreconnet")]
    assert len(named) > 10
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []


def test_the_reference_page_is_that_of_the_docstrings():
    made = run_python("-X", "utf8", ROOT / "docs" / "reference.py", check=True, encoding="utf-8")
    assert made.stdout == (ROOT / "docs" / "reference.md").read_text("utf-8")
