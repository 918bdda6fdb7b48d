"""Finding the keepline that a command means, and running the command's work against it or against a store."""

import os
import shlex
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import typer
from msgspec.structs import replace

from keepline.bus.connection import CONNECT_SECONDS, DEFAULT_URL, connect
from keepline.bus.requester import NoAnswer
from keepline.bus.transport import Transport
from keepline.cli import output
from keepline.ops import usual_places
from keepline.ops.shared_stack import has_data, is_kept, shared_stack
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.listing import list_shards
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import Settings, load_settings, read_settings_file

Value = TypeVar("Value")

_RETRY_SECONDS = 15.0
# For a server on this machine that has accepted the connection.
_GREETING_SECONDS = 2.0


class Place(NamedTuple):
    """The server that the settings name or, if there is a `folder`, the stack in that."""

    settings: Settings
    config: Path | None
    folder: Path | None = None

    @contextmanager
    def running(self) -> Iterator[Settings]:
        """The settings that reach it. A folder's stack is started if need be, and lasts at least this long."""
        if self.folder is None:
            yield self.settings
            return
        if not is_kept(self.folder):
            output.note(f"keepline: starting on the data in {self.folder}")
        with shared_stack(self.folder, stack_environment(self.config)) as url:
            yield replace(self.settings, url=url)


def reached(
    url: str | None, data: Path | None, config: Path | None, session: Scope | None = None
) -> AbstractContextManager[Settings]:
    """For a command that only reads."""
    return find_place(url, data, config, session).running()


def deployment(url: str | None, data: Path | None, config: Path | None) -> Place:
    """For a command that is about a keepline that runs, or is about to. It turns to no folder whose stack is down."""
    if data is None and not is_kept(usual_places.data_folder()):
        return Place(load_settings(config, url=url), config)
    return find_place(url, data, config)


def find_place(
    url: str | None,
    data: Path | None,
    config: Path | None,
    session: Scope | None = None,
    *,
    changes: bool = False,
    creates: bool = False,
) -> Place:
    """What the user has named. Otherwise a keepline on the usual port, or the folder of `keepline run`.

    A command that `changes` something says where, unless the usual port is the only choice. One that `creates` sessions
    may begin a folder.
    """
    if url is not None and data is not None:
        raise typer.BadParameter("give --url or --data, but not both")
    server = Place(load_settings(config, url=url), config)
    if data is not None:
        if not (creates or has_data(data)):
            raise KeeplineError("not_found", f"{data} holds no data of keepline's")
        return server._replace(folder=data)
    if url is not None or names_a_server(config) or server.settings.shard is not None:
        return server
    folder = usual_places.data_folder()
    is_ours = usual_places.is_ours_on_the_port(server.settings, beside=folder)
    is_on_the_port = is_ours or (
        usual_places.is_anothers_on_the_port(beside=folder) and _is_a_keepline(server.settings)
    )
    if is_on_the_port:
        if not has_data(folder):
            return server
        if session is None or _may_hold(server.settings, session):
            _tell_of_both(folder, is_ours, session, changes)
            return server
    elif not (creates or has_data(folder)):
        raise KeeplineError(
            "unavailable",
            f"no keepline that you can use runs on port {usual_places.PORT}, and `keepline run` has stored nothing in "
            f"{folder}. Name a server with --url, or a data folder with --data",
        )
    # Where a stack has to be started, that names the folder.
    if is_kept(folder) and (changes or is_on_the_port):
        output.note(f"keepline: using the data in {folder}")
    return server._replace(folder=folder)


def names_a_server(config: Path | None) -> bool:
    """Whether the settings give a `url`, even if it is the usual one."""
    file = config or os.environ.get("KEEPLINE_CONFIG")
    return bool(os.environ.get("KEEPLINE_URL") or (file and "url" in read_settings_file(Path(file))))


def stack_environment(config: Path | None) -> dict[str, str]:
    return {**os.environ, **({"KEEPLINE_CONFIG": str(config.absolute())} if config else {})}


def _is_a_keepline(settings: Settings) -> bool:
    """Whether the server lets this user in, and has a log. It is told nothing of the user's."""
    try:
        return bool(with_streams(settings, list_shards, _GREETING_SECONDS))
    except KeeplineError:
        return False


def _may_hold(settings: Settings, session: Scope) -> bool:
    from keepline.workers.jetstream.forget import find_session

    try:
        with_streams(settings, lambda streams: find_session(streams, session))
    except KeeplineError as error:
        # An agent's own account may not look into the log.
        return error.code != "not_found"
    return True


def _tell_of_both(folder: Path, is_ours: bool, session: Scope | None, changes: bool) -> None:
    server, flag = f"the keepline on port {usual_places.PORT}", shlex.join(["--data", str(folder)])
    if changes and session is None and not is_ours:
        choice = f"Pass --url {DEFAULT_URL} for that one, or {flag} for the data of `keepline run`"
        raise KeeplineError("conflict", f"`keepline up` did not start {server} for you. {choice}")
    if changes or session is None:
        output.note(f"keepline: using {server}. `keepline run` has data of its own; for that, pass {flag}")


def with_streams(
    settings: Settings, work: Callable[[Streams], Awaitable[Value]], connect_seconds: float = CONNECT_SECONDS
) -> Value:
    async def main() -> Value:
        connection = await connect(settings.url, settings.nats, connect_seconds)
        try:
            return await work(Streams(connection, settings))
        except NoAnswer as silence:
            raise KeeplineError("unavailable", f"JetStream did not answer: {silence}") from None
        finally:
            await connection.close()

    return run_loop(main)


def with_transport(settings: Settings, work: Callable[[Transport], Awaitable[Value]]) -> Value:
    return with_streams(settings, lambda streams: work(Transport(streams.connection, _RETRY_SECONDS)))


@contextmanager
def opened_store(settings: Settings) -> Iterator[Store]:
    with StoreFiles(settings.store_path, write=False, max_bytes=settings.store.max_bytes) as files:
        yield Store(files)
