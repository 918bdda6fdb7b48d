"""Tags and items: what TAGS and the store hold.

They are stored as MessagePack arrays, so a field may only ever be added at the end of its struct, with a default.
No string in them holds a lone surrogate.
"""

import builtins
from typing import Literal

import msgspec

from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

TAG_VERSION = 1
# Raise it when a reading gains something that `pipeline/session/old_tags.py` must add to earlier ones.
EDITION = 1
TAG_HEADER = "Keepline-Tag"
# An operator's message in EVENTS that removes a session from every store.
TOMBSTONE_VERSION = 1
TOMBSTONE_HEADER = "Keepline-Forget"

# Not plain `bytes`: from Python 3.14, that word means the field in a class that has a field called `bytes`.
Sha256 = bytes
Role = Literal["system", "user", "assistant", "tool"]
PartKind = Literal["text", "call", "result", "thinking", "media"]
# What a part is about, where eviction treats that apart. `request` is anything else that a person wrote.
Topic = Literal["", "system", "instructions", "constraint", "request", "skill", "plan", "recall"]
# What a command is for. An `act` is not safe to repeat. `nothing` is not worth telling of, like `cd` or `git add`.
Does = Literal["nothing", "read", "network", "check", "edit", "act", "unknown"]
# What a call does to a file. The first five come with text. `changed` comes with none, and `touched` means that files
# at or under the path may have changed. The last four are git putting other versions in the files' place.
How = Literal[
    "replaced", "patched", "written", "added", "appended", "changed", "touched", "deleted", "moved",
    "restored", "stashed", "unstashed", "switched", "reworked",
]  # fmt: skip
# What a program's words mean. The first three are said of a check, and the next two of an act. A `complaint` says only
# that something went wrong.
Meaning = Literal["passed", "failed", "none-ran", "done", "not-done", "complaint"]
# What a host says of a call. `stale` is a file that somebody else has changed, and `no-match` an edit's old text that
# is not in its file.
CallState = Literal["", "refused", "stopped", "running", "created", "stale", "no-match"]
# How much of a command's output reaches the result.
Heard = Literal["all", "start", "end", "some", "none"]
# Text in a call's arguments: which of their values holds it, and where it starts and ends there.
Quote = tuple[int, int, int]


class Labels(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A part's labels. A call's labels describe the result that it will get."""

    origin: Origin
    half_life: HalfLife = "step"
    idempotency: Idempotency | None = None
    reasons: tuple[str, ...] = ()
    topic: Topic = ""
    error: bool = False
    # A newer snapshot with the same slot replaces this one.
    slot: str = ""
    # The rest is set on calls, and on results once joined. `tool` is the name inside any wrapper.
    tool: str = ""
    summary: str = ""
    # Equal for two calls that ask the same thing. Empty on a result that must supersede nothing.
    identity: str = ""
    # Normalised paths. In `writes`, "*" means that any file may have changed.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    # The result is the text of the files in `reads`, as opposed to a search or a listing of them.
    shows_file: bool = False


class MediaSize(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What pricing needs to know of an image, a document or a sound. Zero means unknown."""

    kind: Literal["image", "document", "audio"]
    width: int = 0
    height: int = 0
    pages: int = 0
    bytes: int = 0
    detail: str = ""
    text_tokens: int = 0


class Size(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A part's weight in o200k tokens."""

    # Text, a result's text, a call's name and arguments, or what thinking is taken to cost.
    tokens: int
    # The call id.
    framing: int = 0
    # Fields of the part that only its own format carries.
    native: int = 0
    media: tuple[MediaSize, ...] = ()


class FileChange(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """In a script, its paths are relative to the folder of its command."""

    path: str
    how: How
    # The whole text, a patch's hunks, or the old and the new text of each replacement.
    quotes: tuple[Quote, ...] = ()
    # The numbers of the replacements that apply to every match.
    everywhere: tuple[int, ...] = ()
    moved_to: str = ""


class FileView(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The lines of a file that a pipe prints. A first line of 0 is not known, and a last line of 0 is open."""

    path: str
    ranges: tuple[tuple[int, int], ...]
    is_numbered: bool = False


class Command(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One simple command of a script.

    How the commands are joined is told in exits. Exit 0 is the script's start. Command n, counted from 0, leaves by
    exit 2n + 1 if it succeeds, and by 2n + 2 if it fails.
    """

    # As it was written. It is empty for a command that is never shown.
    text: str
    does: Does
    # The exits after which it may be the next to run.
    after: tuple[int, ...]
    # The programs whose words it may print. "*" is those of any check.
    voices: tuple[str, ...] = ()
    # It says so when it fails, and nothing hides that.
    complains: bool = False
    heard: Heard = "all"
    # The number of the latest `cd` that bears on it, or -1.
    after_cd: int = -1
    # The folder that it names, as `cd` and `git -C` do. It is "*" if only the shell knows which.
    directory: str = ""
    # Its program and subcommand.
    name: str = ""
    changes: tuple[FileChange, ...] = ()
    view: FileView | None = None
    # It may run any number of times, or go on after the script: it is in a loop, a function or the background.
    is_loose: bool = False
    has_hooks: bool = False
    # A second try has other arguments, as a commit has, so it goes by its name.
    goes_by_name: bool = False
    # The number of the command whose saved output it prints, or -1.
    relays: int = -1


class ShellScript(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    commands: tuple[Command, ...]
    # The exits after which the script may end with a status of 0, and with another.
    succeeds_after: tuple[int, ...]
    fails_after: tuple[int, ...]
    # The number of the latest `cd` that bears on the shell afterwards, or -1.
    last_cd: int = -1


class Purpose(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a call sets out to do."""

    script: ShellScript | None = None
    # For a shell: the folder that the call names, and what the rules know of the host.
    directory: str = ""
    keeps_directory: bool | None = None
    marks_failures: bool = False
    in_background: bool = False
    # The rest is for other tools.
    changes: tuple[FileChange, ...] = ()
    # The line at which a read is asked to start: 0 for the top, and -1 if that cannot be told.
    first_line: int = 0
    # The tool with its arguments, where the labels' summary has too little of them.
    text: str = ""
    # The host's name for the process or the task that the call is about, and a task's title and status.
    subject: str = ""
    title: str = ""
    status: str = ""
    # The tag had no room for any of this.
    is_left_out: bool = False


class Report(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A line in which a program says how it fared."""

    voice: str
    means: Meaning
    text: str = ""
    # The program says this once in a run, as its last word on the matter.
    is_final: bool = False


class Evidence(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a result, or a host's notice, says of how things went."""

    last_line: str = ""
    status: int | None = None
    # Where the program's output is: between so many characters of the host's at each end, or in a field of its JSON.
    margins: tuple[int, int] = (0, 0)
    field: str = ""
    reports: tuple[Report, ...] = ()
    # The line that says most about a failure.
    error: str = ""
    # Some of the output was cut by the host, or not searched.
    has_gaps: bool = False
    state: CallState = ""
    # The host's name for a process or a task.
    subject: str = ""
    # The shell's folder after the call, and the folder in which the session's calls start.
    directory: str = ""
    home: str = ""
    # Files that somebody else has changed.
    changed: tuple[str, ...] = ()
    # From the fields of a structured result.
    title: str = ""
    message: str = ""


class Part(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What is known of one part of a message without reading its payload."""

    kind: PartKind
    size: Size
    own: Labels
    preview: str = ""
    # Paths, identifiers, ids and URLs, without repeats, separated by spaces.
    strings: str = ""
    # Equal for equal content.
    digest: int = 0
    # The provider's id, on calls and results; hashed if it is very long.
    call_id: str = ""
    # A call's name as the model wrote it.
    name: str = ""
    # Set by the externalizer: `own`, with what the call and the tool's annotations add.
    joined: Labels | None = None
    # Set by the externalizer on a result: the position at which its call is shown; 0 if it has none.
    call_at: int = 0
    # Every call has the first, and every result the second. So has a text in which the host gives notice of something.
    purpose: Purpose | None = None
    evidence: Evidence | None = None

    @property
    def labels(self) -> Labels:
        return self.joined or self.own


class Directive(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The small fields of an event that is not a message or a list."""

    ref: str = ""
    text: str = ""
    score: float = 0.0


class Reading(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """All that the classifier makes of one event."""

    kind: Kind = "message"
    format: Format = "openai-chat"
    role: Role | None = None
    parts: tuple[Part, ...] = ()
    # Tokens in fields of the message that only its own format carries.
    native_tokens: int = 0
    key: str = ""
    prompt: str = ""
    input_tokens: int = 0
    directive: Directive | None = None
    # The size of an event that has no parts.
    list_tokens: int = 0
    # Why the event cannot be used. It is kept all the same.
    rejected: str = ""
    # Its last part holds what keepline could not read. See `pipeline/formats/unknown.py`.
    has_unknown: bool = False
    # Of a message: below `EDITION`, its parts have no purpose and no evidence until it is admitted.
    edition: int = 0


class Tag(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    seq: int
    sha256: Sha256
    # 0 from a classifier; higher from `replay --relabel`. The first tag of the highest generation wins.
    generation: int
    rules: str
    reading: Reading


class Item(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One event of a session, tagged and joined."""

    position: int
    seq: int
    sha256: Sha256
    bytes: int
    reading: Reading
    headers: dict[str, str] = {}
    payload_id: int = 0
    generation: int = 0
    # Why the session refuses an event that is sound by itself: a reused id, a ref that does not exist.
    refused: str = ""
    # When the stream stored it, in Unix milliseconds, and how many steps have begun up to and with it.
    time_ms: int = 0
    step: int | None = None
    # On some items, the calls that were waiting just after it. See `session/rewind.py`.
    join_state: builtins.bytes = b""
    # The position of the earlier message in whose place this one is shown.
    replaces: int = 0
    # On an assistant's message, the position at which its turn began; 0 on any other event. It is None until the item
    # is admitted, and in a store that has yet to be upgraded.
    turn: int | None = None
    # On a rewind or a share, the position of the share before it. So a rewind finds the shares that it passes over
    # without reading all that lies between.
    share_before: int = 0

    @property
    def rejected(self) -> str:
        return self.refused or self.reading.rejected

    @property
    def tokens(self) -> int:
        return self.reading.list_tokens + sum(part.size.tokens for part in self.reading.parts)
