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


def names_only_the_room(completions: list[str], room: list[int]) -> list[float]:
    """For a prompt that is a string, `completions` has the last turn."""
    return [float(set(re.findall(r"\d+", text)) == {str(right)}) for text, right in zip(completions, room, strict=True)]


def questions(names: list[str]) -> list[dict[str, object]]:
    return [{"prompt": f"Which room is {name} in?", "room": ROOMS[LOGINS[name]]} for name in names]


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/agent",
        steps=6,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(3e-4)),
        data=questions(NAMES[32:]),
        eval_data=questions(NAMES[:32]),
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
