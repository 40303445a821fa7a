"""The agent quick start: a small model learns to look something up in two steps, and to answer with what it found.

The answers are only in the tool, and the held-out questions are about people whom training never shows.
"""

import random
import re

from jaxrlhf import config

STEMS = ["Al", "Bel", "Cor", "Dar", "El", "Fen", "Gal", "Hal", "Is", "Jor", "Kal", "Lor", "Mar", "Nor", "Or", "Per"]
NAMES = [stem + ending for stem in STEMS for ending in ("a", "an", "en", "ia", "in", "is", "o", "on")]
random.Random(0).shuffle(NAMES)


def record(name: str) -> tuple[str, int]:
    """A person's manager and room."""
    drawn = random.Random(name)
    return drawn.choice([other for other in NAMES if other != name]), drawn.randrange(100, 1000)


def look_up(name: str) -> str:
    """Gives a person's room and manager.

    Args:
        name: The person's name.
    """
    if name not in NAMES:
        raise ValueError(f"nobody is called {name}")
    manager, room = record(name)
    return f"{name}: room {room}, manager {manager}"


def names_only_the_room(completions: list[str], room: list[int]) -> list[float]:
    """For a prompt that is a string, `completions` has the last turn."""
    return [float(set(re.findall(r"\d+", text)) == {str(right)}) for text, right in zip(completions, room, strict=True)]


def questions(names: list[str]) -> list[dict[str, object]]:
    return [{"prompt": f"Which room is {name}'s manager in?", "room": record(record(name)[0])[1]} for name in names]


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/agent",
        steps=10,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(3e-4)),
        data=questions(NAMES[32:]),
        eval_data=questions(NAMES[:32]),
        rewards=[names_only_the_room],
        rollout=config.Rollout(
            prompts_per_step=4,
            samples_per_prompt=8,
            max_new_tokens=32,
            tools=[look_up],
            max_turns=3,
            max_episode_tokens=160,
        ),
        kl=config.KL(0.0),
    )
