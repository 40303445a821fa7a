"""Small configs, and ways to look inside a step. Like `tiny`, it can be imported without PyTorch."""

import contextlib
import itertools
import math
import os
import pickle
import random
import resource
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore

from jaxrlhf import config
from jaxrlhf.batching.packing import consecutive, pack
from jaxrlhf.batching.sequences import TokenSequence
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Tokens
from jaxrlhf.data.order import Stream
from jaxrlhf.engines.engine import Result
from jaxrlhf.hf import export, names
from jaxrlhf.hf.description import description_files
from jaxrlhf.hf.folder import open_model
from jaxrlhf.hf.pretrained import Pretrained
from jaxrlhf.models.passes import ForwardPass
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer
from tests.functions import odd_share
from tests.tiny import WORDS, read_jsonl, write_jsonl

# Adam with a tiny epsilon turns rounding in near-zero gradients into whole steps, so that two right versions part.
OPTIMIZER = config.Optimizer(3e-3, epsilon=1e-2)
MESH = config.Mesh(fsdp=2, tensor=2)  # Of two hosts.


def phrases(count, seed=0, longest=6):
    rng = random.Random(seed)
    found = {}
    while len(found) < count:
        found[" ".join(rng.choices(WORDS, k=rng.randint(1, longest)))] = None
    return list(found)


def online_config(kind, zoo, folder, *, rollout=None, **settings):
    sizes = {"prompts_per_step": 5} if kind is config.PPO else {"prompts_per_step": 3, "samples_per_prompt": 3}
    # A random model draws one of these stop ids about once in five tokens, so replies are ragged.
    sizes |= {"max_prompt_tokens": 32, "max_new_tokens": 6, "stop_token_ids": list(range(64))}
    defaults = {
        "run_dir": folder / "run",
        "steps": 2,
        "actor": config.Model(zoo(), optimizer=OPTIMIZER),
        "data": [config.Source(write_jsonl(folder / "prompts.jsonl", [{"text": text} for text in phrases(10)]))],
        "rewards": [config.RewardFunction(odd_share)],
        "rollout": config.Rollout(**sizes | (rollout or {})),
    }
    defaults |= {"critic": config.Critic(zoo(head="score", seed=1), optimizer=OPTIMIZER)} if kind is config.PPO else {}
    return kind(**defaults | settings)


def pair_rows(count, seed=0):
    replies = phrases(2 * count, seed + 1)
    return [
        {"prompt": prompt, "chosen": replies[2 * i], "rejected": replies[2 * i + 1], "gap": 0.3 * (i % 3)}
        for i, prompt in enumerate(phrases(count, seed))
    ]


def offline_config(kind, zoo, folder, *, rows=None, **settings):
    defaults = {
        "run_dir": folder / "run",
        "model": config.Model(zoo(), optimizer=OPTIMIZER),
        "data": [config.Source(write_jsonl(folder / "rows.jsonl", rows or pair_rows(10)))],
        "batch_size": 4,
        "eval_fraction": 0.0,
    }
    return kind(**defaults | settings)


def start(settings):
    """A loaded stage, and for each role a list that gets the gradients of its updates under Hugging Face's names."""
    stage = make_trainer(settings, Context.on_devices(settings.mesh, settings.microbatch_tokens))
    gradients = {role: [] for role in stage.train_states}
    for role, train_state in stage.train_states.items():
        train_state.load(settings.seed, None)

        def recording(found, step, role=role, train_state=train_state, update=train_state.update):
            gradients[role].append(by_hub_name(train_state.model, found))
            return update(found, step)

        train_state.update = recording
    for model in stage.frozen_models:
        model.load()
    return stage, gradients


def script_replies(stage, replies):
    """Makes the engine give these ids, at every step."""

    async def sample(request):
        ids = replies[request.episode % len(replies)]
        return Result(ids, [0.0] * len(ids), "stop" if ids[-1] in stage.stop_ids else "length")

    stage.collector.engine.sample = sample


def episode_of(prompt, completion, ids=(5,), finished=True):
    return Episode(prompt, list(ids), completion=completion, stop_reason="stop" if finished else "length")


def by_hub_name(model, weights):
    family, found = model.folder.family, {}
    for name, array in jax.device_get(weights).items():
        weight = model.network.described[name]
        if weight.module in ("head.gate", "head.up"):
            found[name] = np.array(array)
            continue
        stored = names.Stored.of(family, weight)
        layers = [
            tensor for layer in (array if weight.layers else [array]) for tensor in names.to_theirs(stored.form, layer)
        ]
        found |= dict(zip(stored.all_names, map(np.array, layers), strict=True))
    return found


def distance(ours, theirs):
    """The largest difference between two sets of gradients, as a share of their largest entry."""
    assert ours.keys() == theirs.keys()
    scale = max(np.abs(array).max() for array in theirs.values())
    assert scale > 0
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours) / scale


def load(path, head="language", *, mesh=None, trained=False, **options):
    context, model = Context.on_devices(mesh, 64), config.Model(path, **options)
    pretrained = Pretrained("model", open_model(model), model, context, head=head, trained=trained)
    pretrained.load()
    return pretrained, context


def forward(model, context, queries, fn, groups=None):
    shape = context.batch_shape(max(len(query.ids) for query in queries))
    run = ForwardPass("test", model.network, shape, fn, context.meter)
    return run(model.weights, pack(queries, groups or consecutive(len(queries)), run.shape))


def our_logits(model, sequences):
    """For each sequence, [tokens, vocabulary]."""

    def read(model, batch):
        return {"logits": model.logits(model.run_layers(batch), 1.0)}

    context = Context(model.network.mesh, model.network.compute.platform, 64, 0)
    rows = []
    for ids in sequences:  # Alone in a microbatch, a sequence's tokens are its targets' slots too.
        query = TokenSequence(np.array(ids), np.arange(len(ids)), np.array(ids))
        rows.append(forward(model, context, [query], read)["logits"])
    return rows


def torch_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def next_token_query(prompt, reply):
    ids = np.array([*prompt, *reply])
    return TokenSequence.predicting(Tokens(ids, np.arange(len(ids)) >= len(prompt)))


def command(name, *arguments, devices=1, wait=True, **options):
    """Runs a command of the project in a process of its own, as a user would."""
    line = [sys.executable, "-m", f"jaxrlhf.{name}", *map(str, arguments)]
    options |= {"env": os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | options.get("env", {}), "text": True}
    if wait:
        return subprocess.run(line, capture_output=True, timeout=600, **options)
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def on_two_hosts(folder, settings, *, second_settings=None, trouble="", variables=({}, {}), arguments=(), mesh=MESH):
    """Each host's exit status and messages. The second host may get other settings or variables, or trouble."""
    address, hosts = free_address(), []
    with contextlib.ExitStack() as stack:
        for index, own in enumerate((settings, second_settings or settings)):
            file = write_config(folder / f"host{index}.py", replace(own, mesh=mesh))
            cluster = ("--coordinator", address, "--num-processes", 2, "--process-id", index)
            env = {"CALLS": str(folder / f"calls{index}"), "TROUBLE": trouble * index} | variables[index]
            hosts.append(command("train", "--config", file, *arguments, *cluster, devices=2, wait=False, env=env))
            stack.callback(hosts[-1].kill)
        messages = [host.communicate(timeout=400)[1] for host in hosts]
    return [host.returncode for host in hosts], messages


def untimed(lines):
    return [{name: value for name, value in line.items() if not name.startswith(("time/", "perf/"))} for line in lines]


def write_config(path, settings):
    """A config file that gives these settings. Its functions must be in `tests.functions`."""
    path.with_suffix(".pickle").write_bytes(pickle.dumps(settings))
    path.write_text(
        f"import pathlib, pickle, sys\nsys.path.append({str(Path(__file__).parent.parent)!r})\n"
        "sys.modules.setdefault('torch', None)  # As in a plain install. Importing it would take seconds.\n"
        "def get_config():\n    return pickle.loads(pathlib.Path(__file__).with_suffix('.pickle').read_bytes())\n"
    )
    return path


def files_of(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != ".lock"]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def assert_same_run(one, other):
    """Bit for bit, timings aside."""
    assert untimed(read_jsonl(one / "metrics.jsonl")) == untimed(read_jsonl(other / "metrics.jsonl"))
    assert files_of(one / "rollouts") == files_of(other / "rollouts")
    assert (one / "export/model.safetensors").read_bytes() == (other / "export/model.safetensors").read_bytes()


def write_export(model, out):
    out = export.epath.Path(out)
    description = description_files(model.folder, model.network.head.kind != "language")
    export.write_model(out / "model", description, model.folder, model.network, model.weights, model.inventory.carried)
    return out / "model"


def damage(checkpoint, how, rng=random, part=""):
    """Spoils what a checkpoint's arrays read as. Its files also hold indexes that nothing reads, so that is checked.

    Which file holds which array depends on timing. So `part` can name those that must be hit.
    """
    sound = stored_arrays(checkpoint, part)
    files = [file for file in (checkpoint / "arrays").rglob("d/*") if file.is_file()]
    for file in itertools.cycle(sorted(files, key=lambda file: -file.stat().st_size)[: None if part else 3]):
        content = bytearray(original := file.read_bytes())
        if how == "flipped":
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        file.write_bytes({"zeroed": bytes(len(content)), "cut": content[: len(content) // 2]}.get(how, content))
        if how == "deleted":
            file.unlink()
        if stored_arrays(checkpoint, part) != sound:
            return
        file.write_bytes(original)


def stored_arrays(checkpoint, part=""):
    """By TensorStore alone, or None if they cannot be read."""
    store = {"driver": "ocdbt", "base": f"file://{checkpoint}/arrays/"}
    try:
        keys = tensorstore.KvStore.open(store).result().list().result()
        names = sorted(key.decode().removesuffix(".zarray") for key in keys if key.endswith(b".zarray"))
        names = [name for name in names if part in name]
        arrays = [tensorstore.open({"driver": "zarr", "kvstore": store | {"path": name}}) for name in names]
        return [array.result().read().result().tobytes() for array in arrays]
    except ValueError:
        return None


@contextlib.contextmanager
def full_disk(room=1000):
    """No file of this process can grow beyond so many bytes."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    # JAX never replaces a half-written program in its cache, so every later test would compile that one anew.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run_ours(settings):
    """The gradients, each step's outcome with what the plain version needs to follow it, and the advantages."""
    stage, gradients = start(settings)
    steps, advantages, update = [], [], stage.update_actor

    def noting(step, experience, found, minibatches):
        rows, width = experience.batch.split(found), stage.sampling.sampled_tokens
        advantages.append(np.array([np.pad(row, (0, width - len(row))) for row in rows]))
        return update(step, experience, found, minibatches)

    stage.update_actor = noting
    with stage.running():
        for step in range(1, settings.steps + 1):
            outcome, minibatches = stage.step(step), minibatches_of(settings, step)
            steps.append((outcome, minibatches, pretraining_ids(settings, stage.data.pretrain, step, len(minibatches))))
    return gradients, steps, advantages


def minibatches_of(settings, step):
    """Each update's samples. A resumed run must get the same, so this order can never change."""
    rollout, minibatches = settings.rollout, []
    groups = np.arange(rollout.prompts_per_step * rollout.samples_per_prompt).reshape(rollout.prompts_per_step, -1)
    for epoch in range(settings.update_epochs):
        order = np.random.default_rng([settings.seed, step, epoch]).permutation(groups)
        minibatches += np.array_split(order.ravel(), settings.minibatches)
    return minibatches


def pretraining_ids(settings, datasets, step, updates):
    if not settings.pretrain:
        return []
    size = settings.pretrain.batch_size
    stream = Stream(settings.pretrain.data, datasets, seed=settings.seed, mixing="batch")
    positions = range((step - 1) * updates * size, step * updates * size, size)
    return [[row.ids.tolist() for row in stream.take(position, size)] for position in positions]


def assert_alike(one, other, prefills=1):
    """`one` prefills each prompt so many times as often as `other` does."""
    for found, expected in zip(*(untimed(read_jsonl(run / "metrics.jsonl")) for run in (one, other)), strict=True):
        expected = {
            name: value for name, value in expected.items() if name not in ("sampler/slot_use", "sampler/cache_use")
        }
        if prefills != 1:
            expected["sampler/prefilled_tokens"] *= prefills
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)
    for file in other.glob("*/step_*.jsonl"):
        found, expected = (
            [line["completion_ids"] for line in read_jsonl(f)] for f in (one / file.relative_to(other), file)
        )
        assert found == expected
