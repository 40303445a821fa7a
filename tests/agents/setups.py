"""Small agent configs, and an engine that says what a test wants."""

from jaxrlhf import config
from jaxrlhf.engines.engine import Result
from tests.agents.helpers import TEMPLATE
from tests.harness import OPTIMIZER, online_config, phrases, start
from tests.tiny import END, write_jsonl

SIZES = {"max_position_embeddings": 512, "tokenizer": {"template": TEMPLATE}}


def agent_config(kind, zoo, folder, *, rollout, model="llama", rows=None, **settings):
    rows = rows or [{"prompt": [{"role": "user", "content": text}]} for text in phrases(10)]
    defaults = {
        "actor": config.Model(zoo(model, **SIZES), optimizer=OPTIMIZER),
        "data": [config.Source(write_jsonl(folder / "chats.jsonl", rows))],
        "rewards": [],
    }
    if kind is config.PPO:
        defaults["critic"] = config.Critic(zoo(model, "score", seed=1, **SIZES), optimizer=OPTIMIZER)
    limits = {"max_prompt_tokens": 64, "max_new_tokens": 24, "max_episode_tokens": 160}
    return online_config(kind, zoo, folder, rollout=limits | rollout, **defaults | settings)


def scripted_config(zoo, folder, count, *, rollout, **settings):
    """One prompt with so many episodes."""
    sizes = {"prompts_per_step": 1, "samples_per_prompt": count, "max_new_tokens": 250, "max_episode_tokens": 440}
    defaults = {
        "kl": config.KL(0.0),
        "advantage": "reinforce++",
        "rewards": [lambda completions: [1] * len(completions)],
    }
    rollout = sizes | {"stop_token_ids": None} | rollout
    return agent_config(config.GRPO, zoo, folder, rollout=rollout, **defaults | settings)


def scripted(settings, scripts):
    """A stage whose episodes say these turns. One that ends in "..." is cut off."""
    stage, _ = start(settings)
    tokenizer, said = stage.actor.model.folder.tokenizer, {}

    async def answer(request):
        is_first = tokenizer.spell(request.prompt).count("<|turn|>assistant") == 1
        said[request.episode] = 0 if is_first else said[request.episode] + 1
        text = scripts[request.episode % len(scripts)][said[request.episode]]
        ids = tokenizer.encode(text) + (tokenizer.encode("." * 500) if text.endswith("...") else [END])
        return Result(ids := ids[: request.limit], [0.0] * len(ids), "stop" if ids[-1] == END else "length")

    stage.collector.engine.sample = answer
    return stage


def play(settings, scripts):
    with (stage := scripted(settings, scripts)).running():
        return stage.step(1)


def results_of(line):
    return [message["content"] for message in line["messages"] if message["role"] == "tool"]
