"""What the routes of one listener share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request

from frontend.config.server import ServerSettings
from frontend.http.api_keys import ApiKeys
from frontend.http.error_rates import ErrorRates
from frontend.http.traffic import Traffic
from frontend.jobs.caller import RequestRecord
from frontend.metrics.requests import RequestObserver
from frontend.models.library import Library
from frontend.models.model import ServedModel
from frontend.models.registry import Registry

Store = TypeVar("Store")


@dataclass(frozen=True)
class AppState:
    registry: Registry
    error_rates: ErrorRates
    traffic: Traffic
    keys: ApiKeys
    observer: RequestObserver
    library: Library
    serves_inference: bool
    serves_management: bool
    is_local: bool  # only this machine can connect

    @property
    def settings(self) -> ServerSettings:
        return self.registry.services.config.settings


def state_of(request: Request) -> AppState:
    app_state: AppState = request.app.state.rollserve
    return app_state


def record_of(request: Request) -> RequestRecord:
    record: RequestRecord = request.scope["state"]["record"]
    return record


def may_use(request: Request, *names: str | None) -> bool:
    return not (caller := record_of(request).caller) or caller.entry.allows(*names)


def usable_models(request: Request) -> list[ServedModel]:
    """Those that the request's key may use."""
    return [model for model in state_of(request).registry if may_use(request, *model.all_names)]


def own_store(request: Request, stores: dict[str, Store], make: Callable[[int, float], Store]) -> Store:
    """Keys have equal shares of the memory, so that none can push out another's replies."""
    if (tenant := request.state.tenant) not in stores:
        settings, keys = state_of(request).settings, len(state_of(request).keys)
        stores[tenant] = make(settings.response_store_size // max(1, keys), settings.response_store_seconds)
    return stores[tenant]
