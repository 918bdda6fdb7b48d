"""Transcripts on disk or on standard input."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from keepline.pipeline.transcripts.folders import find_logs, subagent_logs
from keepline.pipeline.transcripts.model import NotATranscript, Thread, Transcript
from keepline.pipeline.transcripts.read import read_transcript
from keepline.pipeline.transcripts.records import MAX_FILE_BYTES, check_size
from keepline.schemas.errors import KeeplineError, bad_request


def read_path(
    path: Path | None, encoding: str | None = None, *, partial: bool = False, compare: bool = False
) -> Transcript:
    """Read a file, or standard input for None. A log brings its subagents' logs along as threads.

    The options are those of `read_transcript`.
    """

    def read(file: Path | None) -> Transcript:
        try:
            return read_transcript(read_bytes(file), encoding, partial=partial, compare=compare)
        except KeeplineError as error:
            raise type(error)(error.code, f"{file or 'standard input'}: {error.message}") from None

    transcript = read(path)
    threads = {thread.name: thread for thread in transcript.threads}
    for (agent, _), file in subagent_logs(path).items() if path else ():
        try:
            subagent = read(file)
        except KeeplineError as error:
            # A subagent that has only just started must not keep the session from being imported.
            transcript.notes.append(f"a subagent was left out: {error.message}")
            if type(error) is not NotATranscript:
                transcript.gaps.append(transcript.notes[-1])
            continue
        transcript.notes.extend(f"{file.name}: {note}" for note in subagent.notes)
        transcript.gaps.extend(f"{file.name}: {gap}" for gap in subagent.gaps)
        transcript.other_calls.extend(subagent.other_calls)
        transcript = replace(transcript, is_damaged=transcript.is_damaged or subagent.is_damaged)
        for thread in subagent.threads:
            name = f"{agent}/{thread.name}".rstrip("/")
            known = threads[name].events if name in threads else []
            events = list({event.id: event for event in known + thread.events}.values())
            threads[name] = Thread(name, events, thread.folder)
    return replace(transcript, threads=list(threads.values()))


def transcript_files(paths: Iterable[Path]) -> list[Path]:
    return find_logs(paths).logs


def read_bytes(path: Path | None) -> bytes:
    try:
        if path is None:
            return sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise KeeplineError("not_found", "no such file") from None
    except OSError as error:
        raise bad_request(str(error.strerror)) from None
