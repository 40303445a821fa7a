"""Exports a run's models: at its end, and later from any of its checkpoints."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from jaxrlhf import config
from jaxrlhf.errors import DamagedCheckpoint, RunError, UserError
from jaxrlhf.hf.description import description_files, read_description, write_json
from jaxrlhf.hf.export import UnreadWeight, write_model
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.runtime import hosts
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import make_mesh
from jaxrlhf.runtime.platform import platform_of
from jaxrlhf.stages.trainer import Trainer
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.run_folder import RunFolder, open_folder

_STEP_FILE = "jaxrlhf.json"
_OUR_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write_record(run: RunFolder, record: dict[str, Any], trainer: Trainer) -> None:
    """With it, stores all that an export needs beside a checkpoint. The record lists a file before it is written."""
    recipes: dict[str, dict[str, Any]] = {}
    descriptions: dict[epath.Path, bytes] = {}
    for role, learner in trainer.learners.items():
        model, network = learner.model, learner.model.network
        described = description_files(model.folder, network.head.kind != "language", trainer.stop_ids)
        descriptions |= {run.description(role) / name: content for name, content in described.items()}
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
        recipes[role]["files"] = sorted(described)
    earlier = (run.read_record() or {}).get("models", {})
    run.write_record(record | {"models": recipes})
    for file, content in descriptions.items():
        run.write(file, content)
    for role, recipe in earlier.items():
        for file in {run.description(role) / name for name in recipe.get("files", ())} - descriptions.keys():
            file.unlink(missing_ok=True)


def exported_step(run: RunFolder) -> int | None:
    return _export_mark(run).get("step")


def _export_mark(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(json.loads((run.export / _STEP_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # A kill or a full disk may have cut it short.
        return {}


def export_final(run: RunFolder, model: Pretrained, step: int, wait_for_checkpoint: Callable[[], None]) -> None:
    """Replaces our files in `export/`, and no others. On a disk the old ones stay until the new ones are whole.

    An export marks its run as finished, so it is published only once the step's checkpoint is written.
    """
    draft = run.export if run.is_remote else run.path / ".export.partial"
    description = _description(run, "actor") if hosts.is_leader() else {}

    def withdraw_old() -> None:
        listed = _export_mark(run).get("files", [])
        weights = [file.name for file in run.export.iterdir() if _OUR_WEIGHT_FILES.fullmatch(file.name)]
        write_json(run.export / _STEP_FILE, {"files": listed})  # What a crash leaves must not look whole.
        for name in ("config.json", *listed, *weights):
            (run.export / name).unlink(missing_ok=True)

    def prepare() -> None:
        if not run.is_remote:
            draft.rmtree(missing_ok=True)
        elif run.export.exists():
            withdraw_old()

    def publish() -> None:
        if not run.is_remote:
            run.export.mkdir(exist_ok=True)
            withdraw_old()
            weights = [file.name for file in draft.iterdir() if _OUR_WEIGHT_FILES.fullmatch(file.name)]
            for name in sorted([*weights, *description], key=lambda name: name == "config.json"):
                (run.export / name).parent.mkdir(exist_ok=True)
                shutil.move(draft / name, run.export / name)
        write_json(run.export / _STEP_FILE, {"step": step, "files": sorted(description)})

    hosts.on_leader(prepare)
    try:
        write_model(draft, description, model.folder, model.network, model.weights)
        wait_for_checkpoint()
        hosts.on_leader(publish)
    finally:
        if hosts.is_leader() and not run.is_remote:
            shutil.rmtree(draft, ignore_errors=True)


def _description(run: RunFolder, role: str) -> dict[str, bytes]:
    return read_description(run.description(role), run.require_record()["models"][role].get("files"))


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
        with _emptied_on_failure(target):
            write_model(target, _description(run, role), folder, network, weights, dtype=dtype, as_adapter=as_adapter)
            write_json(target / _STEP_FILE, {"step": chosen})
    return chosen


@contextlib.contextmanager
def _emptied_on_failure(folder: epath.Path) -> Iterator[None]:
    """For a folder that was empty, so that the same command can be run again."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Exception):
            for entry in folder.iterdir():
                entry.rmtree() if entry.is_dir() else entry.unlink()
        if isinstance(error, DamagedCheckpoint):
            raise RunError(
                f"{error} Choose another with --step. Or a run that is still going has deleted it."
            ) from error
        raise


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
