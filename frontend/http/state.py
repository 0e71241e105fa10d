"""What the routes of one listener share."""

from dataclasses import dataclass

from starlette.requests import Request

from frontend.config.server import ServerSettings
from frontend.http.api_keys import ApiKeys
from frontend.http.error_rates import ErrorRates
from frontend.http.traffic import Traffic
from frontend.models.registry import Registry


@dataclass(frozen=True)
class AppState:
    registry: Registry
    error_rates: ErrorRates
    traffic: Traffic
    keys: ApiKeys
    serves_inference: bool
    serves_management: bool
    is_local: bool  # only this machine can connect

    @property
    def settings(self) -> ServerSettings:
        return self.registry.services.config.settings


def state_of(request: Request) -> AppState:
    app_state: AppState = request.app.state.rollserve
    return app_state
