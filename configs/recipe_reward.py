"""Stage 2 of scripts/three_stages.sh: the fine-tuned model learns which of two responses people preferred."""

from jaxrlhf import config


def get_config() -> config.RewardTraining:
    return config.RewardTraining(
        run_dir="runs/recipe/reward",
        steps=70,
        model=config.Model(
            "runs/recipe/sft/export", optimizer=config.Optimizer(1e-4, schedule="linear", warmup_steps=4)
        ),
        # Only the short rows, so that it runs on a CPU.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", max_long_fraction=1)],
        eval_data=[
            config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", split="test[:500]", max_long_fraction=1)
        ],
        batch_size=16,
        max_tokens=176,
        center_coef=0.01,  # Keeps scores around 0, which suits the critic that starts from this model.
    )
