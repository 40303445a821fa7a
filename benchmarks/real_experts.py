"""LoRA on a real mixture of experts, which learns to open as a dictionary does. It needs 11 GB, and PEFT.

The base is held in 8 bits. Afterwards, PEFT runs the exported adapter on the last evaluation's samples.

python benchmarks/real_experts.py OUT
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.export import export
from jaxrlhf.models.quantization import dequantize, quantize

MODEL, STEPS = "ibm-granite/granite-3.1-1b-a400m-instruct", 6
THINGS = "cat river violin glacier bicycle volcano library spider comet bridge cactus harbour piano desert owl ladder"
ASKS = ("What is a {}?", "Tell me what a {} is.", "Describe a {}.")


def opens_without_an_article(completions: list[str]) -> list[float]:
    return [float(not completion.lstrip().startswith(("A ", "An ", "The "))) for completion in completions]


def train(out: str) -> None:
    rows = [{"prompt": ask.format(thing) + " Be very brief."} for thing in THINGS.split() for ask in ASKS]
    settings = config.GRPO(
        out,
        steps=STEPS,
        actor=config.Model(MODEL, lora=config.LoRA(), quantize="int8", optimizer=config.Optimizer(2e-4)),
        data=rows[12:],
        eval_data=rows[:12],
        eval_samples=4,
        rewards=opens_without_an_article,
        rollout=config.Rollout(4, samples_per_prompt=8, max_new_tokens=6, replay_routing=True),
        kl=config.KL(0.0),
    )
    jaxrlhf.run(settings)
    first, *_, last = jaxrlhf.read_metrics(out)
    print(f"Held out: {first['initial/reward']:.0%} to {last['eval/reward']:.0%}")
    print(f"Load imbalance {last['moe/load_imbalance']:.1f}, routing mismatch {last['moe/routing_mismatch']:.1e}")
    export(out, Path(out, "adapter"), adapter=True)


def compare_with_peft(out: str) -> None:
    import peft
    import torch
    import transformers

    rounded = jax.jit(lambda weight: dequantize(*quantize(weight, "int8"), np.float32))
    torch.set_grad_enabled(False)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, weight in base.model.layers.named_parameters():
        if weight.ndim > 1 and "router" not in name:  # Rounded to 8 bits, as the run held it.
            weight.copy_(torch.from_numpy(np.array(rounded(weight.detach().numpy()))))
    model = peft.PeftModel.from_pretrained(base, Path(out, "adapter")).eval()
    lines = Path(out, f"evaluations/step_{STEPS:06}.jsonl").read_text().splitlines()
    episodes = [json.loads(line) for line in lines[::4]]  # One for each prompt.
    sequences = [torch.tensor(episode["prompt_ids"] + episode["completion_ids"]) for episode in episodes]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)

    def largest_gap() -> float:
        logprobs = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        gaps = []
        for theirs, episode in zip(logprobs, episodes, strict=True):
            ours, start = torch.tensor(episode["logprobs"]), len(episode["prompt_ids"]) - 1
            gaps.append((theirs[start : start + len(ours)] - ours).abs().max().item())
        return max(gaps)

    print(f"Largest difference from PEFT's log-probabilities: {largest_gap():.1e}")
    for name, weight in model.named_parameters():
        if ".experts." in name and "lora_B" in name:
            weight.zero_()
    print(f"The same without the experts' adapters: {largest_gap():.1e}")


if __name__ == "__main__":
    # In a process of its own, so that the two libraries' memory does not add up.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(train, sys.argv[1]).result()
    compare_with_peft(sys.argv[1])
