"""Tools, environments and configs for episodes of several turns. Other processes import it too."""

import json
import os
import random
import time

from jaxrlhf import Step

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def add(a: int, b: int = 0) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


class Counter:
    """An environment as TRL has them."""

    made = 0

    def __init__(self):
        type(self).made += 1

    def reset(self, goal, **_):
        self.count, self.goal = 0, goal
        return f" Count to {goal}."

    def increase(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count == self.goal)


class Echo:
    """Answers with a part of each turn, for three turns. With NAP set, it takes a random time up to that."""

    def __init__(self):
        self.turns = 0

    def step(self, message):
        time.sleep(random.SystemRandom().uniform(0, float(os.environ.get("NAP", 0))))
        self.turns, size = self.turns + 1, len(message["content"])
        return Step(message["content"][:3] + "cat " * (size % 4 * 3), size % 3 / 2, done=self.turns == 3)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def environments_turns(environments):
    return [environment.turns for environment in environments]
