"""Who gets an answer, and what happens to connections."""

import asyncio
import os
import resource
import socket
import threading

import httpx
import pytest

from jaxrlhf.errors import UserError
from jaxrlhf.rollout.endpoint.server import Endpoint
from jaxrlhf.runtime import runner
from tests.endpoint.helpers import KEY, MODEL, QUESTION, TLS, Script, says

BODY = {"model": MODEL, "messages": [QUESTION]}


def post(script, headers=(), path="/chat/completions", **options):
    headers = {"Authorization": f"Bearer {KEY}"} | dict(headers)
    return httpx.post(script.url + path, headers=headers, verify=TLS, trust_env=False, **options or {"json": BODY})


def async_client(url, key, **options):
    import openai

    http_client = openai.DefaultAsyncHttpxClient(verify=TLS)
    return openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http_client, **options)


def on_loop(coroutine):
    return runner.start(coroutine).result(120)


def test_only_a_request_with_the_key_and_this_machines_name_is_answered(script):
    script.replies = [says("5")] * 2
    assert script.url.startswith("http://127.0.0.1:")
    assert httpx.post(script.url + "/messages", json=BODY, trust_env=False).status_code == 401
    assert post(script, {"Host": "127.0.0.1.invalid"}).status_code == 403
    assert post(script, {"Origin": "http://page.invalid"}).status_code == 403
    assert post(script, path="/embeddings").status_code == 404
    assert post(script, {"Content-Encoding": "gzip"}).status_code == 400
    assert not script.chats
    assert post(script, {"Host": "localhost:8000"}).status_code == 200
    assert post(script, {"x-api-key": "one from the environment"}).status_code == 200


def test_a_long_conversation_is_read_and_a_huge_body_is_refused(script):
    script.replies = [says("5")]
    long = {"role": "user", "content": "x" * (8 << 20)}
    assert post(script, json={"messages": [long]}).status_code == 200
    assert script.chats[0].messages == [long]
    assert post(script, content=b" " * (33 << 20)).status_code == 413


def test_a_client_that_gives_up_cancels_its_replier_and_its_retry_is_marked(script):
    cancelled = threading.Event()

    async def hang(chat):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    script.replies = [hang, says("5")]
    answer = on_loop(async_client(script.url, KEY, timeout=1).chat.completions.create(**BODY))
    assert answer.choices[0].message.content == "5"
    assert cancelled.wait(10)
    assert [chat.is_retry for chat in script.chats] == [False, True]


def test_closing_ends_open_requests_and_frees_the_port():
    import openai

    async def scenario():
        asked = asyncio.Event()

        async def hang(chat):
            asked.set()
            await asyncio.Event().wait()

        endpoint = Endpoint(MODEL, lambda key: hang)
        url = await endpoint.start()
        port = httpx.URL(url).port
        with pytest.raises(UserError, match=f"Cannot listen on port {port}"):
            await Endpoint(MODEL, {}.get).start(port)
        request = asyncio.ensure_future(async_client(url, KEY, max_retries=0).chat.completions.create(**BODY))
        await asked.wait()
        await endpoint.close()
        with pytest.raises(openai.APIConnectionError):
            await request
        assert await endpoint.start(port) == url
        await endpoint.close()

    on_loop(scenario())


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_gets_no_request(variable, monkeypatch):
    async def scenario():
        endpoint = Endpoint(MODEL, {KEY: script}.get)
        client = async_client(await endpoint.start(), KEY, max_retries=0, timeout=5)
        await client.chat.completions.create(**BODY)
        await endpoint.close()

    script = Script()
    script.replies = [says("5")]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = {variable: f"http://127.0.0.1:{proxy.getsockname()[1]}", "NO_PROXY": "inner.invalid"}
        monkeypatch.setattr(os, "environ", environment)
        on_loop(scenario())
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert environment["no_proxy"] == environment["NO_PROXY"] == "inner.invalid,127.0.0.1"


@pytest.mark.slow
def test_1024_episodes_wait_at_once_under_the_usual_limit_on_open_files():
    keys = [f"key-{number}" for number in range(1024)]

    async def scenario():
        everyone = asyncio.Barrier(len(keys))

        def replier_for(key):
            async def reply(chat):
                await everyone.wait()
                return says(key)

            return reply

        async def episode(key):
            answer = await async_client(url, key).chat.completions.create(**BODY)  # It is never closed.
            return answer.choices[0].message.content

        endpoint = Endpoint(MODEL, replier_for)
        url = await endpoint.start()
        answers = await asyncio.gather(*map(episode, keys))
        await endpoint.close()
        return answers

    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, usual[1]))
    try:
        assert on_loop(scenario()) == keys
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
