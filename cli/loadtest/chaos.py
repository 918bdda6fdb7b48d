"""`keepline loadtest chaos`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from keepline.cli import options, output
from keepline.schemas.errors import bad_request

commands = typer.Typer()


@commands.command()
def chaos(
    events: Annotated[int, typer.Option(min=100, max=10_000_000, help="The least number to publish.")] = 100_000,
    agents: Annotated[int, typer.Option(min=1, max=1000, help="Agents that publish at once.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Kills of each kind of process.")] = 8,
    replicas: Annotated[int, typer.Option(min=2, max=5, help="Store nodes, and classifiers, in a shard.")] = 2,
    shards: Annotated[int | None, typer.Option(min=1, max=8, help="Shards. Default: not sharded.")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the events and the order of the faults.")] = 1,
    max_seconds: Annotated[int, typer.Option(min=1, help="The run fails after this long.")] = 3600,
    data: Annotated[Path | None, typer.Option(help="A new folder in which to keep the data and the logs.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Kill workers and the NATS leader, and wipe a store, while agents publish; then check that nothing was harmed.

    It starts a three-node cluster of its own on loopback. Exits with 1 unless all is sound.
    """
    from keepline.loadtest.chaos.run import Plan, run

    if data and data.exists():
        raise bad_request(f"{data} exists; the run wipes a store, so it needs a new folder")
    with nullcontext(data) if data else tempfile.TemporaryDirectory(prefix="keepline-chaos-") as folder:
        outcome = run(Plan(events, agents, rounds, replicas, shards, seed, max_seconds), Path(folder), output.note)
    if as_json:
        output.print_json(outcome)
    else:
        faults = ", ".join(f"{kind} {count}" for kind, count in outcome.faults.items())
        output.say(
            f"{outcome.acknowledged:,} events acknowledged in {outcome.publishing_seconds:g} s. Faults: {faults}"
        )
        rows = [(name, *msgspec.structs.astuple(harm)) for name, harm in outcome.harm.items()]
        output.print_table(["copy", "lost", "doubled", "out of order", "never published"], rows)
        output.say(f"stale prompts: {outcome.stale_prompts:,} of {outcome.prompts:,}")
        output.say(f"sessions whose prompts differ between replicas: {outcome.sessions_with_unequal_prompts:,}")
    raise typer.Exit(0 if outcome.ok else 1)
