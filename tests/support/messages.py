"""Events in each provider's format, built from plain values. An event is a pair of its body and its headers."""

import json

from keepline.pipeline.in_memory import LocalSession

FORMATS = ("openai-chat", "anthropic", "openai-responses")


def _events(format, *bodies):
    return [(body, {"Keepline-Format": format}) for body in bodies]


def with_headers(events, **headers):
    named = {f"Keepline-{name.replace('_', '-').title()}": value for name, value in headers.items()}
    return [(body, {**own, **named}) for body, own in events]


def directive(kind, body=None, **fields):
    return [(fields if body is None else body, {"Keepline-Kind": kind})]


def system(text, format="openai-chat"):
    return _events(format, {"role": "system", "content": text})


def user(text, format="openai-chat", image=None, document=None):
    media = _media(format, image, document)
    return _events(format, {"role": "user", "content": [_text(format, text), *media] if media else text})


def assistant(text="", calls=(), format="openai-chat", thinking=None):
    """`calls` are triples of an id, a tool's name and its arguments. `thinking` is also its own signature."""
    if format == "anthropic":
        blocks = [{"type": "thinking", "thinking": thinking, "signature": f"sig {thinking}"}] if thinking else []
        blocks += [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
        return _events(format, {"role": "assistant", "content": blocks})
    if format == "openai-responses":
        items = [{"type": "reasoning", "summary": [], "encrypted_content": thinking}] if thinking else []
        items += [{"role": "assistant", "content": text}] if text else []
        items += [
            {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(given)}
            for id, name, given in calls
        ]
        return _events(format, *items)
    message = {"role": "assistant", "content": text or None} | ({"reasoning_content": thinking} if thinking else {})
    for id, name, given in calls:
        function = {"name": name, "arguments": json.dumps(given)}
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    return _events(format, message)


def results(answers, format="openai-chat", image=None, then=""):
    """`answers` are pairs of a call's id and its result. `then` is what the person says after them."""
    media = _media(format, image, None) if format != "openai-chat" else []
    answers = [(id, [_text(format, text or "."), *media] if media else text) for id, text in answers]
    if format == "anthropic":
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": content} for id, content in answers]
        return _events(format, {"role": "user", "content": blocks + ([_text(format, then)] if then else [])})
    if format == "openai-responses":
        bodies = [{"type": "function_call_output", "call_id": id, "output": content} for id, content in answers]
    else:
        bodies = [{"role": "tool", "tool_call_id": id, "content": content} for id, content in answers]
    return _events(format, *bodies) + (user(then, format) if then else [])


def step(id, name, arguments, result, format="openai-chat", text=""):
    return assistant(text, [(id, name, arguments)], format) + results([(id, result)], format)


def tool(name, description="Does one thing."):
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _text(format, text):
    return {"type": "input_text" if format == "openai-responses" else "text", "text": text}


def _media(format, image, document):
    png, pdf = f"data:image/png;base64,{image}", f"data:application/pdf;base64,{document}"
    image_block, document_block = {
        "openai-chat": (
            {"type": "image_url", "image_url": {"url": png}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": pdf}},
        ),
        "anthropic": (
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}},
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": document}},
        ),
        "openai-responses": (
            {"type": "input_image", "image_url": png, "detail": "auto"},
            {"type": "input_file", "filename": "a.pdf", "file_data": pdf},
        ),
    }[format]
    return [image_block] * bool(image) + [document_block] * bool(document)


def prose(name, tokens):
    """About that many tokens of lines that no other name gives."""
    return "\n".join(f"{name} line {number} says little more than this" for number in range(tokens // 11 + 1))


def busy_steps(count, tokens=300, format="openai-chat", name="work"):
    steps = (
        step(f"{name}{n}", "bash", {"command": f"./{name}.sh {n}"}, prose(f"{name}{n}", tokens), format)
        for n in range(count)
    )
    return [event for events in steps for event in events]


def session_of(*groups, policy=None):
    return extend(LocalSession(policy), *groups)


def extend(session, *groups):
    for events in groups:
        for body, headers in events:
            session.add(body, headers)
    return session
