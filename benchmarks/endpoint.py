"""The time of a GRPO step whose agent calls the endpoint, against the same task with built-in tools.

python benchmarks/endpoint.py [STEPS]

Both runs are the agent quick start, without evaluation. The agent makes a new client for each episode, with no tuning.
The first step of each is left out. The last line says whether both did the same work.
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
from jaxrlhf.config.loading import load_config

STAGE = load_config("agent")
[LOOK_UP] = STAGE.rollout.tools
TOOLS = [transformers.utils.get_json_schema(LOOK_UP)]
DETAILS = ("time/generate", "time/actor", "completion/length", "episode/turns")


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
                    result = LOOK_UP(**json.loads(call.function.arguments))
                except Exception as error:
                    result = f"Error: look_up raised {type(error).__name__}: {error}"
                prompt.append({"role": "tool", "tool_call_id": call.id, "content": result})


def main(steps: str = "4") -> None:
    rollouts = {
        "Built-in tools": STAGE.rollout,
        "The endpoint": dataclasses.replace(STAGE.rollout, tools=(), agent=agent),
    }
    means, sampled = [], []
    for name, rollout in rollouts.items():
        with tempfile.TemporaryDirectory() as scratch:
            jaxrlhf.run(dataclasses.replace(STAGE, run_dir=scratch, rollout=rollout, steps=int(steps), eval_data=()))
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
