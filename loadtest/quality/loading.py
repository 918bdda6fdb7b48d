"""Reads the transcripts that a measure is run on."""

from collections.abc import Iterable
from pathlib import Path

from keepline.pipeline.scoring.history import ChatHistory, chat_history
from keepline.pipeline.transcripts.files import read_path, transcript_files
from keepline.pipeline.transcripts.model import located
from keepline.pipeline.transcripts.read import NotATranscript


def load_histories(paths: Iterable[Path], encoding: str | None = None) -> tuple[list[ChatHistory], list[str]]:
    """The main thread of each session under the paths, and a note for each file in a folder that is no transcript."""
    given = list(paths)
    histories, notes = [], []
    for path in transcript_files(given):
        try:
            transcript = read_path(path, encoding)
        except NotATranscript:
            if path in given:
                raise
            notes.append(f"{path} is not a transcript")
            continue
        for thread in transcript.threads:
            if not thread.is_subagent:
                name = f"{path}#{thread.name}" if thread.name else str(path)
                with located(name):
                    histories.append(ChatHistory(name, chat_history(thread)))
    return histories, notes
