"""Every rule and number of the reminders. A share is of the room, which is the budget less the opening."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from keepline.pipeline.assemble.eviction_rules import LIBRARY_FOLDERS
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.record.stretches import Run
from keepline.pipeline.session.sentences import telling_words
from keepline.pipeline.text import tokens

# A reminder takes no more than this share of what the last eviction left free, or the next would follow at once.
OF_FREED = 0.6

# ---- File text

FILE_TOKENS, FILE_SHARE = 1500, 0.06
# What the lines above a passage cost, about.
RUN_HEADER_TOKENS = 20

# Where a name or a file came up: in the newest step's call, in its result, in a file that it showed, in the agent's or
# the person's words, or in the words and calls of the steps before. A file may also have been read or edited, or be
# named in a result with a line number. "earlier" must come last.
Where = Literal["call", "result", "file", "words", "touched", "place", "earlier"]
RECENT_STEPS = 5

# The powers and factors are rounded from a regression on which hidden lines agents edited in their next four turns.
# docs/quality.md has the method.
NAME_POWERS: dict[Where, float] = {"call": 0.5, "result": 0.2, "file": 0.4, "words": 0.8, "earlier": 0.5}
FILE_LIFTS: dict[Where, float] = {"touched": 3, "place": 3, "words": 1.7, "earlier": 1.5}
# For the run that a line number falls in, or is this near to.
PLACE_LIFT, NEAR_LINES = 5, 3
# For a file that the step itself points to, if all that is hidden of it is this small.
SMALL_FILE_LIFT, SMALL_FILE_TOKENS = 6, 400
# A name in more runs than this says nothing of any one of them.
MOST_HOLDERS = 12
# Less is not worth its room. With a lower value fewer edits are blind, and evictions come sooner.
LEAST_WORTH = 5.0


def file_lift(where: Where, hidden_tokens: int) -> float:
    return FILE_LIFTS[where] * (SMALL_FILE_LIFT if where != "earlier" and hidden_tokens <= SMALL_FILE_TOKENS else 1)


def names_lift(where: Where, rarity: float) -> float:
    """Each shared name adds to `rarity` one over the number of runs that have it."""
    return float((1 + 10 * rarity) ** NAME_POWERS[where])


def run_worth(file: KnownFile, run: Run, turn: int) -> float:
    """For each of its tokens, before any sign. Code that the agent wrote, or looked at closely, is edited most."""
    is_library = not file.edited and any(folder in f"/{file.path}" for folder in LIBRARY_FOLDERS)
    worth: float = (max(turn - run.turn, 10) / 10) ** -0.3 * run.seen_with**-0.17 * (max(run.tokens, 60) / 150) ** -0.5
    return worth * (2.2 if run.is_written else 1) * (1.7 if file.edited else 1) * (0.2 if is_library else 1)


# ---- Earlier talk

TALK_TOKENS, TALK_SHARE = 1200, 0.1
MOST_HITS, LEAST_LINE_TOKENS = 5, 30
# A longer message of a person's, or of the agent's, is cut to its best passage.
PERSON_TOKENS, AGENT_TOKENS = 140, 90
# How many of a message's terms are searched for, and how many of the best messages are read.
MOST_TERMS, MOST_CANDIDATES = 128, 12
# A message that scores less than this fraction of the best one is left out.
WEAKEST_FRACTION = 0.5

# A word that a larger share of the messages have counts for nothing.
COMMON_SHARE = 0.3
# A short session cannot show which words are common. So it is taken to have this many messages more, in which the word
# of this rank in the tokenizer's vocabulary always stands, one of twice that rank half as often, and so on.
PRIOR_MESSAGES, PRIOR_RANK = 40, 400
# A reply takes up the words of the answer before it, and that answer is in view.
JUST_SAID_WEIGHT = 0.5
NEIGHBOUR_WEIGHT, PERSON_WEIGHT = 0.5, 1.2
# The newest message gains this much, and one that is so many messages back gains half of it.
NEWEST_GAIN, HALF_GAIN_MESSAGES = 0.3, 100


class Bar(NamedTuple):
    """What a passage must share with a person's message."""

    # It needs a word that no more than this share of the messages have.
    rare_share: float
    # Its shared words must be worth this factor of a power of what all the message's words are.
    factor: float

    def least_worth(self, of_message: float, messages: int) -> float:
        """A long message shares more words with any passage by chance. In a short session, one word proves little."""
        return round(max(float(self.factor * of_message**0.67), 4.5 * (1 - messages / 600)), 6)


def bar_for(text: str) -> Bar:
    """A short question is the most likely to be about something earlier, and has the fewest words to show it."""
    return Bar(0.08, 0.7) if len(text) <= 240 and ("?" in text or "？" in text) else Bar(0.03, 1.2)


def share_with(word: str, holders: int, messages: int) -> float:
    """The share of messages that are taken to have a word."""
    return (holders + PRIOR_MESSAGES * _usual_share(word)) / (messages + PRIOR_MESSAGES)


@lru_cache(maxsize=8192)
def _usual_share(word: str) -> float:
    return min(PRIOR_RANK / tokens.rank(word), 1) if telling_words(word) or word.isdigit() else 1


def term_worth(share: float, is_just_said: bool) -> float:
    return -math.log(share) * (JUST_SAID_WEIGHT if is_just_said else 1)


def message_score(own: float, best_neighbour: float, is_person: bool, age: int) -> float:
    gain = NEWEST_GAIN / (1 + age / HALF_GAIN_MESSAGES)
    return (own + NEIGHBOUR_WEIGHT * best_neighbour) * (PERSON_WEIGHT if is_person else 1) * (1 + gain)


def repeats(terms: frozenset[str], shown: frozenset[str], is_older: bool) -> bool:
    """Whether a passage says no more than one that is shown. A newer one may differ in a single word that matters."""
    return is_older and len(terms & shown) > 0.7 * len(terms | shown)
