"""Exports a run's models: at its end, and later from any of its checkpoints."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxrlhf import config
from jaxrlhf.errors import UserError
from jaxrlhf.hf.description import write_description, write_json
from jaxrlhf.hf.export import UnreadWeight, write_model
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.checkpoints import Checkpoints
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import make_mesh
from jaxrlhf.runtime.platform import platform_of
from jaxrlhf.runtime.run_folder import RunFolder, open_folder
from jaxrlhf.stages.stage import Stage

_STEP_FILE = "jaxrlhf.json"


def describe_models(run: RunFolder, stage: Stage) -> dict[str, Any]:
    """Stores all that an export needs beside a checkpoint, and gives the part that goes into the run's record."""
    recipes = {}
    for role, learner in stage.learners.items():
        model, network = learner.model, learner.model.network
        write_description(run.description(role), model.folder, network.head.kind != "language", stage.stop_ids)
        files, lora = model.folder.adapter_files or model.folder.files, model.options.lora
        base = {
            "path": files.address,
            "revision": files.commit,
            "fingerprint": model.inventory.fingerprint(),
            "base": model.folder.files.address if model.options.base else None,
            "lora": lora and dataclasses.asdict(lora),
            "dtype": str(network.compute.dtype),
            "quantize": network.quantize,
            "resize_embeddings": model.options.resize_embeddings,
            "num_layers": network.architecture.num_layers,
        }
        trust = model.options.trust_remote_code
        recipes[role] = {"head": network.head.kind, "trust_remote_code": trust, "base": network.adapters and base}
    return recipes


def exported_step(run: RunFolder) -> int | None:
    file = run.export / _STEP_FILE
    return json.loads(file.read_text())["step"] if file.exists() else None


def export_final(run: RunFolder, model: Pretrained, step: int) -> None:
    """Replaces `export/`. On a disk the old one stays until the new one is whole."""
    draft = run.export if run.is_remote else run.path / ".export.partial"

    def clear() -> None:
        for mark in (_STEP_FILE, "config.json"):  # These go first, so that what a crash leaves does not look whole.
            (draft / mark).unlink(missing_ok=True)
        draft.rmtree(missing_ok=True)

    def publish() -> None:
        write_json(draft / _STEP_FILE, {"step": step})
        if draft != run.export:
            run.export.rmtree(missing_ok=True)
            draft.rename(run.export)

    hosts.on_leader(clear)
    write_model(draft, run.description("actor"), model.folder, model.network, model.weights)
    hosts.on_leader(publish)


def export_checkpoint(
    run_dir: str,
    out: str,
    *,
    step: int | str | None = None,
    role: str = "actor",
    dtype: str = "float32",
    as_adapter: bool = False,
    base_path: str | None = None,
) -> int:
    """`step` is a number, "best", or None for the latest. Gives the step that was exported.

    Weights are read one layer's tensor at a time, so memory holds one output shard and never the model.
    """
    run, target = RunFolder(run_dir), open_folder(out)
    recipe = run.require_record()["models"].get(role)
    if recipe is None:
        raise UserError(f"The run in {run.path} has no {role}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Nothing is overwritten: choose another --out.")
    if not run.checkpoints.exists():
        raise UserError(f"{run.path} has no checkpoint yet.")
    device = jax.local_devices()[0]
    context = Context(make_mesh(config.Mesh(), [device]), platform_of(device), microbatch_tokens=0, device_bytes=0)
    description = str(run.description(role))
    model = _open_base(recipe, description, base_path, context) if recipe["base"] else None
    if model:
        folder, network = model.folder, model.network
    else:  # The checkpoint holds every weight, so the original model is not needed.
        folder = open_model(config.Model(description, trust_remote_code=recipe["trust_remote_code"]))
        compute = Compute(context.mesh, context.platform, jnp.float32)
        network = Network(folder.architecture, Head(recipe["head"]), compute, trained=True)
    with Checkpoints(run.checkpoints) as checkpoints:
        chosen = _choose_step(checkpoints, step, run)

        def read(name: str, layer: int | None) -> Any:
            if model and name in network.frozen:
                return model.read_layer(name, layer)
            return checkpoints.read_array(chosen, (role, "weights", name), layer)

        weights: Weights = {
            name: UnreadWeight(weight.shape, weight.dtype, functools.partial(read, name))
            for name, weight in network.shapes.items()
        }
        write_model(target, run.description(role), folder, network, weights, dtype=dtype, as_adapter=as_adapter)
    write_json(target / _STEP_FILE, {"step": chosen})
    return chosen


def _open_base(recipe: dict[str, Any], description: str, path: str | None, context: Context) -> Pretrained:
    base = dict(recipe["base"])
    fingerprint, lora = base.pop("fingerprint"), base.pop("lora")
    if path:  # For a run that went on from an adapter, it may name that adapter or the model beneath it.
        is_beneath = _is_adapter(base["path"], base["revision"]) and not _is_adapter(path)
        base |= {"base": path} if is_beneath else {"path": path, "revision": None}
    options = config.Critic(
        **base, lora=lora and config.LoRA(**lora), tokenizer=description, trust_remote_code=recipe["trust_remote_code"]
    )
    try:
        folder = open_model(options)
    except UserError as error:
        raise UserError(f"{error} A LoRA run needs its base model; if that has moved, give --base.") from error
    model = Pretrained("base model", folder, options, context, head=recipe["head"], trained=True)
    if model.inventory.fingerprint() != fingerprint:
        raise UserError(f"{options.path} is not the model that this adapter was trained on. Give that one as --base.")
    return model


def _is_adapter(path: str, revision: str | None = None) -> bool:
    try:
        return ModelFiles(path, revision).read_json("adapter_config.json") is not None
    except UserError:  # It has moved.
        return False


def _choose_step(checkpoints: Checkpoints, wanted: int | str | None, run: RunFolder) -> int:
    if not (steps := checkpoints.steps()):
        raise UserError(f"{run.path} has no checkpoint yet.")
    step = checkpoints.restore_counters(steps[-1]).get("best_step") if wanted == "best" else wanted or steps[-1]
    if step is None:
        raise UserError("This run kept no best step. That takes checkpoint.keep_best=True.")
    if step not in steps or wanted == 0:
        raise UserError(f"{run.path} has no checkpoint of step {wanted}. It has: {', '.join(map(str, steps))}.")
    return int(step)
