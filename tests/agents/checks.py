"""Checks of agents' episodes that several test files make."""

import numpy as np

from jaxrlhf import config
from tests.agents.setups import results_of
from tests.harness import start
from tests.stages.plain_torch import policy_of
from tests.tiny import load_torch


def assert_granite_uses_its_tool(engine, folder):
    def locker_code(name: str) -> str:
        """Gives the code of a person's locker.

        Args:
            name: The person.
        """
        return {"Mira": "4817", "Tom": "9052"}[name]

    rows = [{"prompt": f"What is the code of {name}'s locker?"} for name in ("Mira", "Tom")]
    limits = {"max_new_tokens": 40, "max_turns": 2, "max_episode_tokens": 128, "max_prompt_tokens": 256}
    settings = config.GRPO(
        folder / "run",
        actor=config.Model("ibm-granite/granite-4.0-350m", lora=config.LoRA(8)),
        data=rows,
        rewards=lambda completions: list(map(len, completions)),
        rollout=config.Rollout(2, samples_per_prompt=2, temperature=0.1, tools=[locker_code], engine=engine, **limits),
        kl=config.KL(0.0),
    )
    with (stage := start(settings)[0]).running():
        batch, _ = stage.collector.collect(1, stage.counters)
    tokenizer = stage.actor.model.folder.tokenizer.hf
    for episode in batch.episodes:
        code = "4817" if "Mira" in episode.prompt else "9052"
        assert results_of(episode.as_line()) == [code]
        assert code in episode.completion
        whole = tokenizer.apply_chat_template(episode.messages, tools=[locker_code], return_dict=True)["input_ids"]
        assert episode.prompt_ids + episode.completion_ids == whole[:-1]
    assert abs(stage.actor.logprobs(batch) - batch.sampler_logprobs).max() < 0.02


def first_step(settings):
    with (stage := start(settings)[0]).running():
        return stage.collector.collect(1, stage.counters)[0].episodes, stage


def assert_logprobs_are_torch_s(model, episodes):
    model = load_torch(model)
    for line in (episode.as_line() for episode in episodes):
        expected = policy_of(model, line["prompt_ids"], line["completion_ids"])[0].detach()
        np.testing.assert_allclose(line["logprobs"], expected.numpy() * line["completion_mask"], atol=1e-4)
