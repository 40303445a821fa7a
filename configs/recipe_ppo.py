"""Stage 3 of scripts/three_stages.sh: PPO against the reward model, with the critic started from it.

Only the reward model is trained against. The held-out replies are also checked against the notes, which shows whether
a higher score means a better answer.
"""

import re

from recipe_sft import HELD_OUT_THINGS, pairs

from jaxrlhf import config

REWARD_MODEL = "runs/recipe/reward/export"


def right_answer(prompts: list[str], completions: list[str]) -> list[float]:
    """A reply is right if it is the note's sentence about the thing in the question, and nothing more."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        note, question = prompt.splitlines()
        [thing] = re.findall(r"the (\w+)", question)
        [fact] = re.findall(rf"The {thing} [^.]*\.", note)
        scores.append(float(completion.strip() == fact))
    return scores


def get_config() -> config.PPO:
    score = config.RewardModel(REWARD_MODEL, name="score")
    held_out = pairs(200, "held out", HELD_OUT_THINGS)
    return config.PPO(
        run_dir="runs/recipe/ppo",
        steps=20,
        actor=config.Model(
            "runs/recipe/sft/export", optimizer=config.Optimizer(2e-5, schedule="linear", warmup_steps=2)
        ),
        critic=config.Critic(REWARD_MODEL, optimizer=config.Optimizer(1e-5)),
        rewards=[score],
        data=[config.Source(pairs(320, "ppo"))],  # Each pair loses its replies, and the actor writes its own.
        eval_data=[config.Source(held_out, rewards=[score, config.RewardFunction(right_answer, weight=0)])],
        rollout=config.Rollout(prompts_per_step=16, max_prompt_tokens=64, max_new_tokens=16),
    )
