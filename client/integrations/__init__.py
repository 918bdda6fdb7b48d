"""keepline inside agent frameworks. The public modules are `langchain`, `openai_agents` and `hermes`."""
