"""`keepline loadtest chaos`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from keepline.cli import options, output
from keepline.schemas.errors import bad_request, quoted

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
    fault: Annotated[list[str] | None, typer.Option(help="Only this kind of fault. May be repeated.")] = None,
    fault_seconds: Annotated[
        float, typer.Option(min=0.1, max=600, help="How long a freeze, a full disk or a partition lasts.")
    ] = 10,
    as_json: options.AsJson = False,
) -> None:
    """Kill and freeze processes, damage files, fill a disk and cut links while agents publish; then check for harm.

    It starts a three-node cluster of its own on loopback. Exits with 1 unless all is sound.
    """
    from keepline.loadtest.chaos.faults import KINDS
    from keepline.loadtest.chaos.run import ChaosSettings, run

    if unknown := [kind for kind in fault or () if kind not in KINDS]:
        raise bad_request(f"there is no fault {quoted(unknown[0])}; choose from {', '.join(KINDS)}")
    plan = ChaosSettings(
        events, agents, rounds, replicas, shards, seed, max_seconds, tuple(fault or KINDS), fault_seconds
    )
    if data and data.exists():
        raise bad_request(f"{data} exists; the run wipes a store, so it needs a new folder")
    with nullcontext(data) if data else tempfile.TemporaryDirectory(prefix="keepline-chaos-") as folder:
        outcome = run(plan, Path(folder), output.note)
    if as_json:
        output.print_json(outcome)
    else:
        faults = ", ".join(f"{kind} {count}" for kind, count in outcome.faults.items())
        output.say(
            f"{outcome.acknowledged:,} events acknowledged by NATS {outcome.server} in {outcome.publishing_seconds:g} s"
        )
        output.say(f"faults: {faults}")
        rows = [(name, *msgspec.structs.astuple(harm)) for name, harm in outcome.harm.items()]
        output.print_table(["copy", "lost", "doubled", "out of order", "never published"], rows)
        output.say(f"stale prompts: {outcome.stale_prompts:,} of {outcome.prompts:,}")
        if outcome.states:
            output.say(f"stale states: {outcome.stale_states:,} of {outcome.states:,}")
        output.say(f"sessions whose prompts differ between replicas: {outcome.sessions_with_unequal_prompts:,}")
        status = outcome.status
        output.say(f"status passed while turns failed: {status.passed_while_turns_failed:,} of {status.checks:,} times")
        for kind, reason in outcome.skipped.items():
            output.note(f"left out {kind}: {reason}")
    raise typer.Exit(0 if outcome.ok else 1)
