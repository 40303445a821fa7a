"""What tools that sleep for random times add to a step. The model is the real granite-4.0-350m.

python -m benchmarks.slow_tools

The same 16 episodes are played with ever slower tools. No schedule could beat the longer of generation alone, and the
slowest episode's own tools plus its own tokens.
"""

import random
import time

from benchmarks.speed import agent_task
from jaxrlhf import config
from jaxrlhf.runtime.context import Context
from jaxrlhf.training.loop import make_trainer

MEAN_SLEEPS = (0.1, 0.5, 2.0, 8.0)


class Lockers:
    mean_sleep, random = 0.0, random.Random(0)

    def reset(self) -> None:
        self.sleep, self.slept = self.mean_sleep * self.random.expovariate(1), 0.0

    def locker_code(self, name: str) -> str:
        """Gives the code of a person's locker.

        Args:
            name: The person.
        """
        time.sleep(self.sleep)
        self.slept += self.sleep
        return agent_task.locker_code(name)


def main() -> None:
    limits = {"max_turns": agent_task.MAX_TURNS, "max_episode_tokens": agent_task.EPISODE_TOKENS}
    settings = config.GRPO(
        "unused",
        actor=config.Model(agent_task.MODEL, lora=config.LoRA()),
        data=[{"prompt": question} for question in agent_task.QUESTIONS],
        rewards=lambda completions: list(map(len, completions)),
        rollout=config.Rollout(2, samples_per_prompt=8, max_new_tokens=64, environment_factory=Lockers, **limits),
        kl=config.KL(0.0),
    )
    trainer = make_trainer(settings, Context.on_devices())
    trainer.train_states["actor"].load(settings.seed, None)

    def play(mean_sleep: float) -> tuple[float, list[tuple[int, float]]]:
        Lockers.mean_sleep, start = mean_sleep, time.perf_counter()
        episodes = trainer.collector.collect(1, dict(trainer.counters))[0].episodes
        return time.perf_counter() - start, [(sum(each.completion_mask), each.environment.slept) for each in episodes]

    with trainer.running():
        play(0)  # Compiles.
        alone, episodes = play(0)
        per_token = alone / max(tokens for tokens, _ in episodes)
        print(f"Generation alone: {alone:.1f} s", flush=True)
        for mean_sleep in MEAN_SLEEPS:
            seconds, episodes = play(mean_sleep)
            bound = max(alone, *(slept + tokens * per_token for tokens, slept in episodes))
            print(f"Tools of {mean_sleep} s on average: {seconds:.1f} s, or {seconds / bound:.2f}x the {bound:.1f} s")


if __name__ == "__main__":
    main()
