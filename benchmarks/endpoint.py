"""The time of a GRPO step whose agent calls the endpoint, against the same task with built-in tools.

python benchmarks/endpoint.py [STEPS]

Both runs are the agent quick start, without evaluation. The agent makes a new client for each episode, with no tuning.
The weights hardly move, so that both sample the same. The last line says whether they did. The first step is left out.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import openai
import transformers

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.config.loading import load_config

STAGE = load_config("agent")
DETAILS = ("time/generate", "time/actor", "completion/length", "episode/turns")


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


def main(steps: str = "4") -> None:
    rollouts = {
        "Built-in tools": dataclasses.replace(STAGE.rollout, tools=[look_up]),
        "The endpoint": dataclasses.replace(STAGE.rollout, tools=(), agent=agent),
    }
    actor = dataclasses.replace(STAGE.actor, optimizer=config.Optimizer(1e-12))
    stage = dataclasses.replace(STAGE, actor=actor, steps=int(steps), eval_data=())
    means, sampled = [], []
    for name, rollout in rollouts.items():
        with tempfile.TemporaryDirectory() as scratch:
            jaxrlhf.run(dataclasses.replace(stage, run_dir=scratch, rollout=rollout))
            lines = jaxrlhf.read_metrics(scratch)[1:]
            files = sorted(Path(scratch, "rollouts").glob("*.jsonl"))
            sampled.append([json.loads(line)["completion_ids"] for file in files for line in file.open()])
        means.append(np.mean([line["time/step"] for line in lines]))
        details = ", ".join(f"{metric} {np.mean([line[metric] for line in lines]):.2f}" for metric in DETAILS)
        print(f"{name}: {means[-1]:.2f} s a step; {details}")
    print(f"The endpoint's step takes {means[1] / means[0]:.3f} times as long.")
    same = sum(one == other for one, other in zip(*sampled, strict=True))
    print(f"{same} of {len(sampled[0])} episodes have the same tokens in both.")


if __name__ == "__main__":
    main(*sys.argv[1:])
