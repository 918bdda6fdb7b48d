"""Every rule and number of the eviction. `layout/lay_out.py` applies them, in the order in which they stand here.

While the history fits the budget, the prompt is the history. When it no longer does, one eviction lays the prompt out
afresh, well below the budget, in five sections. New steps are then appended until the budget is passed again.

1. The opening: system text, tools, skills and memory. It always stays.
2. The dialogue: each old request with its outcome, and whatever else lasts, such as a loaded skill.
3. The work log: files changed, acts, checks, failures, look-ups and names.
4. Open files: the last known text of files, and results that cannot be had again.
5. The newest steps, whole.

Sections 2 and 3 take what they need, within their shares. Sections 4 and 5 compete for the rest by worth. A share is
of the room, which is the budget less the opening, unless it says otherwise. `Policy` has the numbers that are settings.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.record.followed import DOCUMENT_ENDINGS
from keepline.pipeline.record.lasting import Keep
from keepline.pipeline.record.notes import Finding
from keepline.pipeline.record.stretches import Run
from keepline.pipeline.record.work import ListName
from keepline.pipeline.session.statements import VITAL

# A layout is also made after every so many budgets of history, whether or not the prompt is full. With fewer, the
# provider's cache is lost more often. With more, the first prompt at a new budget takes longer.
BUDGETS_BETWEEN_ANCHORS = 3

# ---- The step that is being answered

# Its results become excerpts past this share, or past this much of what lasting items and the log leave.
NEWEST_SHARE = 0.5
NEWEST_BESIDE_LOG = 0.8
# What arrives while it is open, such as shares, keeps this much of what is left beside it.
AFTER_OPEN_STEP_SHARE = 0.5
# Anthropic refuses a request above 32 MB, and base64 adds a third.
MAX_MEDIA_BYTES = 20_000_000

# ---- What lasts, and how it gives way

# These pile up without anybody's asking, so their shares hold even while all lasting items fit.
STRICT_SHARES: dict[Keep, float] = {"passing": 0.06, "system": 0.25, "snapshot": 0.25}
# Once all lasting items pass `Policy.lasting_share`, each of these keeps its share. Skills and a person's words have
# theirs in the policy.
SHARES_WHEN_CROWDED: dict[Keep, float] = {"system": 0.1, "snapshot": 0.1, "plan": 0.15}
# Past this share there is no space left to work in, so the groups give way in this order, oldest first, whatever their
# own shares. The first and the latest request go last of all. A request that gives way leaves its rules behind.
MOST_LASTING = 0.8
# The blocks of one input that keepline cannot read are cut, once they pass the first share of the room, to the second.
MOST_UNREAD, UNREAD_CUT_TO = 0.5, 0.2
GIVE_WAY_ORDER: tuple[tuple[Keep, ...], ...] = (("passing",), ("system", "skill"), ("snapshot", "plan"), ("human",))
LAST_TO_GIVE_WAY: tuple[Keep, ...] = ("constraint", "instructions", "pinned")
# A person's messages give way lightest first, and then oldest first. `session/statements.py` has the weights. The
# newest few are what the talk is about, so only vital facts outlast them.
NEWEST_MESSAGES, NEWEST_WEIGHT = 6, VITAL - 0.5
# Requests give way in batches of at most one in this many of those that stay.
REQUESTS_A_BATCH = 3

# ---- The dialogue

# An outcome is the opening and the conclusion of the answer that closed a request, in tokens.
OUTCOME_TOKENS = 60
# While there are few, they are longer by the first of these factors at which all of them fit this share. The added room
# goes to the lead of each heading and list item, which is where an answer has its findings, and to the answer's end.
OUTCOME_FACTORS = (6, 4, 2)
OUTCOMES_SHARE = 0.06
POINT_TOKENS = 20
# A reply of at most this many tokens ("no, do c") means little without the end of the answer before it.
SHORT_REPLY_TOKENS = 12
ANSWER_END_TOKENS = 48
# A reply such as "I like option 2" needs the line of the answer that it picks. This many are shown, at this length.
MOST_CHOICES = 4
CHOICE_TOKENS = 40
# The answer just before the request in hand keeps this share, since that request often refers to it.
LAST_ANSWER_SHARE = 0.04
# A request that no person wrote, such as a subagent's report, keeps this many tokens.
HOST_REQUEST_TOKENS = 140

# ---- The work log


# The most that it takes of what lasting items leave. `Policy.index_share` and `index_max_tokens` bound it too.
LOG_OF_MOVABLE = 0.3
# With fewer tokens than this it cannot hold its heading and a line, and is left out.
SMALLEST_LOG = 150
# Each list's share of the log, in the order in which they get room. A list that needs more may use what the others
# left, and names get the rest.
LIST_SHARES: dict[ListName, float] = {
    "checks": 0.08, "files": 0.22, "acts": 0.25, "tasks": 0.06, "failures": 0.05, "shares": 0.05, "subagents": 0.04,
    "lookups": 0.06, "others": 0.03,
}  # fmt: skip
SUMMARIES_SHARE = 0.4
# Names keep this share of the log however long the lists are. They ask for this share of the whole budget, and
# of a small budget for this many tokens.
NAMES_LEAST_SHARE = 0.5
NAMES_SHARE_OF_BUDGET = 0.08
NAMES_TOKENS = 1400

# ---- Open files and the newest steps

# Whatever is protected, an eviction leaves this share of the budget free if it can, or the next would follow at once.
LEAST_FREE = 0.1
# However much is fixed or lasts, it fills this share of the rest. What is fixed stays cached, so that costs little.
LEAST_FILLED = 0.6
# Files contend until they have this many characters for each token of the budget: twice what a prompt can show.
FILE_CHARS_A_TOKEN = 6
# A result is quoted up to this share, and as an excerpt beyond it.
LARGEST_FINDING = 0.2

# What is worth most for each of its tokens gets room first. The powers and factors for file text come from a regression
# on which lines agents edited in the fourteen turns after an eviction; docs/quality.md has the method.
STEP_WORTH = 0.3
FINDING_WORTH = 0.5
REPORT_WORTH = 0.15
# The agent's words and calls in this many turns say what it is working on.
RECENT_TURNS = 6
# A run that starts before this line holds a file's imports or its heading, which most edits of the file also touch.
TOP_LINES = 15
# Less text than this says little without its surroundings, and costs a header of its own.
SCRAP_CHARS = 120
# Code that the agent reads to learn from and does not edit.
LIBRARY_FOLDERS = ("/node_modules/", "/site-packages/", "/pkg/mod/", "/vendor/", "/.cargo/", "/usr/")


class Shares(NamedTuple):
    """How a layout divides what lasting items leave of the room, in tokens."""

    movable: int
    # The most that the work log may take, and that the newest steps may.
    log: int
    protected: int
    # What the whole prompt should cost, and how much of that is left for the work log, open files and whole steps.
    target: int
    to_fill: int


def shares_of(policy: Policy, limit: int, room: int, lasting: int) -> Shares:
    movable = max(room - lasting, 0)
    log = int(min(policy.index_share * limit, policy.index_max_tokens, LOG_OF_MOVABLE * movable))
    log = log if log >= SMALLEST_LOG else 0
    protected = int(min(policy.protected_share * room, movable - log - LEAST_FREE * limit))
    # The low-water mark, raised where lasting items would leave too little below it.
    floor = limit - movable
    least = floor + int(min(LEAST_FILLED, policy.low_water) * movable)
    target = max(min(max(int(policy.low_water * limit), least), limit - policy.min_evict_tokens), floor)
    return Shares(movable, log, protected, target, target - floor)


def run_worth(run: Run, age: int, is_top: bool) -> float:
    """Ages are in assistant turns, from 1. The worths of its names, its file and its stretch are factors of this."""
    worth: float = age**-0.3 * run.seen_with**-0.18
    return worth * (1.35 if age <= RECENT_TURNS else 1) * (2.4 if is_top else 1) * (1.45 if run.is_written else 1)


def names_worth(used: int, seen: int) -> float:
    """By how many of a run's names the agent has lately used, and how many it has seen in results."""
    return float((1 + used) ** 0.6 * (1 + seen) ** 0.2)


def file_worth(path: str, age: int, is_edited: bool, names_used: set[str]) -> float:
    is_library = not is_edited and any(folder in f"/{path}" for folder in LIBRARY_FOLDERS)
    worth: float = age**-0.08 * (1.3 if path.rpartition("/")[2] in names_used else 1)
    return worth * (1.6 if path.endswith(DOCUMENT_ENDINGS) else 1) * (0.25 if is_library else 1)


def stretch_worth(chars: int) -> float:
    return min(max(chars, 1) / SCRAP_CHARS, 1)


def step_worth(age: int) -> float:
    """A whole step loses its worth fastest: its file text goes on in a denser form, and the log says what it did."""
    return STEP_WORTH / age


def finding_worth(finding: Finding, age: int) -> float:
    """Results of `Policy.protected_tools` get room before anything else."""
    worth = age**-0.4 * (REPORT_WORTH if finding.is_report else FINDING_WORTH)
    return float(worth * 1e6 if finding.is_protected else worth)


def tie_groups(worths: Iterable[float]) -> list[int]:
    """Worths within a twentieth of each other are a tie, which an outside ranker's score may break."""
    return [round(20 * logarithm) for logarithm in map(math.log, worths)]
