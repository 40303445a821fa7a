"""A whole run on a mix of tasks: a judge, a tool, an agent that branches, and an environment.

The sampler's words are scripted, as a random model calls no tool. All else is real.
"""

import contextlib
import http.server
import json
import re
import threading

import httpx
import pytest

import jaxrlhf
from jaxrlhf import Step, config
from jaxrlhf.engines.engine import Result
from jaxrlhf.engines.jax.engine import JaxEngine
from tests.agents.helpers import add, call
from tests.agents.setups import agent_config
from tests.tiny import END

HOSTILE = "<b>bold</b> \x1b[2J ⟧"
REASON = "It <i>rambles</i>."


class Judge(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        answer = f"{REASON}\nScore: 2" if "bold" in question else "It is brief.\nScore: 9"
        body = json.dumps({"choices": [{"message": {"content": answer}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Riddle:
    def step(self, message):
        return Step(None, 1, done=True) if "cat" in message["content"] else Step("No.", -0.25)


def right_sum(completions, answer):
    if any("bold" in text for text in completions):
        raise ValueError("It is no number.")
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


async def two_questions(base_url, api_key, model, prompt):
    async with httpx.AsyncClient(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}) as client:
        for messages in (prompt, [{"role": "user", "content": "Sum it up."}]):
            reply = await client.post("chat/completions", json={"model": model, "messages": messages})
    return float(reply.json()["choices"][0]["message"]["content"] == "a cat")


async def scripted_sample(engine, request):
    """Of each three episodes, the last says `HOSTILE`."""
    tokenizer = engine._model.folder.tokenizer
    prompt = tokenizer.spell(request.prompt)
    result = re.search(r"<\|turn\|>tool\n(\d+)", prompt)
    if "sums" in prompt and not result:
        text = call("add", a=20, b=1 + request.episode % 3)
    elif request.episode % 3 == 2:
        text = HOSTILE
    else:
        text = result[1] if result else "a cat"
    ids = [*tokenizer.encode(text), END]
    return Result(ids, [-1.0] * len(ids), "stop")


def mixed_config(zoo, folder, judge_url):
    judge = config.JudgeReward(judge_url, model="any")
    checker = config.RewardFunction(right_sum, retries=0, on_error="skip")
    data = [
        config.Source([{"prompt": "Name a pet."}], label="chat", rewards=[judge]),
        config.Source([{"prompt": "sums: 20 + 1", "answer": "21"}], label="sums", rewards=[checker], tools=[add]),
        config.Source([{"prompt": "Find a pet."}], label="agent", agent=two_questions),
        config.Source([{"prompt": "What purrs?"}], label="riddle", environment=Riddle, max_turns=2),
    ]
    rollout = {"prompts_per_step": 4, "samples_per_prompt": 3, "max_new_tokens": 80, "stop_token_ids": None}
    return agent_config(
        config.GRPO,
        zoo,
        folder,
        rollout=rollout,
        data=data,
        eval_data=data,
        steps=3,
        kl=config.KL(0.0),
        checkpoint=config.Checkpoint(1, keep=3),
    )


def make_mixed_run(zoo, folder):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Judge))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(JaxEngine, "sample", scripted_sample)
        return jaxrlhf.run(mixed_config(zoo, folder, f"http://127.0.0.1:{server.server_port}")).parent
