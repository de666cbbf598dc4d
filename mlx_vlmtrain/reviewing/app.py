"""Maps the page's requests to actions, and refuses those of any other site.

The address has a secret in it, and pictures are asked for by number, so no request can name a path.
"""

import inspect
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..arguments import checked_call
from ..errors import InputError, RowError
from .labelling import Conflict
from .pictures import SIDES, encoded
from .views import Json, Views

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class SameSiteOnly:
    """Refuses another site's requests, even one whose name has been pointed at this machine (DNS rebinding)."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        host = headers.get("host", "")
        is_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"  # as from a notebook
        is_own = (
            host.partition(":")[0] in ("127.0.0.1", "localhost")
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and (is_link or headers.get("sec-fetch-site", "none") in ("none", "same-origin"))
        )
        app = self._app if is_own else PlainTextResponse("This page answers only itself.", 403)
        await app(scope, receive, send_with_headers)


class Actions:
    """Each public method is a request of the page. One that returns nothing is answered with the view's next card."""

    def __init__(self, views: Views) -> None:
        self._views, self._labelling = views, views.labelling

    def next(self) -> None:
        pass

    def show(self, id: int) -> int:
        return self._index(id)

    def label(self, ids: list[int], before: str, answer: str = "", values: Any = None) -> None:
        form, indices = self._labelling.task.form, list(map(self._index, ids if isinstance(ids, list) else ()))
        if not indices or not all(self._labelling.items[index].images for index in indices):
            raise InputError("No picture is chosen. Choose one, or go back.")
        if form and values is not None:
            answer = before if before and form.values_of(before) == values else form.answer_of(values)
        self._labelling.label(indices, answer, before)

    def skip(self, id: int) -> None:
        if self._index(id) in self._labelling.answers:
            self._views.assistant.set_aside.add(id)
        else:
            self._labelling.skip(id)

    def undo(self) -> int | None:
        return self._labelling.undo()

    def add_class(self, name: str) -> None:
        self._labelling.add_class(name)

    def rename_class(self, old: str, new: str) -> None:
        self._require_no_training()
        self._labelling.rename_class(old, new)

    def set_task(self, question: str, kind: str, fields: str | None = None) -> None:
        self._require_no_training()
        self._labelling.set_task(question, kind, None if fields is None else fields.split(","))

    def train(self) -> None:
        self._views.training.start()

    def stop(self) -> None:
        self._views.training.stop()

    def look_alikes(self, id: int) -> Json:
        return self._views.look_alikes(self._index(id))

    def gallery(self, start: int, answer: str | None = None) -> Json:
        return self._views.gallery(answer, max(start, 0))

    def _index(self, id: Any) -> int:
        if type(id) is not int or not 0 <= id < len(self._labelling.items):
            raise InputError("There is no such picture. Reload the page.")
        return id

    def _require_no_training(self) -> None:
        if self._views.training.is_running:
            raise InputError("A round is training on the labels as they are named now. Wait for it, or stop it.")


def make_app(views: Views, secret: str) -> Starlette:
    def respond(action: Callable[..., Any], body: bytes, view: str) -> Response:
        with views.labelling.lock:
            status, reply = 200, Json()
            try:
                arguments = json.loads(body)
                if not isinstance(arguments, dict):
                    raise InputError("The request is not a JSON object.")
                views.labelling.refresh()
                result = action(**arguments)
                line = views.line(view)
                index = result if isinstance(result, int) else next(iter(line), None)
                card = None if index is None or isinstance(result, dict) else views.card(index)
                reply = result if isinstance(result, dict) else {"card": card, "ahead": line}
            except (InputError, json.JSONDecodeError, UnicodeDecodeError) as error:
                status, reply = 409 if isinstance(error, Conflict) else 400, {"error": str(error)}
            text = json.dumps(reply | {"state": views.state()})  # as ASCII, since a file's name may not be Unicode
        return Response(text, status, media_type="application/json")

    def endpoint(action: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return await run_in_threadpool(respond, action, await request.body(), request.query_params.get("view", ""))

        return handle

    def picture(request: Request) -> Response:
        index, number, size = (request.path_params[name] for name in ("index", "page", "size"))
        try:
            pages = views.pages(index) if index < len(views.labelling.items) and size in SIDES else []
            if number >= len(pages):
                return PlainTextResponse("There is no such picture.", 404)
            content, media_type = encoded(pages[number], size)
        except RowError as error:
            return Response(str(error).encode(errors="backslashreplace"), 422, media_type="text/plain")
        return Response(content, headers={"Cache-Control": "private, max-age=600"}, media_type=media_type)

    actions = [(name, own) for name, own in inspect.getmembers(Actions(views), inspect.ismethod) if name[0] != "_"]
    routes = [
        *(Route(f"/api/{name}", endpoint(checked_call(action)), methods=["POST"]) for name, action in actions),
        Route("/picture/{index:int}/{page:int}/{size}", picture),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    return Starlette(routes=[Mount(f"/{secret}", routes=routes)], middleware=[Middleware(SameSiteOnly)])
