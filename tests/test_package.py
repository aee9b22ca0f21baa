"""The package as a whole: what importing it does, which way its imports point, and that its manual runs."""

import ast
import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"_core"},
    {"sets", "penalties", "step_sizes", "averaging", "theory", "minibatches"},
    {"methods", "objectives"},
    {"_descent", "_minimize", "_linear"},
    {"transforms"},
    {"_api"},
    {"__init__"},
    {"plot", "sklearn"},
]


def layer(name):
    return next((i for i, names in enumerate(LAYERS) if name in names), None)


def test_imports_point_one_way():
    for path in (ROOT / "gdjax").rglob("*.py"):
        own = layer(path.relative_to(ROOT / "gdjax").parts[0].removesuffix(".py"))
        assert own is not None, f"{path} belongs to no layer"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom | ast.Import):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
                for parts in (parts for parts in names if parts[0] == "gdjax"):
                    imported = layer([*parts, "__init__"][1])
                    assert (layer("__init__") if imported is None else imported) <= own, f"{path} imports {parts}"


def test_importing_changes_no_setting_and_loads_no_extra():
    code = """
import sys, jax
before = dict(jax.config.values)
import gdjax
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "sklearn", "pandas"} & set(sys.modules)
assert callable(gdjax.plot.convergence) and gdjax.sklearn.GDRegressor
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
@pytest.mark.slow
def test_the_manual_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        needs = re.match(r"# needs (\w+)", block)
        if not needs or importlib.util.find_spec(needs[1]):
            exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.slow
def test_the_quickstart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "notebooks" / "quickstart.py"))
    assert names["line"].x["slope"] == pytest.approx(10.2331, rel=1e-4)
    for run in names["runs"].values():
        assert run.value - names["least"] <= run.gap <= names["plan"].error
    assert "proved gap" in capsys.readouterr().out and (tmp_path / "convergence.png").stat().st_size > 10_000


@pytest.mark.parametrize("notebook", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_the_notebooks_run(notebook):
    nbclient = pytest.importorskip("nbclient", reason="install the extra `notebooks`")
    nbformat = pytest.importorskip("nbformat")
    cells = nbclient.execute(nbformat.read(notebook, as_version=4)).cells
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", ()))
