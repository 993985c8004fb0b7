"""Run by check-agents, in the libraries' own environment: LIBRARY, with the server in OPENAI_BASE_URL."""

import os
import sys

MODEL = "tiny"
QUESTION = "When is high tide in Oslo? Use the tool."


def high_tide(port: str) -> str:
    """Gives the time of the next high tide in a port."""
    print(f"called with {port}")
    return os.environ["RESULT"]


def with_openai_agents():
    from agents import Agent, ModelSettings, Runner, function_tool

    settings = ModelSettings(temperature=0, max_tokens=1000)
    agent = Agent(name="Harbour", model=MODEL, tools=[function_tool(high_tide)], model_settings=settings)
    print(Runner.run_sync(agent, QUESTION).final_output)


def with_pydantic_ai():
    from pydantic_ai import Agent

    print(Agent(f"openai:{MODEL}", tools=[high_tide]).run_sync(QUESTION).output)


def with_litellm():
    import litellm

    url = os.environ["OPENAI_BASE_URL"]
    for provider, base in (("openai", url), ("anthropic", url.removesuffix("/v1"))):
        try:
            messages = [{"role": "user", "content": "x" * 300_000}]
            litellm.completion(f"{provider}/{MODEL}", messages, api_base=base, api_key="sesame")
        except litellm.ContextWindowExceededError:
            print(f"{provider} overflow")


if __name__ == "__main__":
    {"openai-agents": with_openai_agents, "pydantic-ai": with_pydantic_ai, "litellm": with_litellm}[sys.argv[1]]()
