"""What runs of earlier releases did, where their records do not say it. Today's defaults have no part in that."""

import copy
from typing import Any

from jaxrlhf.storage.recorded_settings import Plain, parts_of

_ONLINE = {
    "eval_fraction": 0.0,
    "policy_loss": "ppo",
    "sapo_tau_positive": 1.0,
    "sapo_tau_negative": 1.05,
    "importance_cap": 2.0,
    "importance_floor": 0.5,
    "truncation_correction": False,
    "mask_unfinished": False,
}
_MODEL = {"balance_coef": 0.0, "freeze_router": False}
# What a run did before each setting existed. Those that were None, or that a resume may change, need no entry.
_BEFORE_THE_SETTING: dict[str, Plain] = {
    "PPO": _ONLINE | {"credit_turns": False},
    "GRPO": _ONLINE,
    "DPO": {"simpo_margin": 0.5},
    "Optimizer": {"algorithm": "adamw"},
    "Model": _MODEL,
    "Critic": _MODEL,
    "LoRA": {"train_embeddings": False, "experts": False},
    "KL": {"unbiased": False},
    "Source": {"train_on": "all", "continue_final_message": False},
    "RewardModel": {"text_pair": False, "truncate": "start"},
    "Rollout": {
        "stop": [],
        "extra_prompts": 0,
        "replay_routing": False,
        "tools": [],
        "max_turns": 8,
        "max_result_tokens": 512,
        "judge_cut_turns": False,
    },
}
# What earlier releases did by default, for settings that are now left open, as None.
_FORMER_DEFAULTS: dict[str, Plain] = {
    "PPO": {"credit_turns": False},
    "Optimizer": {"learning_rate": 1e-5},
    "DPO": {"beta": 0.1},
    "KTO": {"desirable_weight": 1.0, "undesirable_weight": 1.0},
    "LoRA": {"train_embeddings": False},
    "RewardModel": {"text_pair": False, "truncate": "start"},
    "Rollout": {"judge_cut_turns": False},
}


def completed_lora(fields: Plain) -> Plain:
    """Completes the `LoRA` fields that a record keeps for exports."""
    return _BEFORE_THE_SETTING["LoRA"] | fields


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """The record as this version would have written it for the same run."""
    settings = copy.deepcopy(record["config"])
    has_given = "given" in record
    given: Plain = dict(record.get("given", {}))
    for prefix, part in parts_of(settings):
        added = {name: value for name, value in _BEFORE_THE_SETTING.get(part["type"], {}).items() if name not in part}
        part |= added
        if part["type"] == "LoRA" and "experts" in added:  # Its config did not name it, which today reads as True.
            given[prefix + "experts"] = True
        for name, default in _FORMER_DEFAULTS.get(part["type"], {}).items():
            if name in added or (not has_given and part[name] == default):
                given[prefix + name] = None
    if "rollout" in settings and not has_given:
        given |= _settle_online(settings, record.get("stop_ids"))
    return record | {"config": settings, "given": given}


def _settle_online(settings: Plain, stop_ids: list[int] | None) -> Plain:
    """Writes in the values that 0.1.0 and 0.2.0 chose, and gives what the config said in their places."""
    rollout = settings["rollout"]
    kl = settings["kl"]
    given: Plain = {}
    if not settings["truncation_correction"]:
        given["truncation_correction"] = None
    if settings.get("importance_correction") is None:
        is_off_policy = rollout["engine"]["type"] == "VLLM" or rollout["extra_prompts"] > 0
        settings["importance_correction"] = is_off_policy or bool(settings.get("importance_mask"))
        given["importance_correction"] = None
    if kl["placement"] is None:
        kl["placement"] = "reward" if settings["type"] == "PPO" else "loss"
        given["kl.placement"] = None
    if kl["estimator"] is None:
        kl["estimator"] = "k1" if kl["placement"] == "reward" else "k3"
        given["kl.estimator"] = None
    if settings["type"] == "Distill" and rollout["stop_token_ids"] is None:  # The teacher's were not among them.
        rollout["stop_token_ids"] = stop_ids
        given["rollout.stop_token_ids"] = None
    if settings["steps"] == 100 and settings.get("epochs"):  # It was the default, so `epochs` decided.
        settings["steps"] = None
        given["steps"] = 100
    return given
