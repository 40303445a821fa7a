"""PPO for InternLM2-1.8B on a v5e-16 slice, with 1,024 prompt and 1,024 completion tokens and a pretraining loss.

Compiled for that slice but never run, so the learning rates are a starting point. Check any change before renting:
`jaxrlhf plan --config ppo_internlm2 --topology v5e-16`. docs/how-to/launcher.md tells how to start it.
"""

from jaxrlhf import config

ACTOR = "internlm/internlm2-chat-1_8b"
REWARD_MODEL = "internlm/internlm2-1_8b-reward"


def get_config() -> config.PPO:
    return config.PPO(
        run_dir="gs://YOUR_BUCKET/ppo_internlm2",  # All hosts must reach it.
        steps=400,
        actor=config.Model(ACTOR, optimizer=config.Optimizer(1e-6, warmup_steps=10)),
        critic=config.Critic(REWARD_MODEL, optimizer=config.Optimizer(5e-6)),
        critic_warmup_steps=20,
        rewards=[config.RewardModel(REWARD_MODEL)],
        data=[
            config.Source("Anthropic/hh-rlhf", data_dir="helpful-base"),
            config.Source("Anthropic/hh-rlhf", data_dir="harmless-base"),
        ],
        rollout=config.Rollout(prompts_per_step=256, max_prompt_tokens=1024, max_new_tokens=1024),
        pretrain=config.Pretrain(
            [config.Source("stanfordnlp/imdb", split="unsupervised")], batch_size=128, max_tokens=1024
        ),
        kl=config.KL(coef=0.02),
        normalize_rewards=True,
        reward_clip=5,
        unfinished_penalty=1,
        microbatch_tokens=4096,  # For each chip. Lower it to save memory.
        checkpoint=config.Checkpoint(every=10),  # A spot slice can vanish without a warning.
    )
