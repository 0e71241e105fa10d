"""What the routes of one listener share."""

from dataclasses import dataclass

from starlette.requests import Request

from frontend.api_keys import ApiKeys
from frontend.config.server import ServerSettings
from frontend.error_rates import ErrorRates
from frontend.registry import Registry
from frontend.traffic import Traffic


@dataclass(frozen=True)
class Site:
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


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site
