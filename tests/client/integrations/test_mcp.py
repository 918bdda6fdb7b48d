import os
import re
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from support.long_run import ERROR, nothing_listening

pytestmark = pytest.mark.anyio


def server(url, name):
    arguments = ["-m", "keepline.cli", "mcp", "--agent", "agent", "--session", name, "--url", url]
    return Client(
        stdio_client(
            StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)), errlog=sys.__stderr__
        )
    )


@pytest.mark.slow
async def test_search_and_expand(stack, client, session, name):
    long = "\n".join(f"line {n}" for n in range(1500))
    for text in (ERROR, long):
        await session.publish({"role": "user", "content": text})
    await client.session("agent", f"{name}-other").publish({"role": "user", "content": "another's secret"})
    async with server(stack.url, name) as mcp:

        async def call(tool, **arguments):
            result = await mcp.call_tool(tool, arguments)
            return result.content[0].text, result.is_error

        tools = (await mcp.list_tools()).tools
        assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [
            ("keepline_expand", True),
            ("keepline_search", True),
        ]
        assert (await call("keepline_search", query="7f3a91"))[0].startswith("ref 1")
        assert await call("keepline_expand", ref="1") == (ERROR, False)

        whole, cursor = "", None
        while more := re.search(
            r'\n\[keepline: more.*cursor "(.+)"\]$', page := (await call("keepline_expand", ref="2", cursor=cursor))[0]
        ):
            whole, cursor = whole + page[: more.start()], more[1]
        assert cursor
        assert whole + page == long

        assert await call("keepline_search", query="secret", session=f"{name}-other") == ("No match.", False)
        for tool, arguments, cause in [
            ("keepline_expand", {"ref": "99"}, "does not exist"),
            ("keepline_expand", {}, "`ref` is required"),
            ("keepline_forget", {}, "is not one of"),
        ]:
            text, failed = await call(tool, **arguments)
            assert failed
            assert cause in text


@pytest.mark.slow
async def test_it_starts_without_keepline_and_says_so_when_called(name):
    with nothing_listening() as url:
        async with server(url, name) as mcp:
            result = await mcp.call_tool("keepline_expand", {"ref": "1"})
    assert result.is_error
    assert "cannot connect to NATS" in result.content[0].text


def without(package, program):
    hidden = f"import sys; sys.modules[{package!r}] = None; {program}"
    return subprocess.run([sys.executable, "-c", hidden], capture_output=True, text=True)


def test_the_command_names_its_missing_extra():
    done = without(
        "mcp", "sys.argv[1:] = 'mcp --agent a --session s'.split(); from keepline.cli.main import main; main()"
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "extra `mcp`" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [("langchain", "langchain", "langchain"), ("agents", "openai_agents", "agents"), ("agent", "hermes", "hermes")],
)
def test_an_integration_names_its_missing_extra(package, module, extra):
    assert f"extra `{extra}`" in without(package, f"import keepline.client.integrations.{module}").stderr
