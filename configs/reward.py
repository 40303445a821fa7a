"""A reward model from chosen and rejected responses. Its export serves as PPO's reward, and can start its critic."""

from jaxrlhf import config


def get_config() -> config.RewardTraining:
    return config.RewardTraining(
        run_dir="runs/reward",
        # Any decoder, such as runs/sft/export. It gets a new scalar head.
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            optimizer=config.Optimizer(learning_rate=5e-5, schedule="linear"),
        ),
        # Rows with `chosen` and `rejected`, as strings, message lists or Human:/Assistant: transcripts.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base")],
        epochs=1,  # Reward models tend to overfit after one pass.
        batch_size=16,
        max_tokens=512,  # Longer pairs are dropped and counted.
        eval_fraction=0.1,  # Split by prompt, so that no prompt is on both sides.
        center_coef=0.0,  # About 0.01 keeps the scores around 0.
    )
