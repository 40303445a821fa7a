"""An agent with a tool and an environment: it may use a calculator, and is told when its answer is wrong.

jaxrlhf preview --config examples/agent.py
jaxrlhf train --config examples/agent.py
"""

import random
import re

from jaxrlhf import Step, config


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


class Examiner:
    """One is made for each episode. It gets every turn that calls no tool."""

    def reset(self, product: int) -> None:
        """`product` is a column of the data."""
        self.product = product

    def step(self, message: dict[str, str]) -> Step:
        if re.findall(r"\d+", message["content"].replace(",", ""))[-1:] == [str(self.product)]:
            return Step(None, reward=1.0, done=True)
        return Step("That is wrong. Try again.", reward=-0.1)


def questions(count: int, seed: int) -> list[dict[str, object]]:
    draw = random.Random(seed).randrange
    factors = [(draw(100, 1000), draw(100, 1000)) for _ in range(count)]
    return [{"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "product": a * b} for a, b in factors]


def get_config() -> config.GRPO:
    return config.GRPO(
        run_dir="runs/calculator",
        steps=10,
        # The model's chat template must know tools.
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(2e-5)),
        data=questions(200, seed=0),
        eval_data=questions(16, seed=1),
        # There are no `rewards`, as the environment gives them.
        rollout=config.Rollout(
            prompts_per_step=3,
            samples_per_prompt=8,
            tools=[multiply],
            environment=Examiner,
            max_new_tokens=40,  # For each turn.
            max_turns=4,
            max_episode_tokens=200,  # With the tool's results and the examiner's turns.
        ),
        kl=config.KL(0.0),
    )
