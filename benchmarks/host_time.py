"""The host's time in a GRPO step of 8,192 samples, with stand-ins for the devices' programs.

python benchmarks/host_time.py [PROMPTS]

Prompts and completions have mixed lengths, under limits of 512 and 1,024 tokens.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", TPU_SKIP_MDS_QUERY="1")

from jaxrlhf import config
from jaxrlhf.commands.planning.rehearsal import rehearse
from jaxrlhf.commands.planning.stand_ins import quietly, with_stand_ins
from jaxrlhf.runtime.allocator import collect_garbage_less_often
from jaxrlhf.runtime.context import Context
from jaxrlhf.runtime.platform import PLAIN_GPU
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.training.loop import make_trainer

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1, "num_hidden_layers": 1}


def timed(stand_in: Any, seconds: list[float]) -> Any:
    def call(*arguments: Any) -> Any:
        start = time.process_time()
        answer = stand_in(*arguments)
        seconds.append(time.process_time() - start)
        return answer

    return call


def main(prompts: str = "1024") -> None:
    collect_garbage_less_often()  # As a run does.
    in_stand_ins: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "vocab_size": 4096}))
        rollout = config.Rollout(int(prompts), samples_per_prompt=8, max_prompt_tokens=512, max_new_tokens=1024)
        settings = config.GRPO("unused", actor=scratch, data="unused", rewards=len, rollout=rollout)
        with with_stand_ins(settings) as stand_in, quietly():
            trainer = make_trainer(stand_in, Context.on_devices(platform=PLAIN_GPU))
            rehearse(trainer, stand_in)  # It leaves the stand-ins in place.
            for program in trainer.programs:
                program.stand_in = timed(program.stand_in, in_stand_ins)
            start = time.process_time()
            samples = trainer.step(2).samples
            stepped = time.process_time()
            RunFolder(f"{scratch}/run").write_samples("rollouts", 2, samples)
    print(f"{len(samples):,} samples: {stepped - start - sum(in_stand_ins):.1f} s in the step", end=", ")
    print(f"and {time.process_time() - stepped:.1f} s to write them in the background.")


if __name__ == "__main__":
    main(*sys.argv[1:])
