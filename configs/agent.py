"""The agent quick start: a small model learns to read a tool's error and to try again, in place of giving up.

The rooms are known only to the tool, and the held-out questions are about people whom training never shows.
"""

import random
import re

from jaxrlhf import config

NAMES = (  # noqa: SIM905
    "Adam Alice Anna Ben Beth Carl Clara Dan David Diana Eric Eva Frank Fred Grace Greg Hannah Harry Helen Henry "
    "Ian Iris Jack Jane Jason John Julia Karl Kate Kevin Laura Leo Lisa Lucy Mark Mary Max Mia Nick Nina Noah Olga "
    "Oscar Paul Peter Rita Rose Ruth Ryan Sam Sara Simon Tina Tom Vera Victor Walter Wendy Will Zoe Amy Bob Emma Joe"
).split()
random.Random(0).shuffle(NAMES)
LOGINS = {name: f"{name.lower()}_{random.Random(name).choice('bdkmrst')}" for name in NAMES}
ROOMS = {login: random.Random(login).randrange(100, 1000) for login in LOGINS.values()}


def look_up(name: str) -> str:
    """Gives a person's room.

    Args:
        name: The person's name.
    """
    if name in LOGINS:
        return f"Error: unknown name. Did you mean '{LOGINS[name]}'? Call look_up again."
    return f"Room {ROOMS[name]}"


def names_only_the_room(completions: list[list[dict[str, str]]], room: list[int]) -> list[float]:
    """Each completion is the messages after the prompt. A number inside a tool call is no answer."""
    said = [set(re.findall(r"\d+", messages[-1]["content"])) for messages in completions]
    return [float(numbers == {str(right)}) for numbers, right in zip(said, room, strict=True)]


def question(name: str) -> dict[str, object]:
    return {"prompt": [{"role": "user", "content": f"Which room is {name} in?"}], "room": ROOMS[LOGINS[name]]}


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/agent",
        steps=8,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(2e-5)),
        data=[question(name) for name in NAMES[32:]],
        eval_data=[question(name) for name in NAMES[:32]],
        eval_samples=2,
        rewards=[names_only_the_room],
        rollout=config.Rollout(
            prompts_per_step=3,
            samples_per_prompt=8,
            max_new_tokens=28,
            tools=[look_up],
            max_turns=3,
            max_episode_tokens=160,
        ),
        kl=config.KL(0.0),
    )
