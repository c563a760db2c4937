"""The package's imports, held against docs/internals.md."""

import ast
import importlib.util
import re
from graphlib import TopologicalSorter

import pytest
from lab import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("alfwrapper/**/*.py")
}


def imported_by(source, package):
    """The modules that a file in this package imports, wherever it does, and however it spells them."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in MODULES else base for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """The top of the package is left out. Others take only the version from it, and it imports on first use."""
    found = {}
    for name, path in MODULES.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        found[name] = {each for each in imported_by(path.read_text(), package) if each.startswith("alfwrapper.")}
    del found["alfwrapper"], found["alfwrapper.__main__"]
    return found


@pytest.mark.parametrize(
    "line", ["import alfwrapper.rules", "from alfwrapper import rules", "from .. import rules", "from ..rules import x"]
)
def test_every_spelling_of_an_import_is_seen(line):
    assert list(imported_by(f"def later():\n    {line}", "alfwrapper.kernel")) == ["alfwrapper.rules"]


def test_imports_go_one_way(imports):
    section = (ROOT / "docs/internals.md").read_text().partition("## Folders")[2].partition("\n## ")[0]
    order = re.findall(r"^\| `(\w+)(?:\.py)?` \|", section, re.MULTILINE)
    assert set(order) == {name.split(".")[1] for name in imports}

    def level(module):
        return order.index(module.split(".")[1])

    assert [(name, each) for name in imports for each in imports[name] if level(each) > level(name)] == []


def test_no_modules_import_each_other_in_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
