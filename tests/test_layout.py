"""The rules of the source that import-linter cannot state."""

import ast
import inspect
import re
import typing
from pathlib import Path

import pytest

import fdecode as fd
from fdecode.core import public

SOURCE = Path(fd.__file__).parent
FILES = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.py")}
EXPORTED = {
    f"{each.__name__}.{name}": getattr(each, name)
    for each in (fd, fd.extend, fd.hf, fd.testing)
    for name in each.__all__
}
FUNCTIONS = {name: value for name, value in EXPORTED.items() if inspect.isfunction(value)}


def test_what_our_searches_take_from_core_is_exported():
    assert {name for name in vars(public) if not name.startswith("_")} <= set(fd.__all__)
    assert len(fd.extend.__all__) <= 42


def test_our_searches_touch_no_undocumented_field_of_a_state_or_a_model():
    hidden = {"prompt", "key", "endings", "pad", "limits", "cache", "parts", "weights"}
    ours = [(name, text) for name, text in FILES.items() if name.startswith(("processors", "steps", "loops"))]
    nodes = [(name, node) for name, text in ours for node in ast.walk(ast.parse(text))]
    assert len(ours) > 20
    assert [(name, node.attr) for name, node in nodes if isinstance(node, ast.Attribute) and node.attr in hidden] == []


def test_private_torch_apis_are_in_one_module():
    private = re.compile(
        r"torch(\.\w+)*\._(?!_)|from torch\S* import _|\._(version|modules|buffers|parameters|forward_)"
    )
    assert [name for name, text in FILES.items() if private.search(text)] == ["core/base/torch_internals.py"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_an_example_and_typed_parameters(name):
    function = inspect.unwrap(FUNCTIONS[name])
    assert ">>> " in function.__doc__
    hints = typing.get_type_hints(function)
    untyped = [each for each in inspect.signature(function).parameters if hints.get(each, typing.Any) is typing.Any]
    assert untyped == []
