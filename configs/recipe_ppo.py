"""Stage 3 of scripts/three_stages.sh: PPO against the reward model, with the critic started from it."""

from jaxrlhf import config

REWARD_MODEL = "runs/recipe/reward/export"


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="runs/recipe/ppo",
        steps=40,
        actor=config.Model("runs/recipe/sft/export", optimizer=config.Optimizer(2e-5, warmup_steps=2)),
        critic=config.Critic(REWARD_MODEL, optimizer=config.Optimizer(1e-5)),
        rewards=[config.RewardModel(REWARD_MODEL)],
        # Each conversation loses its last response, which the actor writes instead.
        # Only the short rows, so that it runs on a CPU.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", max_long_fraction=1)],
        eval_data=[
            config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", split="test[:500]", max_long_fraction=1)
        ],
        rollout=config.Rollout(prompts_per_step=16, max_prompt_tokens=40, max_new_tokens=40, temperature=0.7),
        kl=config.KL(coef=0.005),  # Small, as this reward model's scores vary by only about 0.15.
    )
