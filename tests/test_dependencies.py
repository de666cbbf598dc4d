"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = [
    Requirement(line) for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines
]


def names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements}


@cache
def imported():
    """Each third-party module of the source, with the distributions that provide it."""
    modules = set()
    for file in (ROOT / "mlx_vlmtrain").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    third_party = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"mlx_vlmtrain"}
    providers = packages_distributions()
    return {module: set(map(canonicalize_name, providers.get(module, [module]))) for module in third_party}


def test_every_import_is_declared():
    assert [module for module, providers in imported().items() if not providers & names(REQUIRED + EXTRAS)] == []


def test_every_dependency_is_imported():
    assert names(REQUIRED).difference(*imported().values()) == set()


def test_every_dependency_has_a_floor():
    assert [item.name for item in REQUIRED + EXTRAS if not any(spec.operator == ">=" for spec in item.specifier)] == []
