"""Tools, skills and facts for tests of the start-up cost, and reading what a prompt declares."""

from itertools import count, product

from support import messages
from support.prompts import entries

_VERBS = ("create", "delete", "list", "update", "export", "archive", "merge", "search", "approve", "restore")
_THINGS = ("invoice", "customer", "ticket", "branch", "calendar", "dashboard", "parcel", "recipe", "playlist", "sensor")
_ids = count()


def mcp_tool(name, description="Does one thing.", words=60, **fields):
    properties = {"id": {"type": "string", "description": "Which one, as given earlier. " * (words // 7)}}
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties},
        **fields,
    }


def many_tools(number=100, words=60):
    """`create_invoice`, `create_customer` and so on; past a hundred, with a number."""
    tools = []
    for round, verb, thing in product(range(number // 100 + 1), _VERBS, _THINGS):
        description = f"{verb.title()} the {thing} with that id. It takes effect at once."
        tools.append(mcp_tool(f"{verb}_{thing}{round or ''}", description, words, server=f"{thing}s"))
    return tools[:number]


def many_skills(number=40):
    pairs = list(product(_VERBS, _THINGS))[:number]
    return [
        {
            "name": f"{verb}-{thing}-guide",
            "description": f"How to {verb} a {thing} properly. " + "Use it whenever the house rules apply. " * 4,
            "body": messages.prose(f"{verb}-{thing}-body", 150),
        }
        for verb, thing in pairs
    ]


def many_facts(number=300):
    return [f"The user's locker number {n} holds the box marked zq{n}x." for n in range(number)]


def listed(kind, entries):
    return messages.directive(kind, entries)


def load(session, format="openai-chat", **arguments):
    """The model calls the load tool, and the host publishes the answer."""
    reply = session.ask("load", **arguments)
    messages.extend(
        session, messages.step(f"load{next(_ids)}", "keepline_load_tools", arguments, reply["text"], format)
    )
    return reply


def callable_tools(request):
    """The names whose definitions the model sees, in any format."""
    names = [
        tool.get("function", tool).get("name") for tool in request.get("tools", []) if not tool.get("defer_loading")
    ]
    for entry in entries(request):
        names += [tool["name"] for tool in entry["tools"]] if entry.get("type") == "additional_tools" else []
        for block in entry["content"] if isinstance(entry.get("content"), list) else []:
            inside = block["content"] if isinstance(block.get("content"), list) else []
            names += [each["tool_name"] for each in inside if each["type"] == "tool_reference"]
    return names


def own_tools(request):
    return [name for name in callable_tools(request) if not name.startswith("keepline_")]


def extends(later, earlier):
    return later[: len(earlier)] == earlier
