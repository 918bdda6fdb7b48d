import base64
import io

import pytest
from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.media import media_size
from keepline.pipeline.formats.messages import message_from
from keepline.pipeline.formats.neutral import Media
from keepline.pipeline.formats.pricing import Pricer, media_tokens
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.formats.tools import tools_from
from keepline.schemas.records import MediaSize, Size
from support.checker import count_tokens
from support.format_kit import FORMATS, picture, write

# The two requests whose billed sizes OpenAI published, in the cookbook's How_to_count_tokens_with_tiktoken (MIT).
JARGON = [
    {"role": role, "content": content} | ({"name": f"example_{name}"} if name else {})
    for role, name, content in [
        (
            "system",
            "",
            "You are a helpful, pattern-following assistant that translates corporate jargon into plain English.",
        ),
        ("system", "user", "New synergies will help drive top-line growth."),
        ("system", "assistant", "Things working well together will increase revenue."),
        (
            "system",
            "user",
            "Let's circle back when we have more bandwidth to touch base on opportunities for increased leverage.",
        ),
        ("system", "assistant", "Let's talk later when we're less busy about how to do better."),
        ("user", "", "This late pivot means we don't have time to boil the ocean for the client deliverable."),
    ]
]
WEATHER = [
    {"role": "system", "content": "You are a helpful assistant that can answer to questions about the weather."},
    {"role": "user", "content": "What's the weather like in San Francisco?"},
]
WEATHER_TOOL = {
    "name": "get_current_weather",
    "description": "Get the current weather in a given location",
    "parameters": {
        "type": "object",
        "properties": {
            "location": {"type": "string", "description": "The city and state, e.g. San Francisco, CA"},
            "unit": {
                "type": "string",
                "description": "The unit of temperature to return",
                "enum": ["celsius", "fahrenheit"],
            },
        },
        "required": ["location"],
    },
}


def pricer(model, format):
    return Pricer(find_profile(model, format)[0], format)


@pytest.mark.parametrize(
    ("model", "jargon", "weather"),
    [("gpt-4o", 124, 101), ("gpt-4o-mini", 124, 101), ("gpt-4", 129, 105), ("gpt-3.5-turbo", 129, 105)],
)
def test_the_cookbooks_known_answers(model, jargon, weather):
    assert write("openai-chat", JARGON, "openai-chat", model=model).price == jargon
    assert write("openai-chat", WEATHER, "openai-chat", model=model, tools=[WEATHER_TOOL]).price == weather


def test_the_checker_gets_the_known_answers_too():
    assert count_tokens("openai-chat", {"messages": JARGON}) == 124
    tools = [{"type": "function", "function": WEATHER_TOOL}]
    assert count_tokens("openai-chat", {"messages": WEATHER, "tools": tools}) == 101


@pytest.mark.parametrize(
    ("model", "width", "height", "detail", "tokens"),
    [
        ("claude-sonnet-4-6", 200, 200, "", 64),
        ("claude-sonnet-4-6", 1000, 1000, "", 1296),
        ("claude-sonnet-4-6", 1920, 1080, "", 1560),
        ("claude-opus-4-7", 1920, 1080, "", 2691),
        ("gpt-4o", 1024, 1024, "", 765),
        ("gpt-4o", 2048, 4096, "high", 1105),
        ("gpt-4o", 2048, 4096, "low", 85),
        ("gpt-6-astra", 1024, 1024, "high", 1229),
        ("gpt-6-astra", 2048, 2048, "high", 3000),
        (None, 1920, 1080, "", 2691),
    ],
)
def test_known_image_prices(model, width, height, detail, tokens):
    image = {"url": f"data:image/png;base64,{picture(width, height)}", "detail": detail}
    message = message_from("openai-chat", {"role": "user", "content": [{"type": "image_url", "image_url": image}]})
    (size,), _ = measure(message)
    profile = find_profile(model, "openai-chat")[0]
    assert media_tokens(profile.images, size.media[0]) == tokens
    price = pricer(model, "openai-chat").part("media", size, "openai-chat")
    assert tokens <= price * profile.factor < tokens + profile.factor


@pytest.mark.parametrize("encoding", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_images_size_comes_from_its_bytes(encoding):
    assert media_size(Media("image", "image/png", picture(321, 123, encoding))).width == 321


def test_a_jpeg_with_long_metadata_is_measured():
    buffer = io.BytesIO()
    Image.new("L", (40, 30)).save(buffer, "JPEG", icc_profile=bytes(200_000))
    assert media_size(Media("image", "image/jpeg", base64.b64encode(buffer.getvalue()).decode())).height == 30


@pytest.mark.parametrize("kind", ["image", "document"])
@pytest.mark.parametrize("data", ["", "A", "not base64 é", "JVBERi0xLjQK", picture(9, 9)[:20]])
def test_unreadable_media_is_priced_as_large(kind, data):
    size = Size(0, media=(media_size(Media(kind, "", data)),))
    assert pricer("gpt-4o", "openai-chat").part("media", size, "openai-chat") >= 1445


def test_a_pdf_costs_its_text_and_a_picture_of_each_page():
    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    pdf, buffer = PdfWriter(), io.BytesIO()
    for _ in range(20):
        page, stream = pdf.add_blank_page(612, 792), ContentStream(None, pdf)
        font = dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        stream.set_data(b"BT /F1 9 Tf (word" + b" word" * 99 + b") Tj ET")
        page.replace_contents(stream)
    pdf.write(buffer)
    size = media_size(Media("document", "application/pdf", base64.b64encode(buffer.getvalue()).decode()))
    assert (size.pages, size.text_tokens) == (20, 2000)
    assert pricer("gpt-4o", "openai-chat").part("media", Size(0, media=(size,)), "openai-chat") == 20 * 765 + 2000


def test_a_shortened_result_pays_nothing_for_its_media():
    size, price = Size(10, 5, media=(MediaSize("image", 1024, 1024),)), pricer("gpt-4o", "openai-chat").part
    assert price("result", size, None, with_media=False) == price("result", Size(10, 5), None) < 765
    assert price("result", size, None) > 765


def test_hidden_thinking_is_priced_by_its_signature_and_only_where_it_is_sent():
    block = {"type": "thinking", "thinking": "", "signature": "c2ln" * 2000}
    (size,), _ = measure(message_from("anthropic", {"role": "assistant", "content": [block]}))
    assert [pricer(None, format).part("thinking", size, "anthropic") for format in FORMATS] == [0, 2018, 0]


@pytest.mark.parametrize("format", FORMATS)
def test_a_nested_schema_is_priced_on_its_real_size(format):
    schema = {"type": "object", "properties": {"rows": {"type": "array", "items": {"description": " word" * 500}}}}
    (tool,) = tools_from([{"name": "load", "inputSchema": schema}])
    assert 500 < pricer("gpt-4o", format).tool(tool) < 570


@pytest.mark.parametrize(("model", "format"), [("claude-opus-5", "anthropic"), ("gpt-5.6", "openai-responses")])
def test_a_deferred_tool_is_free_only_where_the_model_defers(model, format):
    (tool,) = tools_from([WEATHER_TOOL])
    assert pricer(model, format).tool(tool, deferred=True) == 0
    assert pricer(model, "openai-chat").tool(tool, deferred=True) > 50


@pytest.mark.parametrize(
    ("model", "name", "is_known"),
    [
        (None, "generic", True),
        ("gpt-4o-2024-08-06", "gpt-4o", True),
        ("openai/GPT-4o-mini", "gpt-4o-mini", True),
        ("ft:gpt-4.1-mini-2025-04-14:acme::x1", "gpt-4.1-mini", True),
        ("gpt-4-0613", "gpt-4", True),
        ("gpt-3.5-turbo-16k", "gpt-3.5-turbo", True),
        ("gpt-5.6-sol", "gpt-5.6", True),
        ("claude-opus-4-20250514", "claude-4", True),
        ("claude-sonnet-4-0", "claude-4", True),
        ("anthropic/claude-opus-4.7", "claude-4.7", True),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-4.5", True),
        ("claude-opus-5@20260601", "claude-4.7", True),
        ("anthropic/claude-opus-5-5-20261001", "claude-5.1", True),
        ("claude-opus-5-9", "unknown-claude", False),
        ("gpt-5.9", "unknown-later-gpt", False),
        ("gpt-next", "unknown-gpt", False),
        ("local-model", "unknown", False),
    ],
)
def test_model_names(model, name, is_known):
    profile, warning = find_profile(model, "openai-chat")
    assert (profile.name, warning == "") == (name, is_known)
    assert profile.binds_thinking == (name in ("claude-5.1", "unknown-claude"))
    assert is_known or (model in warning and profile.factor > 1)
