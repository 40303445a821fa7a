"""Exports any of a run's checkpoints, on any machine."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from jaxrlhf import config
from jaxrlhf.errors import DamagedCheckpoint, RunError, UserError
from jaxrlhf.hf.description import write_json
from jaxrlhf.hf.export import UnreadWeight, write_model
from jaxrlhf.hf.files import ModelFiles
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.compute import Compute
from jaxrlhf.models.heads import Head
from jaxrlhf.models.network import Network, Weights
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.mesh import make_mesh
from jaxrlhf.runtime.platform import platform_of
from jaxrlhf.storage.checkpoints import Checkpoints
from jaxrlhf.storage.earlier_records import completed_lora
from jaxrlhf.storage.run_folder import STEP_FILE, RunFolder, open_folder
from jaxrlhf.training.exports import stored_description
from jaxrlhf.training.model_card import write_model_card


def export_checkpoint(
    run_dir: str,
    out: str,
    *,
    step: int | str | None = None,
    role: str = "actor",
    dtype: str = "float32",
    as_adapter: bool = False,
    base_path: str | None = None,
    trust_remote_code: bool = False,
) -> int:
    """`step` is a number, "best", or None for the latest. Gives the step that was exported.

    Weights are read one layer's tensor at a time, so memory holds one output shard and never the model.
    """
    run = RunFolder(run_dir)
    target = open_folder(out)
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
    if recipe["trust_remote_code"] and not trust_remote_code:
        _require_no_code(run.description(role))
    model = _open_base(recipe, description, base_path, context, trust_remote_code) if recipe["base"] else None
    if model:
        folder = model.folder
        network = model.network
    else:  # The checkpoint holds every weight, so the original model is not needed.
        folder = open_model(config.Model(description, trust_remote_code=trust_remote_code))
        compute = Compute(context.mesh, context.platform, jnp.float32)
        head = Head.to_train(recipe["head"], folder.architecture)
        network = Network(folder.architecture, head, compute, trained=True)
    with Checkpoints(run.checkpoints) as checkpoints:
        chosen = checkpoints.choose_step(step)

        def read(name: str, layer: int | None) -> Any:
            if model and name in network.frozen:
                return model.read_layer(name, layer)
            return checkpoints.read_array(chosen, (role, "weights", name), layer)

        weights: Weights = {
            name: UnreadWeight(weight.shape, weight.dtype, functools.partial(read, name))
            for name, weight in network.shapes.items()
        }
        with _emptied_on_failure(target):
            files = stored_description(run, role)
            carried = model.inventory.carried if model else []
            write_model(target, files, folder, network, weights, carried, dtype=dtype, as_adapter=as_adapter)
            if role == "actor":
                write_model_card(target, run, chosen)
            write_json(target / STEP_FILE, {"step": chosen})
    return chosen


@contextlib.contextmanager
def _emptied_on_failure(folder: epath.Path) -> Iterator[None]:
    """Empties the folder again after an error, so that the same command can be repeated."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Exception):
            for entry in folder.iterdir():
                if entry.is_dir():
                    entry.rmtree()
                else:
                    entry.unlink()
        if isinstance(error, DamagedCheckpoint):
            raise RunError(
                f"{error} A run that is still training may have deleted it. Choose another with --step."
            ) from error
        raise


def _require_no_code(description: epath.Path) -> None:
    """The run may be someone else's, so nothing in its folder can allow its code."""
    if "auto_map" in (ModelFiles(str(description)).read_json("tokenizer_config.json") or {}):
        raise UserError(
            f"The tokenizer in {description} has code of its own. If you trust this run folder, pass "
            "--trust-remote-code (trust_remote_code=True)."
        )


def _open_base(
    recipe: dict[str, Any], description: str, path: str | None, context: Context, trust_remote_code: bool
) -> Pretrained:
    base = dict(recipe["base"])
    fingerprint = base.pop("fingerprint")
    lora = base.pop("lora")
    if path:  # For a run that went on from an adapter, it may name that adapter or the model beneath it.
        if _is_adapter(base["path"], base["revision"]) and not _is_adapter(path):
            base["base"] = path
        else:
            base.update(path=path, revision=None)
    if lora:
        lora = config.LoRA(**completed_lora(lora))
    options = config.Critic(**base, lora=lora, tokenizer=description, trust_remote_code=trust_remote_code)
    try:
        folder = open_model(options)
    except UserError as error:
        raise UserError(f"{error} This export needs the run's base model; if that has moved, give --base.") from error
    model = Pretrained("base model", folder, options, context, head=recipe["head"], trained=True)
    if model.inventory.fingerprint() != fingerprint:
        raise UserError(f"{options.path} is not the model that this run was trained on. Give that one as --base.")
    return model


def _is_adapter(path: str, revision: str | None = None) -> bool:
    try:
        return ModelFiles(path, revision).read_json("adapter_config.json") is not None
    except UserError:  # It has moved.
        return False
