"""Run by check-agents: CLIENTS_FOLDER [REAL_MODEL]. The clients get the settings that docs/agents.md gives."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from saguaro.config import Settings
from tests import tiny
from tests.chat import templates
from tests.server.conftest import serving

RESULT, KEY, CONTEXT = "14:37", "sesame", 200_000
# For each tool that a client may offer, arguments that make it give the result.
CALLS = {
    "high_tide": {"port": "Oslo"},
    "exec_command": {"cmd": "cat tide.txt"},
    "Bash": {"command": "cat tide.txt"},
}
CODEX = """
model = "tiny"
model_provider = "saguaro"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.saguaro]
name = "Saguaro"
base_url = "{url}/v1"
env_key = "SAGUARO_API_KEY"
"""


def script(parts, sequences):
    """The model calls a tool that it is offered, and repeats the result once the prompt has it."""
    tokenizer, replies, add = parts.input_processor.tokenizer, {}, parts.engine.add

    def scripted_add(sequence):
        prompt = tokenizer.decode(sequence.prompt)
        name = next((name for name in CALLS if f'"name": "{name}"' in prompt), None)
        if RESULT in prompt:
            text = f"High tide is at {RESULT}."
        elif name:
            call = json.dumps({"name": name, "arguments": CALLS[name]})
            text = f"<think>\nI need a tool.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
        else:
            text = "Hello."
        replies[sequence.sampler] = [*sequence.prompt, *tokenizer.encode(text, special_tokens=False), tiny.EOS]
        sequences.append(sequence)
        add(sequence)

    def decide(backend, logits, sites, drafted):
        return [replies[sites.samplers[owner]][sites.position(row)] for row, owner in enumerate(sites.owners)]

    parts.engine.add, parts.engine.verifier.coupling.decide = scripted_add, decide


def environment(url, home):
    (home / "tide.txt").write_text(RESULT)
    (home / "config.toml").write_text(CODEX.format(url=url, context=CONTEXT))
    models = ("ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")))
    return dict.fromkeys(models, "tiny") | {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "RESULT": RESULT,
        "CODEX_HOME": str(home),
        "SAGUARO_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }


def run(command, url, *expected):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        options = {"cwd": home, "env": environment(url, Path(home)), "stdin": subprocess.DEVNULL, "timeout": 900}
        done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0 and all(words in done.stdout for words in expected), done.stdout + done.stderr
    return done.stdout.strip()


def main(folder, real_model=None):
    clients, question = Path(folder), "When is high tide? See tide.txt."
    library = [clients / "bin/python", Path(__file__).with_name("agent_libraries.py")]
    programs = clients / "node_modules/.bin"
    commands = {
        "openai-agents": [*library, "openai-agents"],
        "pydantic-ai": [*library, "pydantic-ai"],
        "Codex": [programs / "codex", "exec", "--skip-git-repo-check", question],
        "Claude Code": [programs / "claude", "--print", question, "--allowedTools", "Bash(cat tide.txt)"],
    }
    with tempfile.TemporaryDirectory() as model:
        tiny.save(tiny.random_model(max_position_embeddings=CONTEXT), Path(model))
        with serving(Settings(model, chat_template=templates.HERMES, max_model_len=CONTEXT), api_key=KEY) as served:
            script(served.parts, sequences := [])
            for name, command in commands.items():
                run(command, served.url, f"High tide is at {RESULT}.")
                last = sequences[-1]
                print(f"{name}: passed; {last.cached} of its last prompt's {len(last.prompt)} tokens were cached")
            run([*library, "litellm"], served.url, "openai overflow", "anthropic overflow")
            print("litellm: passed")
    if real_model:
        with serving(Settings(real_model, "ngram", quantization="int8", max_model_len=4096), api_key=KEY) as served:
            print(f"{real_model}:", run(commands["openai-agents"], served.url, "called with Oslo", ":37"))


if __name__ == "__main__":
    main(*sys.argv[1:])
