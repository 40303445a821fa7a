"""A mix of tasks: one small model learns three at once, each with its own reward, tools and limits.

`words` is checked by a function, `rooms` is agent.py's task, and `reviews` is scored by a sentiment classifier. The
held-out rows have words, people and subjects that training never shows.
"""

import re
from dataclasses import replace

from agent import look_up, names_only_the_room, question

from jaxrlhf import config

NAMES = (  # noqa: SIM905
    "Adam Beth Carl Diana Eric Grace Harry Iris Jack Kate Leo Mary Nick Olga Paul Rita Sam Tina Victor Wendy Zoe Bob "
    "Emma Joe Alice Ben Clara David Eva Frank Greg Helen Ian Julia Kevin Lucy Mark Nina Oscar Peter Rose Simon Tom Vera"
).split()
SUBJECTS = (  # noqa: SIM905
    "album beach book breakfast camera concert course dessert ending film flight game guide hotel keyboard laptop "
    "lecture museum novel phone pizza play plot printer room sequel service soup speech tour trip view app bakery bike "
    "cake chair coffee cruise dinner festival garden haircut jacket lunch menu opera party poem salad show song story"
).split()


def last_word(completions: list[str], answer: list[str], others: list[list[str]]) -> list[float]:
    """It is given only the rows of `words`, so the other sources need not have these columns."""
    said = [set(re.findall(r"[a-z]+", completion.lower())) for completion in completions]
    rows = zip(said, answer, others, strict=True)
    return [float(right in words and words.isdisjoint(wrong)) for words, right, wrong in rows]


def review(subject: str) -> dict[str, str]:
    return {"prompt": f"Finish this review in a few words: The {subject} was"}


def get_config() -> config.GRPO:
    words = config.Source(
        "data/last_word.jsonl", label="words", system_prompt="Be brief.", rewards=[last_word], max_new_tokens=10
    )
    rooms = config.Source(
        [question(name) for name in NAMES[24:]],
        label="rooms",
        rewards=[config.RewardFunction(names_only_the_room, name="right_room")],
        tools=[look_up],
        max_new_tokens=28,
        max_turns=3,
        max_episode_tokens=160,
    )
    reviews = config.Source(
        [review(subject) for subject in SUBJECTS[32:]],
        label="reviews",
        system_prompt="Be brief.",
        rewards=[config.RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")],
        max_new_tokens=16,
    )
    return config.GRPO(
        run_dir="runs/mix",
        steps=8,
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(), optimizer=config.Optimizer(4e-5)),
        data=[words, rooms, reviews],
        # The same tasks, on other rows.
        eval_data=[
            replace(words, path="data/last_word_held_out.jsonl"),
            replace(rooms, path=[question(name) for name in NAMES[:24]]),
            replace(reviews, path=[review(subject) for subject in SUBJECTS[:32]]),
        ],
        eval_samples=2,
        pass_threshold=0.5,  # For pass@k: a review passes if it is more likely positive than not.
        # On a CPU an empty slot costs as much as a busy one, and soon only the 16 episodes of `rooms` are left.
        rollout=config.Rollout(prompts_per_step=6, samples_per_prompt=8, engine=config.JaxSampler(slots=16)),
        kl=config.KL(0.0),
    )
