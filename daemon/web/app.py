"""The web application."""

from collections.abc import Callable
from typing import Any, override

from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from calibd.daemon import VERSION
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.service.scheduler import Service
from calibd.daemon.web.auth import AuthMiddleware
from calibd.daemon.web.crowd.routes import create_crowd_routes
from calibd.daemon.web.executor import QueryExecutor
from calibd.daemon.web.routes import actions, api, pages, push
lazy from calibd.daemon.web.routes.runbook import CONTENT_SECURITY_POLICY, render_runbook


class _App(FastAPI):
    @override
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema:
            return self.openapi_schema
        schema = super().openapi()
        for name in QUERIES:
            api.correct_openapi_operation(schema["paths"][f"/api/v1/{name}"]["get"])
        for name in ("HTTPValidationError", "ValidationError"):  # used only by the removed 422 responses
            schema["components"]["schemas"].pop(name, None)
        schema["components"]["securitySchemes"].update(api.SECURITY_SCHEMES)
        return schema


def create_app(service: Service, reload_config: Callable[[], str | None] | None = None) -> FastAPI:
    app = _App(title="calibd", version=VERSION, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(AuthMiddleware, get_config=lambda: service.config)

    # These run on the event loop and touch no database, so that nothing can queue ahead of them.
    @app.api_route("/metrics", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_metrics() -> Response:
        return Response(service.metrics.render_exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.api_route("/-/healthy", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_health() -> Response:
        return Response("calibd is healthy.\n", media_type="text/plain")

    @app.api_route("/-/ready", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_readiness() -> Response:
        if service.is_ready:
            return Response("calibd is ready.\n", media_type="text/plain")
        return Response("calibd is starting, or cannot use its database.\n", 503, media_type="text/plain")

    @app.post("/-/reload", include_in_schema=False)
    def handle_reload() -> Response:
        # Without a token, any web page that a local user opens could send this request.
        if not (service.config.token and reload_config):
            raise HTTPException(403, "Reloading over HTTP needs `calibd run` with `token` in its config.")
        if error := reload_config():
            raise HTTPException(500, f"The config was refused, and the old one stays in force: {error}")
        return Response("The config was reloaded.\n", media_type="text/plain")

    @app.api_route("/runbook", methods=["GET", "HEAD"], include_in_schema=False)
    def get_runbook() -> Response:
        headers = {**api.HEADERS, "Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return Response(render_runbook(), headers=headers, media_type="text/html")

    # This path has two routes, and FastAPI's Allow header would list the methods of only the first.
    @app.api_route(
        "/api/v1/questions", methods=["PUT", "PATCH", "DELETE", "OPTIONS"], include_in_schema=False
    )
    async def reject_method() -> None:
        raise HTTPException(405, headers={"Allow": "GET, POST"})

    executor = QueryExecutor(service)
    app.router.routes.extend(create_crowd_routes(service, executor))
    app.include_router(api.create_router(executor))
    app.include_router(actions.create_router(service))
    app.include_router(pages.create_router(executor))
    app.include_router(
        push.create_router(lambda: service.config.sources, service.database, service.clock, service.pushes)
    )
    return app
