"""Model folders that hold only a config.json, which is all that `plan` reads."""

import json

from jaxrlhf import config
from jaxrlhf.commands.planning.absent import absent_devices
from jaxrlhf.runtime.context import Context


def model_folder(folder, layers, hidden, **settings):
    folder.mkdir()
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_attention_heads": hidden // 128}
    sizes |= {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 4096}
    (folder / "config.json").write_text(json.dumps(sizes | settings))
    return str(folder)


def plannable(folder, layers, hidden, engine=None, **options):
    """PPO with four models of one size."""
    rollout = config.Rollout(8, max_prompt_tokens=128, max_new_tokens=128, engine=engine or config.JaxSampler())
    return config.PPO(
        "gs://none/run",
        actor=config.Model(model_folder(folder / "actor", layers, hidden)),
        rewards=[config.RewardModel(model_folder(folder / "reward", layers, hidden))],
        data=[config.Source("absent.jsonl")],
        rollout=rollout,
        **options,
    )


def context_on(machine, microbatch_tokens=None):
    context = Context.on_devices(None, microbatch_tokens, absent_devices(machine), device_bytes=machine.chip.memory)
    context.is_planned = True
    return context
