"""LoRA settings, from our config or from a PEFT adapter, and back into PEFT's form."""

import dataclasses
import math
import re
from collections.abc import Collection
from typing import Any

from jaxrlhf import config
from jaxrlhf.errors import UserError, suggest
from jaxrlhf.hf.folder import ModelFolder
from jaxrlhf.models import network
from jaxrlhf.models.network import EMBEDDINGS, ROUTED_EXPERTS, Adapters

# PEFT options that change what an adapter computes, beyond the tensors that it stores.
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)
_EXPERT_PARAMETERS = ("down_proj", "gate_up_proj")  # Of `Family.experts_module`. We adapt both or neither.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def linear_modules(folder: ModelFolder) -> dict[str, str]:
    """The linear modules in a layer: our names to Hugging Face's, as in "layers.mlp.up" to "mlp.up_proj"."""
    ours = network.linear_modules(folder.architecture)
    return {name: folder.family.modules[name].partition("{layer}.")[2] for name in ours}


def new_adapters(folder: ModelFolder, lora: config.LoRA) -> Adapters:
    modules = linear_modules(folder)
    chosen: set[str] = set(modules) if lora.targets is None else set()
    for target in lora.targets or ():
        matches = {ours for ours, theirs in modules.items() if f".{theirs}".endswith(f".{target}")}
        if not matches:
            names = dict.fromkeys(theirs.rpartition(".")[2] for theirs in modules.values())
            raise UserError(f"{folder.name} has no linear layer {target!r} for lora.targets. {suggest(target, names)}")
        chosen |= matches
    if lora.experts and folder.architecture.expert_layers:
        chosen |= set(ROUTED_EXPERTS)
    if not chosen:
        raise UserError("lora.targets is empty. Leave it at None for every linear layer.")
    trains_embeddings = bool(lora.train_embeddings)
    saved_whole = EMBEDDINGS if trains_embeddings else ()
    return Adapters(lora.rank, lora.alpha / lora.rank, tuple(sorted(chosen)), saved_whole, trains_embeddings)


def stored_adapters(folder: ModelFolder, tensors: Collection[str], lora: config.LoRA | None) -> Adapters:
    """The settings of the folder's PEFT adapter. `tensors` are the names in the adapter's own file."""
    assert folder.adapter_files
    settings = folder.adapter_files.read_json("adapter_config.json") or {}
    refused = [name for name in _UNSUPPORTED if settings.get(name)]
    if settings.get("peft_type") != "LORA":
        refused.append("peft_type")
    if str(settings.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
        refused.append("init_lora_weights")
    parameters = {name.rpartition(".")[2] for name in settings.get("target_parameters") or ()}
    if parameters and parameters != set(_EXPERT_PARAMETERS):
        refused.append("target_parameters")
    if refused:
        raise UserError(f"{folder.name}: {refused[0]}={settings.get(refused[0])!r} is not supported in an adapter.")
    rank = settings["r"]
    alpha = settings["lora_alpha"]
    candidates = linear_modules(folder) | dict.fromkeys(ROUTED_EXPERTS, folder.family.experts_module)
    modules = tuple(
        ours
        for ours, theirs in sorted(candidates.items())
        if any(name.endswith(f".{theirs}.lora_A.weight") for name in tensors)
    )
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    adapters = Adapters(rank, scale, modules)
    if lora:
        # `experts` is on by default, so it does not contradict an adapter that has none on them.
        compared = dataclasses.replace(lora, train_embeddings=False, experts=lora.experts and adapters.on_experts)
        if new_adapters(folder, compared) != adapters:
            raise UserError(
                f"{folder.name} is an adapter with its own rank ({rank}), alpha ({alpha}) and targets, which differ "
                "from `lora`. Leave `lora` at None to go on training it, or start from a merged export."
            )
    stored = {re.sub(r"\.\d+\.", ".{layer}.", name).rpartition(".")[0] for name in tensors}
    whole = {
        ours for ours, theirs in folder.family.modules.items() if theirs.replace("{base}", folder.family.base) in stored
    }
    trains_embeddings = bool(lora and lora.train_embeddings)
    if trains_embeddings or (folder.architecture.tied_embeddings and "embedding" in whole):
        whole |= set(EMBEDDINGS)
    saved_whole = tuple(sorted(module for module in whole if not module.startswith("head.")))
    return dataclasses.replace(adapters, saved_whole=saved_whole, trains_embeddings=trains_embeddings)


def peft_settings(folder: ModelFolder, adapters: Adapters, is_classifier: bool) -> dict[str, Any]:
    modules = linear_modules(folder)
    whole = list(adapters.saved_whole)
    if is_classifier:
        whole = [name for name in whole if name != "unembedding"]
        whole += [name for name in folder.family.modules if name.startswith("head.")]
    saved = [re.split(r"\}\.", folder.family.modules[name])[-1] for name in whole]
    targets: Any = [modules[name] for name in adapters.modules if name not in ROUTED_EXPERTS]
    if folder.family.is_wrapped:  # Its other towers have modules of the same names.
        targets = rf".*language_model\..*\.({'|'.join(map(re.escape, targets))})"
    optional: dict[str, Any] = {}
    if folder.architecture.tied_embeddings and "unembedding" in whole:
        optional["ensure_weight_tying"] = True
    if adapters.on_experts:
        optional["target_parameters"] = [f"{folder.family.experts_module}.{name}" for name in _EXPERT_PARAMETERS]
    return optional | {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
        "base_model_name_or_path": folder.files.address,
        "revision": folder.files.commit,
        "r": adapters.rank,
        "lora_alpha": adapters.scale * adapters.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "modules_to_save": saved or None,
        "fan_in_fan_out": folder.family.transposed,
    }
