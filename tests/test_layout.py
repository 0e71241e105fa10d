"""Rules for the source as a whole. import-linter holds the order of its imports."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from collections import Counter

from tests.support import ROOT

PACKAGES = "protocol", "frontend", "djl_python"
SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
NODES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes()))]


def normal(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_no_class_name_stands_twice():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef))
    # DJL's and DeepSparse's, which are both public.
    assert {name: count for name, count in names.items() if count > 1} == {"TextGenerationOutput": 2}


def test_what_is_declared_is_what_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    modules = [node.module for node in NODES if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names]
    foreign = {name.partition(".")[0] for name in modules} - {*PACKAGES, *sys.stdlib_module_names}
    foreign -= {"triton"}  # torch's CUDA build brings the one version that it works with
    foreign -= {"google", "opentelemetry"}  # namespaces of many packages, of which ours are declared below
    providers = importlib.metadata.packages_distributions()
    imported = {normal(providers[name][0]) for name in foreign}
    for_transformers = {"sentencepiece", "protobuf"}  # it imports them to read a tokenizer.model, and declares neither
    for_models = {"accelerate", "scikit-learn"}  # for a handler's `device_map`, and for what a model's file holds
    imported |= {"opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"}
    assert set(map(normal, project["dependencies"] + extras)) == imported | for_transformers | for_models


def test_every_folder_of_tests_is_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (ROOT / folder).is_dir()} == {"released"}
