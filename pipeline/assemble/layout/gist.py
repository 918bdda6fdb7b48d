"""The sentences in which an answer says what it comes to.

It does that at its start, in its last paragraph, or after words such as "in short". Thanks and offers of more help say
nothing, nor does a piece of a table, and code concludes nothing.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from keepline.pipeline.session.statements import words_for

# The full stop of an abbreviation, or of a list's number, ends nothing.
SENTENCE_END = re.compile(r"[.!?](?<!e\.g\.|i\.e\.)(?<!\bvs\.)(?<![\s*#][0-9]\.)(?<!^[0-9]\.)(?=\s)|[。！？]|(?=\n)")
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_LINE = re.compile(r"^[ \t]*+[^|\n][^\n]*", re.MULTILINE)
_IS_AN_ITEM = re.compile(r"[ \t]|[-*•] |[0-9]{1,2}[.)] ").match
_IS_A_TITLE = re.compile(r"(?:#|```).*|\*\*[^*]{1,200}\*\*\W{0,3}|.*[:：]\**").fullmatch
# Of a long answer, this many characters at each end are read, and of a sentence this many tell what it is.
_END_CHARS, _TELLING_CHARS = 4000, 70
# Words of conclusion are looked for at the start of each paragraph, and in each sentence of the last few.
_LAST_PARAGRAPHS = 2
# In sentences.
_SHORT_PARAGRAPH = 3


class Extent(NamedTuple):
    start: int
    end: int


class Gist:
    def __init__(self, answer: str) -> None:
        self._text, self._words = answer, words_for(answer[:_TELLING_CHARS].lower())

    def opening(self) -> Iterator[Extent]:
        """The sentences from the start on."""
        for line in _LINE.finditer(self._text, 0, _END_CHARS):
            yield from (one for one in self._sentences(line) if not self._starts_with("courtesy", one))

    def conclusion(self, after: int) -> tuple[Extent | None, bool]:
        """The last sentence with words of conclusion, or else the point of the last paragraph. Also says which."""
        after, closing, paragraphs, is_last = max(after, len(self._text) - _END_CHARS), None, 0, True
        # Code is blanked out, so that the rest keeps its places.
        prose = _CODE.sub(lambda code: "\n" * len(code[0]), self._text)
        lines = list(_LINE.finditer(prose, prose.rfind("\n", 0, after) + 1))
        for at, line in reversed(list(enumerate(lines))):
            if _IS_AN_ITEM(line[0]):
                # A paragraph that a list follows only leads up to that.
                is_last = False
                continue
            paragraphs += 1
            is_near = paragraphs <= _LAST_PARAGRAPHS
            sentences = list(islice(self._sentences(line, after), None if is_near else 1))
            for one in reversed(sentences):
                if self._starts_with("concludes", one):
                    # A heading such as "Recommendation" stands for the sentence below it.
                    rest = (it for near in lines[at : at + 2] for it in self._sentences(near, one.start))
                    if found := next(filter(self.tells, islice(rest, 2)), None):
                        return found, True
            if is_last and is_near and not closing:
                # A short paragraph makes its point first, and a long one or the only one works up to it.
                works_up = len(sentences) > _SHORT_PARAGRAPH or line.start() < after
                closing = next(filter(self.tells, reversed(sentences) if works_up else sentences), None)
        return closing, False

    def tells(self, sentence: Extent) -> bool:
        """Whether it says something by itself, as a heading or a question does not."""
        text = self._text[slice(*sentence)]
        return not (_IS_A_TITLE(text) or text.endswith(("?", "？")) or self._starts_with("courtesy", sentence))

    def _starts_with(self, kind: str, sentence: Extent) -> bool:
        start = self._text[sentence.start : min(sentence.end, sentence.start + _TELLING_CHARS)]
        return self._words[kind].match(start.lower().replace("’", "'").lstrip("#*_ ")) is not None

    def _sentences(self, line: re.Match[str], start: int = 0) -> Iterator[Extent]:
        start = max(start, line.start())
        for stop in chain(SENTENCE_END.finditer(self._text, start, line.end()), [line]):
            if self._text[start : stop.end()].strip():
                yield Extent(start + (start > line.start() and self._text[start] == " "), stop.end())
            start = stop.end()
