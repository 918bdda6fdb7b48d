"""A small valid exchange for each block and item type of the providers, and helpers to publish them."""

from support.format_kit import picture

PNG = picture(64, 48)
PNG_URL = f"data:image/png;base64,{PNG}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


def events(format, *bodies):
    return [(body, {"Keepline-Format": format}) for body in bodies]


def text(words):
    return {"type": "text", "text": words}


def said(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def told(*blocks):
    return {"role": "user", "content": list(blocks)}


def use(id, name="look", **fields):
    return {"type": "tool_use", "id": id, "name": name, "input": {}, **fields}


def result(id, content="Done.", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def server_use(id, name="code_execution", **given):
    return {"type": "server_tool_use", "id": id, "name": name, "input": given}


def document(title, words):
    source = {"type": "text", "media_type": "text/plain", "data": words}
    return {"type": "document", "source": source, "title": title, "citations": {"enabled": True}}


def call(id, **fields):
    return {"type": "function_call", "call_id": id, "name": "look", "arguments": "{}", **fields}


def output(id, content="Done.", **fields):
    return {"type": "function_call_output", "call_id": id, "output": content, **fields}


def _ran(name, kind, content):
    answer = {"type": f"{kind}_tool_result", "tool_use_id": f"srv_{kind}", "content": content}
    return [said(server_use(f"srv_{kind}", name), answer, text("Ran."))]


def _answered(kind, fields, answer, **both):
    shared = {"call_id": f"call_{kind}", **both}
    return [{"type": kind, "id": f"id_{kind}", **shared, **fields}, {"type": f"{kind}_output", **shared, **answer}]


_STDOUT = {"stdout": "4", "stderr": "", "return_code": 0, "content": []}
_TOOL = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {}}}
_REFERENCE = {"type": "tool_reference", "name": "look"}
_PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQK" * 10}
_FRAMES = {"frames": [{"image_url": PNG_URL, "timestamp_seconds": 0}]}
_DONE = {"status": "completed"}

# The tool `look` is declared for all of these.
EXCHANGES = {
    "anthropic": [
        [told(text("See."), IMAGE, document("Note", "It is so."))],
        [told({"type": "search_result", "source": "s", "title": "t", "content": [text("Found.")]})],
        [said({"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}, text("So."))],
        [said({"type": "redacted_thinking", "data": "c2ln"}, text("So."))],
        [said(use("a")), told(result("a", [{"type": "tool_reference", "tool_name": "look"}]))],
        [
            said(use("b", "navigate", toolset_name="browser")),
            told(result("b", [{"type": "browser_state", "tabs": []}], toolset_name="browser")),
        ],
        _ran("web_search", "web_search", [{"type": "web_search_result", "url": "u", "encrypted_content": "c2ln"}]),
        _ran("web_fetch", "web_fetch", {"type": "web_fetch_result", "content": {"type": "document", "source": _PDF}}),
        _ran("advisor", "advisor", {"type": "advisor_result", "text": "Go on."}),
        _ran("code_execution", "code_execution", _STDOUT),
        _ran("bash_code_execution", "bash_code_execution", _STDOUT),
        _ran("text_editor_code_execution", "text_editor_code_execution", {"is_file_update": True}),
        _ran("tool_search_tool_bm25", "tool_search", {"tool_references": []}),
        [
            said(
                {"type": "mcp_tool_listing", "mcp_server_name": "desk", "tools": []},
                {"type": "mcp_tool_use", "id": "mcp_1", "name": "open", "server_name": "desk", "input": {}},
                {"type": "mcp_tool_result", "tool_use_id": "mcp_1", "content": [text("Open."), IMAGE]},
            )
        ],
        [told({"type": "container_upload", "file_id": "file_1"}, text("Use it."))],
        [said({"type": "compaction", "content": "So far, so good."}, text("On."))],
        [said({"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}, text("On."))],
        [{"role": "system", "content": [{"type": "tool_removal", "tool": _REFERENCE}]}, said(text("Gone."))],
        [{"role": "system", "content": [{"type": "tool_addition", "tool": _REFERENCE}]}, said(text("Back."))],
    ],
    "openai-responses": [
        [
            {
                "type": "message",
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "See."},
                    {"type": "input_image", "image_url": PNG_URL, "detail": "low"},
                    {"type": "input_file", "file_id": "file_1"},
                    {"type": "input_audio", "audio_url": "data:audio/wav;base64," + "UklG" * 500},
                    {"type": "input_video_reference", "file_id": "file_2"},
                ],
            }
        ],
        [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
            said({"type": "output_text", "text": "So.", "annotations": []}, {"type": "refusal", "refusal": "No."}),
        ],
        [call("a"), output("a")],
        _answered("custom_tool_call", {"name": "look", "input": "*"}, {"output": "Done."}),
        _answered("computer_call", {"action": {}}, {"output": {"type": "computer_screenshot", "image_url": PNG_URL}}),
        _answered("shell_call", {"action": {"commands": ["ls"]}}, {"output": [{"stdout": "a", "stderr": ""}]}),
        _answered("local_shell_call", {"action": {"command": ["ls"]}}, {"output": "a"}),
        _answered("apply_patch_call", {"operation": {"type": "delete_file", "path": "a"}}, _DONE),
        _answered("clock_call", {}, {"output": "12:00"}),
        _answered("video_metadata_call", {"video_id": "v"}, {"output": {"duration_seconds": 2}}, execution="client"),
        _answered("video_read_call", {"video_id": "v"}, {"output": _FRAMES}, execution="client"),
        _answered("video_read_call", {"video_id": "v"}, {"output": _FRAMES}, execution="server"),
        [
            {"type": "tool_search_call", "call_id": "ts", "execution": "client", "arguments": {"query": "look"}},
            {"type": "tool_search_output", "call_id": "ts", "execution": "client", "tools": [_TOOL]},
        ],
        [{"type": "file_search_call", "id": "fs_1", "queries": ["a"], **_DONE}],
        [{"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}, **_DONE}],
        [{"type": "image_generation_call", "id": "ig_1", "result": PNG, **_DONE}],
        [{"type": "code_interpreter_call", "id": "ci_1", "code": "2+2", "container_id": "c", "outputs": [], **_DONE}],
        [
            {"type": "mcp_list_tools", "id": "ml_1", "server_label": "desk", "tools": []},
            {"type": "mcp_approval_request", "id": "mr_1", "server_label": "desk", "name": "a", "arguments": "{}"},
            {"type": "mcp_approval_response", "approval_request_id": "mr_1", "approve": True},
            {"type": "mcp_call", "id": "mc_1", "approval_request_id": "mr_1", "name": "a", "output": "Done."},
        ],
        [
            {"type": "program", "id": "pg_1", "call_id": "p", "code": "look()", "fingerprint": "f"},
            call("b", caller={"type": "program", "caller_id": "p"}),
            output("b", caller={"type": "program", "caller_id": "p"}),
            {"type": "program_output", "id": "po_1", "call_id": "p", "result": "Done.", **_DONE},
        ],
        [{"type": "additional_tools", "role": "developer", "tools": [_TOOL | {"name": "more"}]}],
        [{"type": "configuration_update", "reasoning": {"effort": "high"}}],
        [{"type": "reasoning_deadline", "id": "rd_1", "deadline": "2027-01-01T00:00:00Z", "reason": "activated"}],
        [{"type": "current_time_reminder", "id": "ct_1", "current_time": "2027-01-01T00:00:00Z"}],
        [{"type": "compaction", "id": "cmp_1", "encrypted_content": "c2ln" * 50}],
        [{"type": "compaction_trigger"}],
        [{"type": "item_reference", "id": "msg_1"}],
    ],
    "openai-chat": [
        [
            told(
                text("See."),
                {"type": "image_url", "image_url": {"url": PNG_URL, "detail": "low"}},
                {"type": "input_audio", "input_audio": {"data": "UklG" * 500, "format": "wav"}},
                {"type": "file", "file": {"file_id": "file_1"}},
            ),
            said({"type": "refusal", "refusal": "No."}),
        ],
        [
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}},
                    {"id": "b", "type": "custom", "custom": {"name": "look", "input": "*"}},
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Done."},
            {"role": "tool", "tool_call_id": "b", "content": "Done."},
        ],
    ],
}
