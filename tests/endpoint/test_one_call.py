import asyncio

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.data.examples import Prompt
from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.hf.folder import open_model
from jaxrlhf.rollout.branches import write_calls
from jaxrlhf.rollout.endpoint.chat import Chat
from jaxrlhf.rollout.history import History
from jaxrlhf.rollout.model_calls import ModelCalls
from tests.agents.helpers import call
from tests.agents.setups import SIZES
from tests.endpoint.helpers import QUESTION, result
from tests.tiny import END


def test_a_client_that_asks_for_one_call_gets_the_first_and_the_whole_turn_is_trained_on(zoo):
    folder = open_model(config.Model(zoo(**SIZES)))
    sampled = [*folder.tokenizer.encode(call("add", a=1) + call("add", a=2) + call("add", a=3)), END]
    tools = [{"type": "function", "function": {"name": "add"}}]

    async def sample(request):
        return Result(sampled, [-1.0] * len(sampled), "stop")

    async def play():
        first, _ = await calls.reply(Chat([QUESTION], tools, parallel_calls=False))
        [only] = first.message["tool_calls"]
        assert only["function"]["arguments"] == {"a": 1}
        second, _ = await calls.reply(Chat([QUESTION, first.message, result(only["id"], "1")], tools))
        assert len(second.message["tool_calls"]) == 3

    rollout = config.Rollout(1, agent=play, max_new_tokens=400, max_episode_tokens=1000)
    calls = ModelCalls(rollout, History(folder, [END], 2000), lambda _, ids, limit: Request(ids, 0, 1.0, limit), sample)
    asyncio.run(play())
    episode = Episode(Prompt([], [QUESTION], None, {}))
    write_calls(episode, calls.begun)
    assert not episode.branches
    assert [
        id for id, is_on in zip(episode.completion_ids, episode.completion_mask, strict=True) if is_on
    ] == sampled * 2
    assert episode.counts["episode/withheld_calls"] == 2
