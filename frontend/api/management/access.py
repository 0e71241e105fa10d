"""Who may use the management routes. Loading a model runs its code, so that is whoever may run code here."""

from starlette.requests import Request

from frontend.config.urls import local_path
from frontend.failures import Forbidden
from frontend.http.listener import is_loopback
from frontend.http.state import record_of, state_of


def check_access(request: Request) -> None:
    app_state, caller = state_of(request), record_of(request).caller
    if caller and caller.entry.role != "admin":
        raise Forbidden(f"The key {caller.entry.name} is only for {caller.entry.role}")
    if not app_state.serves_management:
        raise Forbidden("Models are managed on another listener (management_address)")
    if not (app_state.is_local or app_state.keys or app_state.settings.multi_model):
        raise Forbidden("Management routes are off on this listener; set an API key, or a loopback management_address")
    # A web page can make its visitor's browser send requests to their own machine, or rebind its name to it.
    origin = request.headers.get("origin")
    is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    is_rebound = app_state.is_local and request.client is not None and not is_loopback(request.url.hostname)
    if is_cross_site or is_foreign or is_rebound:
        raise Forbidden("Management routes refuse cross-site requests, and host names other than localhost")


def check_model_url(request: Request, url: str) -> None:
    app_state = state_of(request)
    if app_state.is_local:
        return
    names = [*app_state.settings.allowed_model_dirs.split(","), app_state.settings.model_store or ""]
    allowed = [app_state.registry.services.config.path(name.strip()).resolve() for name in names if name.strip()]
    path = local_path(url)
    if not (path and any(path.is_relative_to(folder) for folder in allowed)):
        raise Forbidden("On this listener, models and adapters load only from model_store and allowed_model_dirs")
