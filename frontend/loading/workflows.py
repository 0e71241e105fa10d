"""From a workflow's URL to its definition."""

import tempfile
from pathlib import Path

from frontend.config.model import ModelSource
from frontend.config.startup import default_name
from frontend.config.urls import hub_id, local_path, split_url
from frontend.config.workflow import Workflow, find_definition, read_workflow
from frontend.loading.artifacts import fetch


def fetch_workflow(source: ModelSource) -> Workflow:
    keeps_name = source.name != default_name(source.url)
    with tempfile.TemporaryDirectory(prefix="rollserve-") as scratch:
        path = local_path(source.url) or fetch(source.url, Path(scratch), lambda text: None)
        return read_workflow(find_definition(path) or path, source, keeps_name)


def is_workflow(url: str) -> bool:
    if path := local_path(url):
        return bool(find_definition(path))
    return not hub_id(url) and split_url(url).path.lower().endswith((".json", ".yml", ".yaml"))


def expand(sources: list[ModelSource]) -> tuple[list[ModelSource], list[Workflow]]:
    """The plain models among `sources`, and the workflows."""
    workflows = [fetch_workflow(source) for source in sources if is_workflow(source.url)]
    return [source for source in sources if not is_workflow(source.url)], workflows
