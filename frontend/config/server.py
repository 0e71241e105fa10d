"""The server's own keys, which DJL keeps in `config.properties`."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from frontend.config import variables
from frontend.config.entries import parse_entries
from frontend.config.near_misses import find_meant
from protocol.compatibility import Finding
from protocol.config.properties import Entries, read_properties, with_prefix
from protocol.config.settings import JsonLimits, Seconds, keys_of
from protocol.errors import LoadError

DEFAULT_ADDRESS = "http://127.0.0.1:8080"
API_KEY_VARIABLE = "ROLLSERVE_API_KEY"
# Keys of a model that the server's file may set for all of them.
MODEL_DEFAULTS = (
    "job_queue_size",
    "batch_size",
    "max_batch_delay",
    "max_idle_time",
    "reserved_memory_mb",
    "load_on_devices",
)


class Rate(NamedTuple):
    events: PositiveInt
    window: datetime.timedelta = datetime.timedelta(minutes=1)


Address = Annotated[str, Field(pattern=r"^(https?://[^/\s]+/?|unix:.+)$")]
ErrorRate = Annotated[Rate, BeforeValidator(lambda text: text.split("/"))] | None
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]+$")] | None
Status = Annotated[int, Field(ge=200, le=599)]


class ServerSettings(JsonLimits):
    inference_address: Address = DEFAULT_ADDRESS
    management_address: Address | None = None
    grpc_address: str | None = None
    private_key_file: str | None = None
    certificate_file: str | None = None
    keystore: str | None = None
    keystore_pass: str | None = None

    keys_file: str | None = None
    request_log: Literal["text", "json", "off"] = "text"
    request_log_bodies: bool = False

    library: bool = False
    library_idle_seconds: Seconds = 300
    library_memory_mb: PositiveInt | None = None
    batch_dir: str | None = None
    batch_dir_gb: float = Field(10, gt=0, allow_inf_nan=False)
    model_store: str | None = None
    load_models: str = "ALL"
    load_workflows: str = "NONE"
    model_url_pattern: re.Pattern[str] | None = None
    registrations_file: str | None = None
    wait_model_loading: bool = True
    download_dir: str | None = None
    ray_address: str | None = None
    multi_model: bool = False
    allowed_model_dirs: str = "/opt/ml/models"

    max_request_size: PositiveInt = 64 * 2**20
    max_total_request_size: PositiveInt | None = None
    client_timeout: Seconds = 60
    keep_alive_interval: Seconds = 10
    response_store_size: PositiveInt = 256 * 2**20
    response_store_seconds: Seconds = 24 * 3600
    shutdown_grace: float = Field(25, ge=0, allow_inf_nan=False)
    request_id_header_key: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] = "x-request-id"
    allow_request_handler_override: bool = False
    cors_allowed_origin: HeaderValue = None
    cors_allowed_methods: HeaderValue = None
    cors_allowed_headers: HeaderValue = None
    bad_request_http_code: Status = 400
    throttle_error_http_code: Status = 503
    wlm_error_http_code: Status = 503
    server_error_http_code: Status = 500

    allow_multi_status: bool = False
    fail_fast: bool = False
    health_check_override: bool = False
    error_rate_wlm: ErrorRate = None
    error_rate_server: ErrorRate = None
    error_rate_any: ErrorRate = None


class Cluster(NamedTuple):
    """What one node of a Ray cluster has to offer."""

    cpus: float  # on the smallest that has any
    gpus: int  # on the largest


@dataclass(frozen=True)
class ServerConfig:
    settings: ServerSettings
    entries: Entries
    home: Path  # anchors relative paths
    environment: Mapping[str, str]  # for workers, so without the keys
    api_keys: Sequence[str] = field(repr=False)
    model_overrides: Entries = field(default_factory=dict)  # from `--set`
    cluster: Cluster | None = None  # once the one at `ray_address` is joined

    def path(self, value: Any) -> Path:
        return self.home / Path(value).expanduser()

    def near_misses(self) -> Iterator[Finding]:
        known = keys_of(ServerSettings) | set(MODEL_DEFAULTS)
        for key, entry in self.entries.items():
            if key not in known and (meant := find_meant(key, known)):
                yield Finding("warning", f"{key!r} (from {entry.source}) has no effect; did you mean {meant}?")


def read_server_config(
    environment: Mapping[str, str],
    file: Path | None = None,
    flags: Entries | None = None,
    overrides: Entries | None = None,
    api_keys: Sequence[str] | None = None,
) -> ServerConfig:
    """`flags` are `djl-serving`'s, which the environment beats. Nothing beats `overrides`."""
    home = Path(environment.get("MODEL_SERVER_HOME") or ".").resolve()
    if file and not file.is_file():
        raise LoadError(f"There is no configuration file {file}")
    file = file or next(filter(Path.is_file, [home / "conf/config.properties", home / "config.properties"]), None)
    entries = read_properties(file) if file else {}
    entries |= (flags or {}) | with_prefix(environment, "SERVING_") | variables.server_overrides(environment)
    entries |= {key: entry for key, entry in (overrides or {}).items() if key in ServerSettings.model_fields}
    shared = {name: value for name, value in environment.items() if name != API_KEY_VARIABLE}
    return ServerConfig(
        parse_entries(ServerSettings, entries),
        entries,
        home,
        shared,
        _read_keys(api_keys, environment),
        overrides or {},
    )


def _read_keys(from_flags: Sequence[str] | None, environment: Mapping[str, str]) -> list[str]:
    """A blank key is refused, or an unset shell variable would leave the server open."""
    source, lists = ("--api-key", from_flags) if from_flags else (API_KEY_VARIABLE, [environment.get(API_KEY_VARIABLE)])
    keys = [key.strip() for listed in lists if listed is not None for key in listed.split(",")]
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise LoadError(
            f"{source}: a key must be one or more ASCII characters with no space; separate keys with commas"
        )
    return keys
