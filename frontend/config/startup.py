"""Which models a server starts with."""

import dataclasses
import re
from pathlib import Path

from frontend.config import variables
from frontend.config.model import ModelSource, model_keys
from frontend.config.server import ServerConfig
from frontend.config.urls import HUB_SCHEME, hub_id, is_archive, local_path, split_url, strip_suffix
from protocol.config.properties import OPTION, Entries, Entry
from protocol.errors import LoadError

# [name[:version[:engine[:devices]]]=]url, with optional brackets around the part before the equals sign
_SPEC = re.compile(r"(?:\[?(?P<label>[^=/\[\]]+)\]?=)?(?P<url>.+)")


def default_name(url: str) -> str:
    # A link keeps its own name, but "." has none.
    written = Path(split_url(url).path if "://" in url or url.startswith("file:") else url).name
    path = local_path(url) if written in ("", "..") else None
    name = hub_id(url) or strip_suffix(path.name if path else written)
    return re.sub(r"\W", "_", name) or "model"


def sources_from_arguments(models: list[str], overrides: Entries, server: ServerConfig) -> list[ModelSource]:
    """For `rollserve`: what is neither a path nor a URL is a Hub id."""
    settings = server.settings
    if not models and (settings.model_store or settings.load_models != "ALL" or _workflows(server) or settings.library):
        sources = sources_from_keys(server)
    else:
        urls = [HUB_SCHEME + model if _is_hub_id(model) else model for model in models or ["."]]
        fallbacks = variables.hub_fallbacks(server.environment) if len(urls) == 1 and not hub_id(urls[0]) else {}
        sources = [ModelSource(url, default_name(url), None, {}, fallbacks) for url in urls] + _workflows(server)
    names = {name for source in sources for name in _names_of(source)}
    for name in filter(None, map(_addressee, overrides)):
        if name not in names and not settings.library:
            raise LoadError(
                f"--set names the model {name!r}, but there are only {', '.join(each.name for each in sources)}"
            )
    return [dataclasses.replace(each, overrides=each.overrides | overrides_for(each, overrides)) for each in sources]


def overrides_for(source: ModelSource, overrides: Entries) -> Entries:
    """Those for all models, and over them those that are written `MODEL:KEY`."""
    own = {key.rpartition(":")[2]: each for key, each in overrides.items() if _addressee(key) in _names_of(source)}
    return {key: each for key, each in overrides.items() if not _addressee(key)} | own


def _addressee(key: str) -> str:
    """A handler's own key may hold a colon too."""
    name, _, rest = key.rpartition(":")
    return name if name and (rest.startswith(OPTION) or rest in model_keys()) else ""


def _names_of(source: ModelSource) -> set[str]:
    return {source.name, hub_id(source.url) or source.url}


def _is_hub_id(argument: str) -> bool:
    is_file = argument.lower().endswith(".gguf") and ":" not in argument
    return not ("://" in argument or argument.startswith((".", "/", "~")) or is_file or Path(argument).exists())


def sources_from_keys(server: ServerConfig) -> list[ModelSource]:
    """For `djl-serving`."""
    return _models(server) + _workflows(server)


def _workflows(server: ServerConfig) -> list[ModelSource]:
    listed = server.settings.load_workflows
    return [] if listed.upper() == "NONE" else [_parse_spec(spec, server) for spec in listed.replace(",", " ").split()]


def _models(server: ServerConfig) -> list[ModelSource]:
    """`load_models`, else the model store, and `HF_MODEL_ID`."""
    listed = server.settings.load_models
    if listed.upper() == "NONE":
        return []
    if listed.upper() == "ALL":
        sources = [ModelSource(str(path), default_name(str(path))) for path in _list_store(server)]
    else:
        sources = [_parse_spec(spec, server) for spec in listed.replace(",", " ").split()]

    if not (fallbacks := variables.hub_fallbacks(server.environment)):
        return sources
    if len(sources) == 1:
        return [dataclasses.replace(sources[0], fallbacks=fallbacks)]
    model_id = server.environment["HF_MODEL_ID"].strip()
    if model_id.startswith(("/", "s3://")):
        del fallbacks["option.model_id"]  # it is a model folder, which may have its own
    url = model_id if model_id.startswith(("/", "s3://")) else HUB_SCHEME + model_id
    is_listed = any(local_path(url) == local_path(source.url) is not None for source in sources)
    return sources if is_listed else [*sources, ModelSource(url, default_name(url), fallbacks=fallbacks)]


def _list_store(server: ServerConfig) -> list[Path]:
    if not server.settings.model_store:
        return []
    store = server.path(server.settings.model_store)
    if not store.is_dir():
        if server.environment.get("HF_MODEL_ID") or server.settings.multi_model:
            return []
        raise LoadError(f"model_store: there is no folder {store}")
    entries = sorted(path for path in store.iterdir() if not path.name.startswith((".", "__")))
    return entries if all(path.is_dir() or is_archive(path.name) for path in entries) else [store]


def _parse_spec(spec: str, server: ServerConfig) -> ModelSource:
    label, url = match.groups("") if (match := _SPEC.fullmatch(spec)) else ("", spec)
    name, version, engine, *_ = *label.split(":"), "", ""
    if "://" not in url and not url.startswith("file:"):
        url = str(server.path(url))
    return ModelSource(
        url, name or default_name(url), version or None, {"engine": Entry(engine, spec)} if engine else {}
    )
