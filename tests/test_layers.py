"""The table of folders in docs/internals/development.md, as far as imports show it."""

import ast
import graphlib

import pytest
from launching import ROOT

PACKAGE = ROOT / "psvar"
# Each may import those before it. `psvar` is the package's own `__init__.py`.
LAYERS = [
    "_version", "_errors", "_native", "_protocol", "_data", "_transport", "_engine", "_runtime",
    "optim", "_checkpoint", "_trace", "_api", "_adapting", "_trees", "psvar", "torch",
    "multiverso", "_cli", "__main__",
]  # fmt: skip
OUTSIDE_WORLD = {"mpi4py", "os", "socket", "threading", "time"}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Wherever in the file, and also those that only a type checker follows."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


def layer_of(module):
    return module.split(".")[:2][-1]


def imports_of_layer(layer):
    return {name for module in FILES if layer_of(module) == layer for name in imports_of(module)}


def nodes_of(*layers):
    texts = (path.read_text() for module, path in FILES.items() if layer_of(module) in layers)
    return [node for text in texts for node in ast.walk(ast.parse(text))]


def private_names_of(*layers):
    """The functions, variables and attributes that they define."""
    nodes = nodes_of(*layers)
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    names |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_every_part_of_the_package_has_a_layer():
    assert set(map(layer_of, FILES)) == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    used = {layer_of(name) for name in imports_of_layer(layer) if name in FILES}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("adapter", ["_trees", "torch", "multiverso"])
def test_an_adapter_uses_nothing_private_but_its_interface(adapter):
    used = {layer_of(name) for name in imports_of_layer(adapter) if name in FILES}
    assert used <= {adapter, "_adapting", "psvar", "optim"}
    attributes = [node for node in nodes_of(adapter) if isinstance(node, ast.Attribute)]
    of_others = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
    of_core = private_names_of("_api", "_adapting") - private_names_of(adapter)
    of_core.discard("_parameters")  # which torch's modules have too
    assert sorted(of_others & of_core) == []


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(module)) & set(FILES) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


@pytest.mark.parametrize("layer", ["_protocol", "_data", "_engine"])
def test_what_the_simulator_runs_has_no_way_to_the_outside_world(layer):
    assert not {name.split(".")[0] for name in imports_of_layer(layer)} & OUTSIDE_WORLD


def test_the_protocol_has_no_arrays():
    assert "numpy" not in {name.split(".")[0] for name in imports_of_layer("_protocol")}


def written_through(tree):
    """The names before the last in each target of an assignment, such as a and b in a.b.c = 1."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            for part in ast.walk(node.value):
                yield getattr(part, "attr", getattr(part, "id", "")).lstrip("_")


def test_only_the_protocol_writes_its_state():
    parts = {"protocol", "exchanges", "votes", "cuts", "passes", "tickets", "topics", "watch"}
    for module in (each for each in FILES if layer_of(each) in ("_engine", "_runtime")):
        assert not parts.intersection(written_through(ast.parse(FILES[module].read_text()))), module
