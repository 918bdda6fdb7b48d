"""Reads the logs under some paths, and keeps account of everything that it could not read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.folders import LeftOut, described, find_logs, plain_name, some_of, subagent_logs
from keepline.pipeline.transcripts.model import NotATranscript, Transcript, UnknownFormat
from keepline.schemas.errors import KeeplineError


class Survey:
    def __init__(self, paths: Sequence[Path], encoding: str | None) -> None:
        """The path `-` stands for standard input, which is None among the `files`."""
        self._named, self._encoding = [path for path in paths if str(path) != "-"], encoding
        listing = find_logs(self._named)
        self.files: list[Path | None] = [*listing.logs, *[None] * (len(self._named) < len(paths))]
        self.left_out, self.other_files = listing.left_out, listing.other_files
        self.no_conversation: list[LeftOut] = []
        # What cannot be read a second time: standard input and pipes.
        self._kept: dict[Path | None, Transcript] = {}

    def read(self, file: Path | None) -> Iterator[tuple[Path | None, Transcript]]:
        """The file's transcript. If it cannot be read, those of its subagents. A file that was named must be a log."""
        try:
            transcript = self._kept.get(file) or read_path(file, self._encoding, partial=True)
        except KeeplineError as error:
            if file is None or file in self._named:
                raise
            reason = error.message.removeprefix(f"{file}: ")
            # Other JSON files are mostly settings, but JSON Lines of an unknown shape may be some host's log.
            may_be_a_log = isinstance(error, UnknownFormat) and not plain_name(file).lower().endswith(".json")
            if isinstance(error, NotATranscript) and not may_be_a_log:
                self.no_conversation.append(LeftOut(str(file), reason))
            else:
                self.left_out.append(LeftOut(str(file), f"{reason}; the file was left out"))
            for subagent in subagent_logs(file).values():
                yield from self.read(subagent)
            return
        if file is None or not file.is_file():
            self._kept[file] = transcript
        gaps = (LeftOut(name_of(file), gap) for gap in transcript.gaps)
        self.left_out += [gap for gap in gaps if gap not in self.left_out]
        yield file, transcript

    def notes(self) -> list[str]:
        notes = described(self.left_out)
        if names := [each.file for each in self.no_conversation]:
            notes.append(f"files that hold no conversation: {len(names):,} ({some_of(names)})")
        return notes


def name_of(file: Path | None) -> str:
    return str(file or "standard input")
