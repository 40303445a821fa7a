"""Runs the commands, on configs that are made small."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

from jaxrlhf import cli, config
from tests.agents.helpers import TEMPLATE

SCRIPT = Path(__file__).parents[1] / "scripts/check_gpu.sh"

RECIPES = ["grpo_by_hand", "online_dpo", "per_turn_rewards", "rejection_sampling", "self_play"]  # See own_loop/.


def run_here(name, *arguments):
    return cli.run_command(importlib.import_module(f"jaxrlhf.{name}").main, list(map(str, arguments)))


def shrunk(value, zoo, rows, **model):
    """A config with tiny models and limits, and local rows in place of Hub data."""
    if isinstance(value, tuple):
        return [shrunk(item, zoo, rows, **model) for item in value]
    if not isinstance(value, config.checks.Checked):
        return value
    if isinstance(value, config.Online) and value.widest_rollout.has_turns:
        model = {"max_position_embeddings": 1024, "tokenizer": {"template": TEMPLATE}}
    changes = {
        field.name: shrunk(getattr(value, field.name), zoo, rows, **model) for field in dataclasses.fields(value)
    }
    match value:
        case config.Source() if isinstance(value.path, str) and not os.path.exists(value.path):
            changes |= {"path": rows, "name": None, "split": None, "data_dir": None}
        case config.Model():
            changes["path"] = zoo("qwen3_moe" if value.freeze_router else "llama", **model)
        case config.RewardModel() | config.Critic() if value.path:
            changes |= {"path": zoo(head="score")} | ({"label": 0} if getattr(value, "label", None) else {})
        case config.SimilarityReward():
            changes["path"] = zoo("bert", "none")
        case config.Rollout():
            changes |= {"prompts_per_step": 4, "max_prompt_tokens": 200, "max_new_tokens": 4}
            changes |= {"max_episode_tokens": 24} if value.has_turns else {}
            changes["engine"] = config.JaxSampler()  # tests/vllm runs the config that has another.
        case config.Online() if value.widest_rollout.has_turns:
            changes["rollout"] = dataclasses.replace(changes["rollout"], max_prompt_tokens=600)
        case config.Mesh():
            return config.Mesh()
    return dataclasses.replace(value, **changes)


def check_gpu(folder, *arguments):
    """With none of the large packages that a borrowed machine may lack."""
    (folder / "sitecustomize.py").write_text("import sys; sys.modules.update(datasets=None, torch=None, vllm=None)")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": paths, "JAX_NUM_CPU_DEVICES": "1"}
    command = [SCRIPT, "--toy", "--seconds", "3000", "--out", folder / "out/result.json", *arguments]
    status = subprocess.run(command, env=environment).returncode
    assert [file.name for file in (folder / "out").iterdir()] == ["result.json"]
    return status, json.loads((folder / "out/result.json").read_text())["checks"]
