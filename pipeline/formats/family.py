"""The rules of a model's family that hold in every format. They are applied to neutral messages, before a writer."""

import hashlib
import string
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.habits import ID_SHAPES
from keepline.pipeline.formats.media import detail_of, image_header
from keepline.pipeline.formats.neutral import Call, Media, Message, NeutralPart, Result, Text, Thinking
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.tools import safe_name

# The prefix of the call ids that keepline makes, both for its own calls and in place of ids that it cannot use.
OWN_ID_PREFIX = "keepline_"
_ID_CHARS = string.digits + string.ascii_letters


def with_family_ids(
    messages: Sequence[Message], profile: Profile, is_valid: Callable[[str], bool]
) -> Sequence[Message]:
    """Gives calls and their results ids of the shape that the model's family expects.

    Each new id is a hash of the old one, so it is the same in every prompt. `is_valid` says whether the format accepts
    an id, and one that it refuses is not used.
    """
    if not profile.call_ids:
        return messages
    calls = [part for message in messages for part in message.parts if isinstance(part, Call)]
    ids = {call.id: new for call in calls if is_valid(new := _family_id(call, profile))}

    def renamed(part: NeutralPart) -> NeutralPart:
        if isinstance(part, Call):
            return replace(part, id=ids.get(part.id, part.id))
        return replace(part, call_id=ids.get(part.call_id, part.call_id)) if isinstance(part, Result) else part

    return [replace(message, parts=tuple(map(renamed, message.parts))) for message in messages]


def _family_id(call: Call, profile: Profile) -> str:
    # Only Mistral is known to refuse ids of another shape. For other providers only keepline's own ids are changed,
    # since theirs may have a valid shape that keepline does not know.
    is_required = profile.call_ids == "nine" and not profile.copies_habits
    if ID_SHAPES[profile.call_ids].fullmatch(call.id) or not (is_required or call.id.startswith(OWN_ID_PREFIX)):
        return call.id
    digest = hashlib.sha256(call.id.encode(errors="surrogatepass")).digest()
    if profile.call_ids == "nine":
        return "".join(_ID_CHARS[byte % len(_ID_CHARS)] for byte in digest[:9])
    return f"functions.{safe_name(call.name)}:{int.from_bytes(digest[:8]) % 10**9}"


def opening_messages(system: Sequence[Message], profile: Profile) -> list[Message]:
    """Merges the opening system messages where the model takes only one, or none.

    Where the model's rule is not known and the host sent only one, keepline's text is added to that one.
    """
    texts = [message for message in system if not is_item(message)]
    is_added_to_one = len(texts) == 2 and texts[-1].format is None
    if profile.system_messages in ("one", "none") and texts:
        one = Message("system", tuple(part for message in texts for part in message.parts))
    elif profile.system_messages == "as-host" and is_added_to_one:
        one = replace(texts[0], parts=texts[0].parts + texts[1].parts)
    else:
        return list(system)
    return [*filter(is_item, system), as_user_text(one) if profile.system_messages == "none" else one]


def takes_later(system: Message, profile: Profile) -> bool:
    """Whether a system message may stand after the conversation has begun."""
    is_the_hosts = profile.system_messages == "as-host" and system.format is not None
    return profile.system_messages == "any" or is_the_hosts or is_item(system)


def as_user_text(system: Message) -> Message:
    if all(isinstance(part, Text) for part in system.parts):
        text = "\n\n".join(part.text for part in system.parts if isinstance(part, Text))
        return Message("user", (Text(wording.SYSTEM_OPEN + text + wording.SYSTEM_CLOSE),) if text.strip() else ())
    parts = (Text(wording.SYSTEM_OPEN), *system.parts, Text(wording.SYSTEM_CLOSE))
    return Message("user", parts, system.format)


def is_item(message: Message) -> bool:
    """Whether this is a Responses item of a type other than `message`. Such an item can only be sent whole."""
    return message.format == "openai-responses" and any(part.native is message.native for part in message.parts)


def with_speaker_in_text(message: Message) -> Message:
    parts, name = list(message.parts), wording.spoken_by(message.speaker)
    for at, part in enumerate(parts):
        if isinstance(part, Text) and (part.native is None or part.native is message.native):
            parts[at] = Text(name + part.text)
        elif isinstance(part, Text | Media):
            parts.insert(at, Text(name.rstrip()))
        else:
            continue
        break
    return replace(message, parts=tuple(parts), speaker="")


def with_tools_as_text(message: Message) -> Message:
    """For a model that has no tool role."""
    if not any(isinstance(part, Call | Result) for part in message.parts):
        return message
    parts: list[NeutralPart] = []
    for part in message.parts:
        if isinstance(part, Call):
            parts.append(Text(wording.call_as_text(part.id, safe_name(part.name), part.arguments)))
        elif isinstance(part, Result):
            parts += [Text(f"{wording.moved_output(part.call_id)}\n{part.text}"), *(() if part.edited else part.media)]
        elif not isinstance(part, Thinking):
            parts.append(part)
    return Message("assistant" if message.role == "assistant" else "user", tuple(parts))


def taken_media(media: Media, profile: Profile) -> Media | None:
    """None if the model cannot take it. An image whose stated type does not match its bytes gets its true type."""
    if media.kind == "image" and (true_type := image_header(media.base64).media_type) not in ("", media.media_type):
        media = replace(media, media_type=true_type, native=None, detail=detail_of(media))
    has_unknown_type = media.kind == "image" and not media.base64 and any(e.startswith("image/") for e in profile.media)
    return media if has_unknown_type or media.kind in profile.media or media.media_type in profile.media else None
