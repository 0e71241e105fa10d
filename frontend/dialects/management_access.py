"""Who may use the management routes. Loading a model runs its code, so that is whoever may run code here."""

import ipaddress

from starlette.requests import Request

from frontend.failures import Forbidden
from frontend.loading.artifacts import local_path
from frontend.site import site_of


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_access(request: Request) -> None:
    site = site_of(request)
    if not (site.is_local or site.keys or site.settings.multi_model):
        raise Forbidden("Management routes are off on this listener; set an API key, or a loopback management_address")
    # A web page can make its visitor's browser send requests to their own machine, or rebind its name to it.
    origin = request.headers.get("origin")
    is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    is_rebound = site.is_local and request.client is not None and not is_loopback(request.url.hostname)
    if is_cross_site or is_foreign or is_rebound:
        raise Forbidden("Management routes refuse cross-site requests, and host names other than localhost")


def check_model_url(request: Request, url: str) -> None:
    site = site_of(request)
    if site.is_local:
        return
    names = [*site.settings.allowed_model_dirs.split(","), site.settings.model_store or ""]
    allowed = [site.registry.services.config.path(name.strip()).resolve() for name in names if name.strip()]
    path = local_path(url)
    if not (path and any(path.is_relative_to(folder) for folder in allowed)):
        raise Forbidden("On this listener, models and adapters load only from model_store and allowed_model_dirs")
