"""Stage 2 of scripts/three_stages.sh: the fine-tuned model learns which of two replies is the more helpful."""

from recipe_sft import HELD_OUT_THINGS, pairs

from jaxrlhf import config


def get_config() -> config.RewardTraining:
    return config.RewardTraining(
        run_dir="runs/recipe/reward",
        steps=60,
        model=config.Model(
            "runs/recipe/sft/export", optimizer=config.Optimizer(1e-4, schedule="linear", warmup_steps=4)
        ),
        data=[config.Source(pairs(960, "reward"))],
        eval_data=[config.Source(pairs(200, "held out", HELD_OUT_THINGS))],
        batch_size=16,
        center_coef=0.01,  # Keeps scores around 0, which suits the critic that starts from this model.
    )
