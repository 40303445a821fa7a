"""A job as a jaxrlhf config."""

import dataclasses
from pathlib import Path

from benchmarks.comparison import agent_task
from benchmarks.comparison.job import Job, length_reward
from jaxrlhf import config

_NEVER = 1_000_000


def to_config(job: Job, steps: int) -> config.Stage:
    precision = {"dtype": job.dtype, "attention": job.attention}
    model = config.Model(job.model, optimizer=config.Optimizer(job.rate), **precision)
    common = {
        "run_dir": str(Path(job.folder) / "run"),
        "steps": steps,
        "data": [config.Source(**job.source)],
        "microbatch_tokens": job.microbatch_tokens,
        "checkpoint": config.Checkpoint(_NEVER),
    }
    if job.kind in ("sft", "reward"):
        stage = config.SFT if job.kind == "sft" else config.RewardTraining
        return stage(**common, model=model, batch_size=job.batch_size, max_tokens=job.max_tokens, eval_fraction=0.0)

    reward: config.RewardModel | config.RewardFunction = config.RewardFunction(length_reward)
    if job.reward_model:
        reward = config.RewardModel(job.reward_model, label=job.reward_label, **precision)
    rollout = config.Rollout(
        job.batch_size,
        samples_per_prompt=job.group_size,
        max_prompt_tokens=job.max_tokens,
        max_new_tokens=job.new_tokens,
        temperature=job.temperature,
        stop_token_ids=job.stop_ids,
    )
    if job.workload == "agent":
        limits = {"max_turns": agent_task.MAX_TURNS, "max_episode_tokens": agent_task.EPISODE_TOKENS}
        rollout = dataclasses.replace(rollout, tools=[agent_task.locker_code], **limits)
    common |= {"actor": model, "rewards": [reward], "rollout": rollout, "kl": config.KL(job.kl)}
    if job.kind == "grpo":
        return config.GRPO(**common)
    return config.PPO(**common, critic=config.Critic(optimizer=config.Optimizer(job.critic_rate), **precision))
