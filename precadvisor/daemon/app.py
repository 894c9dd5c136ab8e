"""The HTTP routes."""

import time
from collections import Counter
from functools import lru_cache
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from precadvisor.core.errors import BadInput, Error
from precadvisor.core.version import __version__
from precadvisor.daemon.answers import Answers, to_json
from precadvisor.daemon.asking import Asked, advice_job, from_json, from_query, profile_job, read_question
from precadvisor.daemon.guard import BODY_TOO_LARGE, LARGEST_BODY, PROBLEM_TYPE, Access, Guard, problem
from precadvisor.daemon.jobs import Overloaded, QueuedJob
from precadvisor.daemon.metrics import make_registry
from precadvisor.daemon.page import present_advice, render_page
from precadvisor.daemon.service import Service

_STATUSES_PER_SECOND = 10
_RETRY = {"Retry-After": "10"}
_PROBLEM = {"description": "An RFC 9457 problem document.", "content": {PROBLEM_TYPE: {}}}


def make_app(service: Service, access: Access) -> Guard:
    """Build the ASGI application, with its access checks."""
    # FastAPI's own documentation pages would load scripts from outside.
    app = FastAPI(
        title="precadvisor",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _PROBLEM, "5XX": _PROBLEM},
        generate_unique_id_function=lambda route: route.name,
    )
    counts: Counter[tuple[str, int]] = Counter()
    answers = Answers(service.jobs)
    _add_questions(app, service, answers)
    _add_monitoring(app, service, counts)
    _add_page(app, service, answers)
    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return Guard(app, access, {getattr(route, "path", "") for route in app.routes}, counts)


def _add_questions(app: FastAPI, service: Service, answers: Answers) -> None:
    """Add the routes under /v1/.

    They read the request themselves, so that a repeated question skips validation.
    """
    schema = Asked.model_json_schema()
    in_query = [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": kind}
        for name, kind in schema["properties"].items()
    ]
    in_body = {"required": True, "content": {"application/json": {"schema": schema}}}

    @lru_cache(maxsize=1)
    def status_at(moment: int) -> bytes:
        """Return the status as JSON. `moment` is only the cache's key."""
        return to_json(service.status())

    @app.get("/v1/status")
    async def status() -> Response:
        """The devices with their live readings, the age of each measurement, standing advice and warnings."""
        return _json_response(status_at(int(time.monotonic() * _STATUSES_PER_SECOND)))

    @app.get("/v1/recommend", openapi_extra={"parameters": in_query})
    async def recommend(request: Request) -> Response:
        """The JSON of `precadvisor recommend`. If nothing meets the request, `best` is null."""
        return _json_response(
            await answers.get(("query", request.scope["query_string"]), lambda: _job_in_query(request))
        )

    @app.post("/v1/recommend", openapi_extra={"requestBody": in_body})
    async def recommend_from_json(request: Request) -> Response:
        """The JSON of `precadvisor recommend`, for a question in a JSON object."""
        body = await _read_body(request)
        return _json_response(
            await answers.get(("body", body), lambda: advice_job(read_question(from_json(body))))
        )

    @app.get("/v1/profile")
    async def profile() -> Response:
        """The JSON of `precadvisor probe`, from stored results."""
        return _json_response(await answers.get("profile", profile_job))

    @app.post("/v1/probe")
    async def probe(request: Request, device: str | None = None) -> Response:
        """The profile, measured again: of every device, or of the one named."""
        if (await _read_body(request)).strip() not in (b"", b"{}"):
            raise BadInput("a probe takes no body; to probe one device, use /v1/probe?device=cuda:0")
        answer = await answers.get(("probe", device), lambda: profile_job(device or None, refresh=True))
        service.review_soon()
        return _json_response(answer)


def _add_monitoring(app: FastAPI, service: Service, counts: Counter[tuple[str, int]]) -> None:
    """Add the routes for metrics and health checks."""
    registry = make_registry(service, counts)

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """The status for Prometheus."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"Content-Type": content_type})

    @app.head("/livez", include_in_schema=False)
    @app.get("/livez")
    async def livez() -> Response:
        """200 while the daemon serves. It never touches a device."""
        return _json_response(b'{"live":true}')

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz")
    async def readyz() -> Response:
        """200 once the devices are known, and 503 before."""
        return (
            _json_response(b'{"ready":true}')
            if service.ready
            else problem(503, "the devices are not known yet", _RETRY)
        )


def _add_page(app: FastAPI, service: Service, answers: Answers) -> None:
    """Add the status page, and the routes under /page/ that only its script uses."""
    html, policy = render_page()

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        """The status page."""
        return Response(html, media_type="text/html", headers={"Content-Security-Policy": policy})

    @app.get("/page/status", include_in_schema=False)
    async def page_status() -> Response:
        return _json_response(to_json(service.status_for_page()))

    @app.get("/page/answer", include_in_schema=False)
    async def page_answer(request: Request) -> Response:
        key = "page", request.scope["query_string"]
        return _json_response(await answers.get(key, lambda: _job_in_query(request), present_advice))


def _job_in_query(request: Request) -> QueuedJob:
    """Return the job for the question in a request's query string."""
    return advice_job(read_question(from_query(request.query_params.multi_items())))


def _json_response(body: bytes) -> Response:
    """Wrap bytes that are already JSON in an HTTP response."""
    return Response(body, media_type="application/json")


async def _read_body(request: Request) -> bytes:
    """Read a request's body within the size limit. A chunked body does not state its length beforehand."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, BODY_TOO_LARGE)
    return body


async def _error_response(request: Request, error: Any) -> Response:
    """Convert an exception to a problem document with the matching HTTP status."""
    if isinstance(error, HTTPException):
        hint = "; /openapi.json lists the routes" if error.status_code in (404, 405) else ""
        return problem(error.status_code, f"{error.detail}{hint}", error.headers)
    if isinstance(error, BadInput | ClientDisconnect):
        return problem(400, str(error))
    if isinstance(error, Error):
        return problem(429 if isinstance(error, Overloaded) else 503, str(error), _RETRY)
    return problem(500, "the daemon had an internal error; its log has the details")
