"""requirements.lock and the package's imports, checked against pyproject.toml."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOCK_TEXT = (ROOT / "requirements.lock").read_text("utf-8")
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
MARKER_ENVIRONMENTS = [
    {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": "x86_64"},
    {"sys_platform": "darwin", "platform_system": "Darwin", "os_name": "posix", "platform_machine": "arm64"},
    {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt", "platform_machine": "AMD64"},
]


def parse_lock():
    return [Requirement(entry) for line in LOCK_TEXT.splitlines() if (entry := line.partition("#")[0].strip())]


def parse_requirements(*groups):
    return [requirement for requirement in map(Requirement, chain(*groups)) if requirement.name != "yolonsa"]


def filter_by_marker(requirements, environment):
    return [entry for entry in requirements if entry.marker is None or entry.marker.evaluate(environment)]


def iterate_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_lock_contains_only_exact_versions_and_no_url_or_path():
    assert [str(pin) for pin in parse_lock() if not re.fullmatch(r"==[\w.!]+", str(pin.specifier))] == []
    assert [line for line in LOCK_TEXT.splitlines() if "/" in line or "\\" in line] == []


@pytest.mark.parametrize("environment", MARKER_ENVIRONMENTS, ids=lambda environment: environment["sys_platform"])
def test_lock_satisfies_pyproject(environment):
    locked_versions = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in filter_by_marker(parse_lock(), environment)
    }
    requirements = parse_requirements(
        PYPROJECT["build-system"]["requires"], PYPROJECT["project"]["dependencies"], *EXTRAS.values()
    )
    unsatisfied = {
        str(requirement): version
        for requirement in filter_by_marker(requirements, environment)
        if (version := locked_versions.get(canonicalize_name(requirement.name))) is None
        or version not in requirement.specifier
    }
    assert unsatisfied == {}, "requirements.lock does not satisfy pyproject.toml. Run `make lock`."


def test_every_imported_library_is_a_declared_runtime_dependency():
    runtime_extras = [group for name, group in EXTRAS.items() if name != "dev"]
    requirements = parse_requirements(PYPROJECT["project"]["dependencies"], *runtime_extras)
    declared_names = {canonicalize_name(requirement.name) for requirement in requirements}
    declared_modules = {
        module
        for module, distributions in packages_distributions().items()
        if declared_names.intersection(map(canonicalize_name, distributions))
    }
    imported_modules = set(chain.from_iterable(map(iterate_imported_modules, (ROOT / "yolonsa").rglob("*.py"))))
    assert imported_modules - declared_modules - sys.stdlib_module_names == {"yolonsa"}
