"""What other RLHF tools call our settings, so that such a name gets ours and not the nearest spelling."""

_BOTH = {
    "learning_rate": "{model}.optimizer.learning_rate",
    "lr": "{model}.optimizer.learning_rate",
    "lr_scheduler_type": "{model}.optimizer.schedule",
    "warmup_steps": "{model}.optimizer.warmup_steps",
    "weight_decay": "{model}.optimizer.weight_decay",
    "max_grad_norm": "{model}.optimizer.max_grad_norm",
    "peft_config": "{model}.lora",
    "gradient_checkpointing": "{model}.remat",
    "bf16": "{model}.dtype",
    "model_name_or_path": "{model}.path",
    "output_dir": "run_dir",
    "train_dataset": "data",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "gradient_accumulation_steps": "microbatch_tokens",
}
_ONLINE = {
    "model": "actor",
    "reward_funcs": "rewards",
    "beta": "kl.coef",
    "kl_coef": "kl.coef",
    "num_generations": "rollout.samples_per_prompt",
    "n_samples_per_prompt": "rollout.samples_per_prompt",
    "batch_size": "rollout.prompts_per_step",
    "per_device_train_batch_size": "rollout.prompts_per_step",
    "max_completion_length": "rollout.max_new_tokens",
    "max_prompt_length": "rollout.max_prompt_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "tools": "rollout.tools",
    "use_vllm": "rollout.engine",
    "num_iterations": "update_epochs",
    "num_ppo_epochs": "update_epochs",
    "num_mini_batches": "minibatches",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "loss_type": "loss_average",
    "scale_rewards": "advantage",
    "importance_sampling_level": "ratio",
    "mask_truncated_completions": "mask_unfinished",
    "missing_eos_penalty": "unfinished_penalty",
}
_OFFLINE = {"per_device_train_batch_size": "batch_size", "max_length": "max_tokens", "loss_type": "loss"}


def our_name(name: str, fields: set[str]) -> str | None:
    """The path from a config class with these fields, if it has that setting."""
    is_offline = "model" in fields
    paths = _BOTH | (_OFFLINE if is_offline else _ONLINE)
    if name not in paths:
        return None
    parts = paths[name].format(model="model" if is_offline else "actor").split(".")
    for start, part in enumerate(parts):
        if part in fields:
            return ".".join(parts[start:])
    return None
