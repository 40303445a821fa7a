"""Direct preference optimisation: learns from chosen and rejected responses, with no reward model and no sampling."""

from jaxrlhf import config


def get_config() -> config.DPO:
    return config.DPO(
        run_dir="runs/dpo",
        # With LoRA, the reference is the model's own frozen base, and takes no memory of its own.
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            lora=config.LoRA(rank=16, alpha=32),
            optimizer=config.Optimizer(learning_rate=2e-5, schedule="cosine", warmup_steps=10),
        ),
        data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base")],
        beta=0.1,  # Higher keeps the model closer to the reference.
        loss="dpo",  # Or "ipo", "simpo" or "orpo".
        epochs=1,
        batch_size=16,
        max_tokens=512,
        eval_fraction=0.05,
    )
