"""The manual's agents play a tool episode on a real model."""

import numpy as np
import pytest
import transformers

import jaxrlhf
from jaxrlhf import config
from jaxrlhf.engines.jax.engine import JaxEngine
from tests.endpoint.helpers import manual

GRANITE = "ibm-granite/granite-4.0-350m"
ROW = {"prompt": "Use the tool to add 4817 and 9052.", "answer": "13869"}

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.hub]


def trained_turns(episode):
    """For each run of tokens in the loss, the ids before it and its own."""
    for branch in episode.all_branches:
        ids = branch["prompt_ids"] + branch["completion_ids"]
        mask = [False] * len(branch["prompt_ids"]) + branch["completion_mask"] + [False]
        for start, end in (np.flatnonzero(np.diff(mask)) + 1).reshape(-1, 2):
            yield ids[:start], ids[start:end]


@pytest.mark.usefixtures("few_devices")
def test_four_clients_use_a_tool_and_the_sampled_ids_are_trained_on(tmp_path, monkeypatch):
    async def recorded(engine, request):
        result = await sample(engine, request)
        sampled.append((list(request.prompt), result.ids))
        return result

    sampled = []
    sample = JaxEngine.sample
    monkeypatch.setattr(JaxEngine, "sample", recorded)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = config.Model(GRANITE, lora=config.LoRA(8))
    policy = jaxrlhf.Policy(model, tmp_path / "run", max_tokens=2048, temperature=0.1)
    for name in ("with_openai", "with_anthropic", "with_agents_sdk", "with_smolagents"):
        sampled.clear()
        [episode] = policy.sample([ROW], max_new_tokens=64, agent=manual()[name])
        assert len(sampled) >= 2
        assert list(trained_turns(episode)) == sampled
        assert ROW["answer"] in tokenizer.decode(sampled[1][0])
        logprobs = np.concatenate([branch["logprobs"] for branch in episode.all_branches])
        np.testing.assert_allclose(policy.logprobs([episode])[0], logprobs, atol=0.02)
        if name == "with_smolagents":  # It rewrites the model's calls as text.
            assert len(episode.all_branches) == len(sampled)
            continue
        assert not episode.branches
        assert episode.rewards["agent"] == 1
        tools = episode.problem.template_options["tools"]
        whole = tokenizer.apply_chat_template(episode.messages, tools=tools, return_dict=True)["input_ids"]
        assert episode.prompt_ids + episode.completion_ids == whole[:-1]
