"""`keepline demo`."""

import hashlib
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from keepline.bus.transport import Transport
from keepline.cli import options, output
from keepline.cli.connect import with_transport
from keepline.cli.demo.play import TurnTokens, play, read_raw
from keepline.cli.demo.script import scripted_events
from keepline.cli.explain import whole_explanation
from keepline.cli.report import report_page, write_report
from keepline.ops.stack import Stack
from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.model import TranscriptEvent
from keepline.schemas import requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.inspection import Placement
from keepline.schemas.subjects import Scope
from keepline.workers.settings import load_settings

commands = typer.Typer()

_SCOPE = Scope("demo", "session")
_ROWS = 10
_BAR_CHARS = 40


@commands.command()
def demo(
    file: Annotated[
        Path | None,
        typer.Argument(allow_dash=True, help="A transcript. Default: a scripted agent.", show_default=False),
    ] = None,
    budget: options.Budget = 16_000,
    report: Annotated[
        Path | None, typer.Option(help="Write the session's HTML report here.", show_default=False)
    ] = None,
    encoding: options.Encoding = None,
) -> None:
    """Start everything in a temporary folder, play a long session, and show what became of it."""
    if file is None:
        output.say("A scripted agent audits Python's own library, with tools that really run.")
        events = scripted_events()
    else:
        transcript = read_path(None if str(file) == "-" else file, encoding)
        events = transcript.threads[0].events
        output.say(f"Playing the main thread of {file}, read as {transcript.source}.")
        for note in transcript.notes:
            output.note(f"note: {note}")
    with tempfile.TemporaryDirectory(prefix="keepline-demo-") as folder, Stack(Path(folder), private=True) as stack:
        settings = load_settings(url=stack.url)
        with_transport(settings, lambda transport: _tell(transport, events, budget))
        if report:
            request = requests.AssembleRequest(budget=budget)
            write_report(with_transport(settings, lambda transport: report_page(transport, _SCOPE, request)), report)


async def _tell(transport: Transport, events: list[TranscriptEvent], budget: int) -> None:
    with output.progress_bar() as bar:
        turns = await play(transport, _SCOPE, bar.track(events, description="playing"), budget)
    found = await whole_explanation(transport, _SCOPE, requests.AssembleRequest(budget=budget))
    _show_sizes(turns, budget)
    _show_levels(found.items)
    gone = [row for row in found.items if row.level != "full" and row.kind == "result"]
    if gone:
        failed = [row for row in gone if any(reason.startswith("error") for reason in row.reasons)]
        await _show_expansion(transport, (failed or gone)[0], events)


def _show_sizes(turns: list[TurnTokens], budget: int) -> None:
    largest = max(max(turn) for turn in turns)
    picked = sorted({round(row * (len(turns) - 1) / _ROWS) for row in range(_ROWS + 1)})
    rows = []
    for at in picked:
        history, prompt = (max(round(_BAR_CHARS * tokens / largest), 1) for tokens in turns[at])
        rows.append((at + 1, *turns[at], "#" * prompt + "." * (history - prompt)))
    output.say(f"\nHistory against prompt, in tokens, at a budget of {budget:,}")
    output.print_table(["step", "history", "prompt", ""], rows)
    evictions = sum(later.prompt_tokens < earlier.prompt_tokens for earlier, later in pairwise(turns))
    most = max(turn.prompt_tokens for turn in turns)
    output.say(f"{len(turns):,} prompts, the largest {most:,} tokens; {evictions:,} evictions made one smaller.")
    output.say("A prompt's tokens include keepline's tools and each message's framing.")


def _show_levels(items: list[Placement]) -> None:
    lasting = [row for row in items if row.level == "full" and row.half_life != "step" and row.kind != "call"]
    output.say("\nLasting items: still in the prompt, word for word")
    output.print_table(["ref", "why", "content"], [(row.ref, row.why, row.preview) for row in lasting[:_ROWS]])
    shortened = [row for row in items if row.level in ("pointer", "excerpt")]
    if shortened:
        output.say("\nShortened in place")
        rows = [(row.ref, row.level, row.tokens, row.shown_tokens, row.why) for row in shortened[-_ROWS // 2 :]]
        output.print_table(["ref", "now", "tokens", "in prompt", "why"], rows)
    levels = Counter(row.level for row in items if row.half_life)
    output.say(
        f"\nOf {levels.total():,} parts, {levels['full']:,} are shown in full, {len(shortened):,} as a pointer or an "
        f"excerpt, and {levels['folded']:,} have left the prompt and are one call away."
    )


async def _show_expansion(transport: Transport, row: Placement, events: list[TranscriptEvent]) -> None:
    page = await transport.ask(_SCOPE, "expand", requests.ExpandRequest(ref=row.ref, max_tokens=300), requests.Page)
    output.say(f'\nRef {row.ref} has left the prompt. keepline_expand("{row.ref}") gives it back:')
    for line in page.text.splitlines()[: _ROWS + 5]:
        output.say(f"  | {line[:115]}{'…' if line[115:] else ''}")
    original = events[int(row.ref.partition(".")[0]) - 1].body
    if await read_raw(transport, _SCOPE, row.ref) != original:
        raise KeeplineError("corrupt", f"ref {row.ref} did not come back as it was published")
    output.say(
        f"Identical to the {len(original):,} bytes published (sha256 {hashlib.sha256(original).hexdigest()[:16]}…)."
    )
