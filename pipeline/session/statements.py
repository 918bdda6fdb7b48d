"""What a person's sentence says, as far as its wording shows. The words are in `statement_words.toml`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

import msgspec

from keepline.pipeline.session.sentences import languages_in, telling_words
from keepline.pipeline.text.brief import digest

# Weights. A question or an order is plain. A fact is also a decision or a correction, and an aside is a fact in a
# message that goes on to ask something.
PLAIN, PERSONAL, ASIDE, FACT, VITAL = range(5)

_SUBJECTS = ("health", "name", "address", "email", "phone", "date", "time", "amount")
_CLAUSE_END = re.compile(r"[,;:](?!\d)|[，；、：—–¿()]| - ")
_EMAIL = re.compile(r"(?<![a-z0-9_.+-])(?!git@)[a-z0-9_.+-]{1,64}+@[a-z0-9-]{1,63}+(?:\.[a-z]{2,20}){1,4}")
_PHONE = re.compile(
    r"(?<![0-9a-z_./#+-])(?:\+[0-9]|0[0-9]|\(?[0-9]{3}[ )-]|1[3-9](?=[0-9]{9}\b))(?:[ ()-]{0,2}[0-9]){7,12}(?![0-9a-z])"
    r"|(?<![0-9a-z_./:#+-])[0-9]{3}-[0-9]{4}(?![0-9a-z-])"
)
_BARE_WORDS = 3
# To save time, the lists are tried only at a letter, a digit or one of these. A listed word must begin with one.
_MARKS_THAT_BEGIN = "$€£¥₽¿¡'"
_SCRIPTS_WITH_SPACES = ("[a-z]", "[а-я]")


class Statement(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one sentence says, or several."""

    weight: int = PLAIN
    asks: bool = False
    # It corrects what was just said, and it says that something is no longer as it was.
    corrects: bool = False
    changes: bool = False
    # Sorted, so that equal records have equal bytes. Each value is an address, e-mail address or phone number.
    subjects: tuple[str, ...] = ()
    values: tuple[tuple[str, str], ...] = ()
    words: tuple[str, ...] = ()
    # Of a whole message, a hash of its sentences.
    digest: int = 0

    @property
    def is_bare_change(self) -> bool:
        """It says little more than that something was wrong or has changed, as "Sorry, my mistake" does."""
        return self.changes and not self.values and len(self.words) <= _BARE_WORDS

    def replaced_in(self, earlier: "Statement") -> set[str]:
        """The subjects of an earlier statement on which this one may have newer word."""
        new = {subject for subject, value in self.values if (subject, value) not in earlier.values}
        return (new | set(self.subjects if self.changes else ())).intersection(earlier.subjects)


@lru_cache(maxsize=4096)
def statement_of(sentence: str) -> Statement:
    text = _plain(sentence)
    words = words_for(text)
    clauses = [one.strip() for part in _CLAUSE_END.split(text) for one in words["joins"].split(part) if one.strip()]
    telling = [clause for clause in clauses if not words["asks"].search(clause)]
    if text.endswith(("?", "？")) and telling == clauses:
        telling = telling[:-1]
    asks = telling != clauses
    told = ", ".join(telling) if asks else text

    patterns = (("address", words["street"]), ("email", _EMAIL), ("phone", _PHONE))
    values = tuple((subject, found[0]) for subject, pattern in patterns if (found := pattern.search(text)))
    subjects = {subject for subject in _SUBJECTS if words[subject].search(text)}.union(dict(values))
    is_fact, objects = bool(words["fact"].search(told)), bool(words["objects"].search(text))
    is_personal = is_fact or bool(words["personal"].search(told))
    corrects = bool(words["corrects"].search(text)) or (objects and not asks and not is_fact)
    changes = corrects or objects or bool(words["changes"].search(told if not values else text))

    # To speak of one's e-mail or one's phone is not to give the address or the number.
    if is_personal and (values or any(words[subject].search(told) for subject in ("health", "name", "address"))):
        weight = VITAL
    elif (
        is_fact
        or corrects
        or (changes and not asks)
        or values
        or ("health" in subjects and words["personal"].search(text))
    ):
        weight = FACT
    else:
        weight = PERSONAL if is_personal or ("health" in subjects and not asks) else PLAIN
    return Statement(weight, asks, corrects, changes, tuple(sorted(subjects)), values, _sorted(telling_words(sentence)))


def only_reports(sentence: str) -> bool:
    """Whether a fact says no more than what the person did or has, as "I deleted the config" does."""
    words = words_for(text := _plain(sentence))
    return not words["fact"].search(words["reports"].sub("", text))


def tells_a_switch(sentence: str) -> bool:
    """Whether it says what the person has gone over to, as "We switched to pnpm" does."""
    return bool(words_for(text := _plain(sentence))["switched"].search(text))


def statement_of_all(sentences: list[str]) -> Statement:
    """What the sentences of one message say. The subjects of a plain question are not what it tells."""
    statements = [statement_of(sentence) for sentence in sentences]
    weight, asks = max((one.weight for one in statements), default=PLAIN), any(one.asks for one in statements)
    corrects, told = any(one.corrects for one in statements), [one for one in statements if one.weight or not one.asks]
    return Statement(
        ASIDE if weight == FACT and asks and not corrects else weight,
        asks,
        corrects,
        any(one.changes for one in statements),
        _sorted(subject for one in told for subject in one.subjects),
        tuple(dict(value for one in told for value in one.values).items()),
        tuple(dict.fromkeys(word for one in sorted(told, key=lambda one: -one.weight) for word in one.words)),
        digest(*sentences),
    )


def news_in(sentences: list[str]) -> Statement:
    """What the sentences say that may change something. "That has changed" goes on in the next sentence."""
    statements = [statement_of(sentence) for sentence in sentences]
    own = {at for at, one in enumerate(statements) if one.changes or one.values}
    own.update(at + 1 for at, one in enumerate(statements) if one.is_bare_change)
    return statement_of_all([sentence for at, sentence in enumerate(sentences) if at in own])


_FILE_NAME = re.compile(r"(?<![A-Za-z0-9_./-])[A-Za-z0-9_./-]{1,200}\.[A-Za-z][A-Za-z0-9]{0,7}(?![A-Za-z0-9_/])")
# How far a file's name may stand from the word of following, and a second name from the first.
_NEAR_CHARS, _AND_CHARS = 60, 8


def files_to_follow(sentences: list[str]) -> Iterator[tuple[str, bool]]:
    """The names of files in lower case, each with whether it is to be followed or no longer."""
    earlier: list[re.Match[str]] = []
    for text in map(_plain, sentences):
        names = [name for name in _FILE_NAME.finditer(text) if name[0] not in ("e.g", "i.e")]
        if not names and not earlier:
            continue
        words = words_for(text)
        last = list(words["follow_last"].finditer(text))
        # "Follow it" points back, whatever is named next.
        ahead = [one for one in words["follow_next"].finditer(text) if all(one.start() != it.start() for it in last)]
        for word in (*last, *ahead):
            if word in last:
                found = [name for name in names if name.end() <= word.start()][::-1] or earlier[::-1]
            else:
                found = [name for name in names if name.start() >= word.end()]
                found = found if found and found[0].start() - word.end() <= _NEAR_CHARS else []
            clause = _CLAUSE_END.split(text[: word.start()])[-1] + _CLAUSE_END.split(text[word.start() :])[0]
            stops = not text.endswith(("?", "？")) and words["stop"].search(clause.strip())
            yield from ((name, not stops) for name in _listed(found))
        earlier = names


def _listed(names: list[re.Match[str]]) -> Iterator[str]:
    """The first name, and those of its type that are listed with it."""
    for name, before in zip(names, [*names[:1], *names], strict=False):
        gap = max(name.start() - before.end(), before.start() - name.end())
        if gap > _AND_CHARS or name[0].rpartition(".")[2] != before[0].rpartition(".")[2]:
            return
        yield name[0].removeprefix("./")


def _plain(sentence: str) -> str:
    return sentence.lower().replace("’", "'")


def _sorted(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(words)))


@cache
def _languages() -> list[dict[str, str]]:
    return languages_in("statement_words.toml")


def words_for(text: str) -> dict[str, re.Pattern[str]]:
    """The patterns of `statement_words.toml` for a text in lower case."""
    return _words_in(tuple(script.pattern for script in _scripts() if script.search(text)))


@cache
def _scripts() -> list[re.Pattern[str]]:
    return [re.compile(script) for script in dict.fromkeys(language["script"] for language in _languages())]


@cache
def _words_in(scripts: tuple[str, ...]) -> dict[str, re.Pattern[str]]:
    """One pattern of each kind for all the languages that are written in these scripts."""
    patterns = {}
    for kind in {kind for language in _languages() for kind in language} - {"script"}:
        choices = []
        for script in scripts:
            if own := "|".join(one[kind] for one in _languages() if one["script"] == script and kind in one):
                choices.append(
                    rf"(?<!\w)(?=[\w{_MARKS_THAT_BEGIN}])(?:{own})(?!\w)" if script in _SCRIPTS_WITH_SPACES else own
                )
        patterns[kind] = re.compile("|".join(choices).replace("_", r"\x20") or "(?!)", re.VERBOSE)
    return patterns
