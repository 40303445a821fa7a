"""A run's own export at its end, and what it stores for later ones."""

import dataclasses
import re
import shutil
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from etils import epath

from jaxrlhf.errors import UserError
from jaxrlhf.hf.chat_template import with_template_defaults
from jaxrlhf.hf.description import description_files, read_description, write_json
from jaxrlhf.hf.export import write_model
from jaxrlhf.hf.model_code import without_other_code
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.runtime import hosts
from jaxrlhf.storage.run_folder import STEP_FILE, RunFolder
from jaxrlhf.training.model_card import template_defaults, write_model_card
from jaxrlhf.training.state import RunState

_OUR_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write_record(run: RunFolder, record: dict[str, Any], state: RunState) -> None:
    """Writes the record, and all that an export needs beside a checkpoint. A file is listed before it is written."""
    recipes: dict[str, dict[str, Any]] = {}
    descriptions: dict[epath.Path, bytes] = {}
    for role, train_state in state.train_states.items():
        model = train_state.model
        network = model.network
        described = description_files(model.folder, network.head.kind != "language", state.stop_ids, state.sampling)
        descriptions |= {run.description(role) / name: content for name, content in described.items()}
        files = model.folder.adapter_files or model.folder.files
        lora = model.options.lora
        base = {
            "path": files.address,
            "revision": files.commit,
            "fingerprint": model.inventory.fingerprint(),
            "base": model.folder.files.address if model.options.base else None,
            "lora": dataclasses.asdict(lora) if lora else None,
            "dtype": str(network.compute.dtype),
            "quantize": network.quantize,
            "resize_embeddings": model.options.resize_embeddings,
            "num_layers": network.architecture.num_layers,
        }
        needs_base = network.adapters or model.inventory.carried
        recipes[role] = {
            "head": network.head.kind,
            "trust_remote_code": model.options.trust_remote_code,
            "base": base if needs_base else None,
            "files": sorted(described),
        }
    earlier = (run.read_record() or {}).get("models", {})
    run.write_record(record | {"models": recipes})
    for file, content in descriptions.items():
        run.write(file, content)
    for role, recipe in earlier.items():
        stale = _inside(run, [f"models/{role}/{name}" for name in recipe.get("files", ())])
        for file in {run.path / name for name in stale} - descriptions.keys():
            file.unlink(missing_ok=True)


def exported_step(run: RunFolder) -> int | None:
    return run.export_mark().get("step")


def export_final(run: RunFolder, model: Pretrained, step: int, wait_for_checkpoint: Callable[[], None]) -> None:
    """Replaces our files in `export/`, and no others. On a disk the old ones stay until the new ones are whole.

    An export marks its run as finished, so it is published only once the step's checkpoint is written.
    """
    draft = run.export if run.is_remote else run.export_draft
    description = stored_description(run, "actor") if hosts.is_leader() else {}

    def withdraw_old() -> None:
        listed = _inside(run, run.export_mark().get("files", []))
        weights = [file.name for file in run.export.iterdir() if _OUR_WEIGHT_FILES.fullmatch(file.name)]
        write_json(run.export / STEP_FILE, {"files": listed})  # What a crash leaves must not look whole.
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
        write_model_card(run.export, run, step)
        write_json(run.export / STEP_FILE, {"step": step, "files": sorted(description)})

    hosts.on_leader(prepare)
    try:
        write_model(draft, description, model.folder, model.network, model.weights, model.inventory.carried)
        wait_for_checkpoint()
        hosts.on_leader(publish)
    finally:
        if hosts.is_leader() and not run.is_remote:
            shutil.rmtree(draft, ignore_errors=True)


def stored_description(run: RunFolder, role: str) -> dict[str, bytes]:
    """The files of an export, other than its weights. Earlier releases stored every Python file of a model's folder."""
    record = run.require_record()
    names = record["models"][role].get("files")
    files = read_description(run.description(role), names and _inside(run, names))
    return with_template_defaults(without_other_code(files), template_defaults(record))


def _inside(run: RunFolder, names: list[str]) -> list[str]:
    """Returns the names, and refuses one that leads outside the run folder, which may be someone else's."""
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UserError(
                f"{run.path} lists the file {name!r} as its own, which lies outside it. No run writes that."
            )
    return names
