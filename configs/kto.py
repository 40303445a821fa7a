"""KTO: learns from completions that each got a thumb up or down, with no pairs, reward model or sampling."""

from jaxrlhf import config


def get_config() -> config.KTO:
    return config.KTO(
        run_dir="runs/kto",
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            lora=config.LoRA(rank=16, alpha=32),
            optimizer=config.Optimizer(learning_rate=2e-5, schedule="cosine", warmup_steps=10),
        ),
        # Rows are {"prompt": ..., "completion": ..., "label": true}. A pair, as here, gives one good and one bad row.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base")],
        batch_size=32,
        max_tokens=512,
        eval_fraction=0.05,
    )
