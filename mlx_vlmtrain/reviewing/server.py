"""Has `ReviewServer`, which serves the review page. `setup.py` builds the parts behind it:

- `app.py` takes the requests of `page/`, and `views.py` describes the work to it.
- `labelling.py` has the actions, `labels.py` keeps the file, and `queue.py` says which picture comes next.
- `assistant.py` feeds `model_worker.py`, a process that makes features and suggestions, and audits the labels.
- `training.py` runs `training_worker.py`, a process that trains one round.
"""

import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import uvicorn

from ..arguments import checked_call
from ..config import StrPath, TrainConfig, as_config
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from .app import make_app
from .setup import opened_review

_SERVING: dict[str, Any] = {"log_config": None, "lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 2}


class ReviewServer:
    """Serves the page on which the pictures of `data` are labelled, at `url`, from when it is made until `close`.

    `labels` is the CSV file that they go to. The model, the question and the kind of answer are those of the last time,
    unless they are given. `config` says how to read the data, and holds for every round of training.
    """

    @checked_call
    def __init__(
        self,
        data: StrPath,
        labels: StrPath | None = None,
        *,
        model: StrPath | None = None,
        adapter_path: StrPath | None = None,
        prompt: str | None = None,
        choices: Sequence[str] | None = None,
        json_schema: Any = None,
        port: int = 0,
        config: TrainConfig | Mapping[str, Any] | None = None,
    ) -> None:
        config, constraint = as_config(config), OutputConstraint.of(json_schema, choices)
        config, secret = replace(config, prompt=prompt or config.prompt), secrets.token_urlsafe(12)
        with ExitStack() as stack:
            listener = stack.enter_context(_listening(port))
            views = stack.enter_context(opened_review(data, labels, model, adapter_path, constraint, config))
            self.labels = views.labelling.labels.path
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/"
            self._server = uvicorn.Server(uvicorn.Config(make_app(views, secret), access_log=False, **_SERVING))
            self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
            self._thread.start()
            self._resources = stack.pop_all()

    def wait(self) -> None:
        """Blocks until it is closed or interrupted."""
        self._thread.join()

    def close(self) -> None:
        """Stops the page. A round that is training is saved, and the Train button continues it next time."""
        self._server.should_exit = True
        self._thread.join()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ReviewServer at {self.url}>"


def _listening(port: int) -> socket.socket:
    listener = socket.socket(proto=socket.IPPROTO_TCP)  # or asyncio would leave each reply to wait for Nagle's timer
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"--port {port} cannot be used ({error}). Give another, or leave it out.") from None
    return listener
