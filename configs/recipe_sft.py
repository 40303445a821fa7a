"""Stage 1 of scripts/three_stages.sh: a base model learns the form of a conversation. Sized for a laptop."""

from jaxrlhf import config


def get_config() -> config.SFT:
    return config.SFT(
        run_dir="runs/recipe/sft",
        steps=40,
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M", optimizer=config.Optimizer(1e-4, schedule="cosine", warmup_steps=4)
        ),
        # The chosen side of each pair. Some of this text is offensive.
        # Only the short rows, so that it runs on a CPU.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", max_long_fraction=1)],
        eval_data=[
            config.Source("Anthropic/hh-rlhf", data_dir="harmless-base", split="test[:500]", max_long_fraction=1)
        ],
        batch_size=16,
        max_tokens=96,
    )
