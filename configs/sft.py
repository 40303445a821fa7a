"""Supervised fine-tuning of a base model on conversations. The loss is on the assistant's turns only."""

from jaxrlhf import config


def get_config() -> config.SFT:
    return config.SFT(
        run_dir="runs/sft",
        # A base model has no chat template, so it gets a plain one, which is exported with it.
        # Add lora=config.LoRA(16) to train adapters, and quantize="nf4" to hold the base in 4 bits.
        model=config.Model(
            "HuggingFaceTB/SmolLM2-135M",
            optimizer=config.Optimizer(learning_rate=1e-4, schedule="cosine", warmup_steps=10),
        ),
        # A Hub name or your own file. Of a pair, the chosen side is used. `jaxrlhf preview` shows what is trained on.
        data=[config.Source("Anthropic/hh-rlhf", data_dir="helpful-base")],
        epochs=1,  # Or set `steps`.
        batch_size=32,
        max_tokens=512,  # Longer conversations are dropped and counted.
        eval_fraction=0.02,
        eval_every=200,
    )
