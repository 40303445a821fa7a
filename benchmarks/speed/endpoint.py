"""The time of a GRPO step whose agent calls the endpoint, against the same task with built-in tools.

Both runs are the agent quick start, without evaluation. The agent makes a new client for each episode, with no tuning.
The weights hardly move, so that both sample the same. The first step is left out.
"""

import argparse
import dataclasses
import json
import ssl
import time
from pathlib import Path

import numpy as np
import openai
import transformers

import jaxrlhf
from benchmarks.common import Figures, read_rows
from jaxrlhf import config
from jaxrlhf.config.loading import load_config

STAGE = load_config("agent")
STEPS = 4
CLIENTS = 40
PHASES = ("step", "generate", "actor")


def look_up(name: str):  # A return type would be in the built-in schema, and OpenAI's API has no place for it.
    """Gives a person's room.

    Args:
        name: The person's name.
    """
    return STAGE.rollout.tools[0](name)


TOOLS = [transformers.utils.get_json_schema(look_up)]


async def agent(base_url: str, api_key: str, model: str, prompt: list) -> None:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(STAGE.rollout.max_turns):
            reply = await client.chat.completions.create(model=model, messages=prompt, tools=TOOLS)
            message = reply.choices[0].message
            if not message.tool_calls:
                return
            prompt.append(message)
            for call in message.tool_calls:
                try:
                    result = look_up(**json.loads(call.function.arguments))
                except Exception as error:
                    result = f"Error: look_up raised {type(error).__name__}: {error}"
                prompt.append({"role": "tool", "tool_call_id": call.id, "content": result})


def client_seconds(tls: ssl.SSLContext | None) -> float:
    """The mean CPU time to make a client, which reads the system's certificates unless it is given them."""
    started = time.process_time()
    for _ in range(CLIENTS):
        http_client = openai.DefaultAsyncHttpxClient(verify=tls) if tls else None
        openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http_client)
    return (time.process_time() - started) / CLIENTS


def measure(case: str, options: argparse.Namespace, folder: Path) -> Figures:
    rollouts = {
        "built_in": dataclasses.replace(STAGE.rollout, tools=[look_up]),
        "endpoint": dataclasses.replace(STAGE.rollout, tools=(), agent=agent),
    }
    actor = dataclasses.replace(STAGE.actor, optimizer=config.Optimizer(1e-12))
    stage = dataclasses.replace(STAGE, actor=actor, steps=STEPS, eval_data=())
    figures: Figures = {"client": client_seconds(None), "shared_tls": client_seconds(ssl.create_default_context())}
    sampled = []
    for name, rollout in rollouts.items():
        run_dir = folder / name
        jaxrlhf.run(dataclasses.replace(stage, run_dir=str(run_dir), rollout=rollout))
        lines = jaxrlhf.read_metrics(run_dir)[1:]
        figures[name] = {phase: np.mean([line[f"time/{phase}"] for line in lines]) for phase in PHASES}
        files = sorted(run_dir.glob("rollouts/*.jsonl"))
        sampled.append([row["completion_ids"] for file in files for row in read_rows(file)])
    return figures | {"same_tokens": sampled[0] == sampled[1]}
