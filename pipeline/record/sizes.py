"""How large a session's history is, and what providers have reported of its prompts."""

from typing import get_args

import msgspec

from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.session import etags
from keepline.schemas.records import Item, MediaSize, Part, PartKind, Reading, Role, Size
from keepline.schemas.vocabulary import Format

# No model is charged less than these for a part, for a picture or a sound, and for the line that announces a share.
_PART_TOKENS, _MEDIA_TOKENS, _SHARE_TOKENS = 4, 30, 30
# A report that is not believed leaves the one before it in force, so a few are kept.
REPORTS_KEPT = 4
_MOST_COUNTERS, _MOST_MEDIA_SIZES = 8, 32


class UsageReport(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The tokens that a provider charged for a prompt, and keepline's own count of that prompt."""

    position: int
    input_tokens: int
    counted: int
    has_etag: bool = True


class Sizes(msgspec.Struct, array_like=True):
    # The running sum of `weight_of`, for a prompt in each format.
    weights: dict[Format, int] = msgspec.field(default_factory=lambda: dict.fromkeys(get_args(Format), 0))
    # For each kind of part: how many there were, then their tokens as `Size` divides them.
    parts: dict[tuple[PartKind, Format], tuple[int, int, int, int]] = {}
    messages: dict[tuple[Role, Format], int] = {}
    media: list[tuple[MediaSize, int]] = []
    # The latest reports, by the name of the model and format that the prompt was counted for.
    reports: dict[str, list[UsageReport]] = {}
    has_reports_without_etag: bool = False

    @property
    def has_estimates(self) -> bool:
        """With a model's own vocabulary, only media and reasoning are not counted exactly."""
        return bool(self.media) or any(kind == "thinking" for kind, _ in self.parts)

    def add(self, reading: Reading, parts: list[tuple[int, Part]]) -> None:
        for format in self.weights:
            self.weights[format] += weight_of(reading, parts, format)
        if reading.kind != "message":
            return
        if reading.role and any(part.kind != "result" for _, part in parts):
            self.messages[reading.role, reading.format] = self.messages.get((reading.role, reading.format), 0) + 1
        for _, part in parts:
            size, key = part.size, (part.kind, reading.format)
            count, tokens, framing, native = self.parts.get(key, (0, 0, 0, 0))
            self.parts[key] = (count + 1, tokens + size.tokens, framing + size.framing, native + size.native)
            for media in size.media:
                if len(self.media) < _MOST_MEDIA_SIZES:
                    self.media.append((media, 1))
                else:
                    # Past the limit, each counts as one more of the known size that is nearest in bytes.
                    like = min(self.media, key=lambda one: (one[0].kind != media.kind, abs(one[0].bytes - media.bytes)))
                    self.media[self.media.index(like)] = (like[0], like[1] + 1)

    def add_report(self, item: Item) -> None:
        if (etag := etags.read_etag(item.reading.prompt)) is None:
            self.has_reports_without_etag = True
        elif etag.counted:
            report = UsageReport(item.position, item.reading.input_tokens, etag.counted)
            self.reports[etag.counter] = [*self.reports.pop(etag.counter, [])[1 - REPORTS_KEPT :], report]
            if len(self.reports) > _MOST_COUNTERS:
                del self.reports[next(iter(self.reports))]

    def price(self, pricer: Pricer) -> int:
        """About what all that was added would cost in one prompt."""
        cost = sum(count * pricer.message(Reading(format=key[1], role=key[0])) for key, count in self.messages.items())
        for (kind, format), (count, *sums) in self.parts.items():
            cost += pricer.part(kind, Size(sums[0], sums[1], sums[2]), format)
            cost += (count - 1) * pricer.part(kind, Size(0), format)
        bare = pricer.part("media", Size(0), None)
        return cost + sum(
            count * (pricer.part("media", Size(0, media=(one,)), None) - bare) for one, count in self.media
        )


def weight_of(reading: Reading, parts: list[tuple[int, Part]], format: Format) -> int:
    """The least that an item adds to a prompt for any model, in tokens. Only its own provider is sent its thinking."""
    if reading.kind not in ("message", "brief"):
        return _SHARE_TOKENS if parts and reading.kind == "share" else 0
    sizes = [part.size for _, part in parts if part.kind != "thinking" or reading.format == format]
    return sum([_PART_TOKENS + size.tokens + _MEDIA_TOKENS * len(size.media) for size in sizes])
