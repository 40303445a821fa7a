"""Chat PPO with two sources of prompts and a pretraining loss. Train the reward model first: `--config reward`.

Not run at this size: the settings are a starting point.
"""

from jaxrlhf import config

REWARD_MODEL = "runs/reward/export"


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="runs/ppo_chat",
        steps=500,
        actor=config.Model("HuggingFaceTB/SmolLM2-135M-Instruct", optimizer=config.Optimizer(3e-6, warmup_steps=10)),
        critic=config.Critic(REWARD_MODEL, optimizer=config.Optimizer(1e-5)),
        critic_warmup_steps=10,  # The actor waits until the values mean something.
        rewards=[config.RewardModel(REWARD_MODEL)],
        # Each batch has three prompts of the first source to one of the second. A final assistant turn is left off.
        data=[
            config.Source("Anthropic/hh-rlhf", data_dir="helpful-base", weight=3),
            # With a reward model that was trained to heed it, `reward_prompt` sets this source's standard.
            config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", system_prompt="Be helpful, and do no harm."),
        ],
        eval_data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base", split="test[:256]")],
        eval_every=50,
        checkpoint=config.Checkpoint(every=50, keep_best=True),
        rollout=config.Rollout(prompts_per_step=64, max_prompt_tokens=384, max_new_tokens=128),
        # A language-model loss on plain text, so that the actor keeps what it knew.
        pretrain=config.Pretrain([config.Source("stanfordnlp/imdb", split="unsupervised")], weight=0.1, batch_size=8),
        kl=config.KL(coef=0.05, target=6),  # The coefficient adapts to hold KL at 6 nats per completion.
        normalize_rewards=True,
        reward_clip=5,
        unfinished_penalty=1,
        minibatches=2,
    )
