"""Runs in Hermes' own environment: reads a job from stdin, plays its turns, and prints the results as the last line."""

import importlib
import json
import os
import sys


def loopback_only(event, arguments):
    # Hermes looks models up on the web when it can.
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError("this test stays on loopback")


def main():
    sys.addaudithook(loopback_only)
    job = json.load(sys.stdin)

    # Hermes moves site-packages to the front of the path, where an older keepline could hide the one on PYTHONPATH.
    importlib.import_module("keepline.client.integrations")

    from run_agent import AIAgent
    from tools.registry import registry

    for tool in job["tools"]:

        def run(arguments, name=tool["name"], **_):
            if name == job.get("dies_in"):
                os._exit(9)
            return job["results"].get(json.dumps([name, arguments], sort_keys=True), f"{name} ran")

        registry.register(name=tool["name"], toolset="billing", schema=tool, handler=run)

    agent = AIAgent(
        **job["agent"],
        api_key="none",
        enabled_toolsets=["billing", "context_engine"],
        max_iterations=300,
        tool_delay=0,
        quiet_mode=True,
        skip_context_files=True,
        skip_memory=True,
    )
    # The stand-in provider does not stream.
    agent._disable_streaming = True
    history, results = None, []
    for turn in job["turns"]:
        result = agent.run_conversation(turn, system_message=job["system"], conversation_history=history)
        history = result["messages"]
        results.append({key: result.get(key) for key in ("final_response", "failed", "error")})
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main()
