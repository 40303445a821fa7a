"""An agent that is written with OpenAI's Agents SDK learns the task of agent.py. It needs `pip install openai-agents`.

The SDK runs the loop and the tool. The run sees only its requests, and the reward that `find_room` gives.
"""

import logging
import re
import ssl

import agents
import openai
from agent import NAMES, look_up, question

from jaxrlhf import config

LOOK_UP = agents.function_tool(look_up)
NO_TRACING = agents.RunConfig(tracing_disabled=True)  # Or the SDK uploads each episode to OpenAI.
TLS = ssl.create_default_context()  # Or each client reads the system's certificates anew.
logging.getLogger("openai.agents").setLevel(logging.CRITICAL)  # It would log each reply that is cut off.


async def find_room(base_url: str, api_key: str, model: str, prompt: list[dict[str, str]], room: int) -> float:
    connections = openai.DefaultAsyncHttpxClient(verify=TLS)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections) as client:
        clerk = agents.Agent("Clerk", model=agents.OpenAIResponsesModel(model, client), tools=[LOOK_UP])
        try:
            result = await agents.Runner.run(clerk, prompt, max_turns=3, run_config=NO_TRACING)
        except (agents.ModelBehaviorError, agents.MaxTurnsExceeded):  # Such as a cut reply. It must cost reward.
            return 0.0
    return float(set(re.findall(r"\d+", result.final_output)) == {str(room)})


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/sdk_agent",
        steps=8,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(2e-5)),
        data=[question(name) for name in NAMES[32:]],
        eval_data=[question(name) for name in NAMES[:32]],
        eval_samples=2,
        rollout=config.Rollout(
            prompts_per_step=3,
            samples_per_prompt=8,
            agent=find_room,
            max_prompt_tokens=224,
            max_new_tokens=32,
            max_turns=3,
            max_episode_tokens=176,
        ),
        kl=config.KL(0.0),
    )
