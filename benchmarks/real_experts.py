"""LoRA on a real mixture of experts, which learns to open as a dictionary does. It needs about 12 GB of memory.

python benchmarks/real_experts.py OUT
"""

import sys

import jaxrlhf
from jaxrlhf import config

THINGS = "cat river violin glacier bicycle volcano library spider comet bridge cactus harbour piano desert owl ladder"
ASKS = ("What is a {}?", "Tell me what a {} is.", "Describe a {}.")


def opens_without_an_article(completions: list[str]) -> list[float]:
    return [float(not completion.lstrip().startswith(("A ", "An ", "The "))) for completion in completions]


def main(out: str) -> None:
    rows = [{"prompt": ask.format(thing) + " Be very brief."} for thing in THINGS.split() for ask in ASKS]
    model, optimizer = "ibm-granite/granite-3.1-1b-a400m-instruct", config.Optimizer(2e-4)
    settings = config.GRPO(
        out,
        steps=6,
        actor=config.Model(model, lora=config.LoRA(), optimizer=optimizer),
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


if __name__ == "__main__":
    main(*sys.argv[1:])
