"""`keepline status`."""

from typing import Annotated

import typer

from keepline.cli import options, output
from keepline.cli.connect import deployment, with_streams
from keepline.ops.stack import workers_for
from keepline.ops.status import Status, dismiss_the_absent, survey

commands = typer.Typer()


@commands.command()
def status(
    wait: Annotated[float, typer.Option(min=0.05, max=60, help="Seconds that workers have to answer.")] = 1.0,
    dismiss: Annotated[bool, typer.Option("--dismiss", help="No longer expect the workers that are gone.")] = False,
    url: options.Url = None,
    data: options.Data = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the streams and the workers. The exit status is 1 if anything is wrong."""
    with deployment(url, data, config).running() as settings:
        if dismiss:
            with_streams(settings, dismiss_the_absent)
        found = with_streams(settings, lambda streams: survey(streams, workers_for(settings), wait))
    if as_json:
        output.print_json(found)
    else:
        _show(found)
    if found.problems:
        raise typer.Exit(1)


def _show(found: Status) -> None:
    streams = [
        (one.name, one.messages, one.bytes, one.max_bytes, f"{one.current_replicas}/{one.replicas}", one.leader)
        for one in found.streams
    ]
    output.print_table(["stream", "messages", "bytes", "limit", "replicas", "leader"], streams, f"NATS {found.server}")
    workers: list[tuple[str | int | None, ...]] = [
        (one.role, one.shard, one.host, str(one.pid), one.version, one.uptime_seconds, one.lag, one.unready or "ready")
        for one in found.workers
    ]
    workers += ((one.role, one.shard, one.host, str(one.pid), None, None, None, one.state) for one in found.absent)
    output.say("")
    output.print_table(["worker", "shard", "host", "pid", "version", "up (s)", "lag", "state"], workers)
    verdict = [f"problem: {problem}" for problem in found.problems] or ["all is well"]
    output.say("\n".join(["", *(f"note: {note}" for note in found.notes), *verdict]))
