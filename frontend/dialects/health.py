"""`/ping` and the metrics. Neither calls a worker."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from frontend.site import site_of


async def ping(request: Request) -> Response:
    """200 when every start-up model can serve."""
    site = site_of(request)
    startup = [model for model in site.registry if model.source.is_startup]
    if site.error_rates.exceeded:
        status = 503
    elif any(model.state == "FAILED" for model in startup):
        status = 500
    elif all(model.can_serve for model in startup):
        status = 200
    else:
        is_loading = all(model.can_serve or model.state == "PENDING" for model in startup)
        status = 207 if is_loading and site.settings.allow_multi_status else 503
    # Of a model's versions, the one that is worst off speaks.
    models = sorted(site.registry, key=lambda model: model.health != "Healthy")
    return JSONResponse({model.name: {"status": model.health} for model in models}, status)


async def metrics(request: Request) -> Response:
    text = site_of(request).registry.services.metrics.render(request.query_params.getlist("name[]"))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


ROUTES = [
    Route("/ping", ping, methods=["GET", "POST"]),
    Route("/metrics", metrics),
    Route("/server/metrics", metrics),
]
