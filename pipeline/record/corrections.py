"""Which of a person's messages correct which. keepline links them by their wording, and the model judges."""

import msgspec
from msgspec.structs import replace

from keepline.pipeline.session.statements import ASIDE, VITAL, Statement

# Past these limits, the lightest messages can no longer be corrected from afar, and the oldest links are forgotten.
MAX_REMEMBERED, MAX_CORRECTED = 256, 1024
# For each message. Past it, the first and the latest stay.
MAX_CORRECTIONS = 8
_MOST_WORDS = 16


class Corrections(msgspec.Struct, array_like=True):
    # The positions of the messages that correct each message, or one of its corrections. Oldest first.
    of: dict[int, list[int]] = {}
    # What messages told, by their positions, and the position of the latest message, whatever it told.
    told: dict[int, Statement] = {}
    latest: int = 0

    def hear(self, position: int, said: Statement, news: Statement) -> bool:
        """Take in a person's message, and the part of it that may change something. Returns whether it corrects."""
        said = replace(said, words=said.words[:_MOST_WORDS])
        if corrected := self._corrected_by(replace(news, digest=said.digest)):
            corrected.update([first for first, later in self.of.items() if not corrected.isdisjoint(later)])
        for at in sorted(corrected):
            later = self.of[at] = [*self.of.pop(at, ()), position]
            if len(later) > MAX_CORRECTIONS:
                del later[MAX_CORRECTIONS // 2]
        while len(self.of) > MAX_CORRECTED:
            del self.of[next(iter(self.of))]
        self.latest = position
        if said.weight >= ASIDE or said.subjects:
            self.told[position] = said
        if len(self.told) > MAX_REMEMBERED:
            del self.told[min(self.told, key=lambda at: self.told[at].weight)]
        return bool(corrected)

    def _corrected_by(self, said: Statement) -> set[int]:
        """The latest message on each of its subjects, the one that is most like it, and the message before."""
        if not said.changes and not said.values:
            return set()
        by_subject, likeness, words = dict[str, int](), dict[int, int](), set(said.words)
        for at, earlier in self.told.items():
            if earlier.digest == said.digest:
                # A repeat, such as a heartbeat, says nothing new of what came before its first copy.
                by_subject, likeness = {}, {}
                continue
            replaced, shared = said.replaced_in(earlier), len(words.intersection(earlier.words))
            by_subject |= dict.fromkeys(replaced, at)
            # One word in common may be chance, which is worth the risk for a vital fact or a short one.
            is_likely = replaced or earlier.weight == VITAL or 3 * shared >= len(earlier.words) or shared > 2
            if shared and is_likely and (said.changes or replaced):
                likeness[at] = shared + len(replaced)
        found = set(by_subject.values())
        if likeness:
            found.add(max(reversed(likeness), key=likeness.__getitem__))
        is_placed = any(subject in by_subject for subject, _ in said.values)
        is_repeat = self.told.get(self.latest, Statement()).digest == said.digest
        if said.corrects and self.latest and not is_placed and not is_repeat:
            found.add(self.latest)
        return found
