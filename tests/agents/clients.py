"""Agents on OpenAI's client. Other processes import it too."""

import asyncio
import json
import ssl

import openai

from tests.agents.helpers import add

ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
TLS = ssl.create_default_context()


def user(text):
    return {"role": "user", "content": text}


class Client:
    def __init__(self, base_url, api_key, **options):
        connections = openai.DefaultAsyncHttpxClient(verify=TLS)
        self.openai = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections, **options)

    async def __call__(self, messages, **options):
        return (await self.openai.chat.completions.create(model="actor", messages=messages, **options)).choices[0]

    async def say(self, messages, **options):
        return (await self(messages, **options)).message.model_dump()


async def echo(base_url, api_key, prompt):
    """Plays as the environment `Echo` does."""
    client, reward = Client(base_url, api_key), 0
    for _ in range(3):
        message = await client.say(prompt, temperature=0)
        size = len(message["content"])
        reward += size % 3 / 2
        prompt += [message, user(message["content"][:3] + "cat " * (size % 4 * 3))]
    return reward


async def delegate(base_url, api_key, prompt):
    """Four branches: a conversation, a fork of it, a sub-agent beside it, and a fresh start from a summary."""
    client = Client(base_url, api_key)
    first = await client.say(prompt)
    second = await client.say([*prompt, first, user("more")])
    others = await asyncio.gather(client.say([*prompt, first, user("less")]), client.say([user("help")]))
    last = await client.say([user("So far: " + second["content"][:3])])
    return {"score": len(last["content"]) % 3, "helped": len(others[1]["content"])}


async def use_tools(base_url, api_key, prompt):
    client = Client(base_url, api_key)
    while True:
        message = await client.say(prompt, tools=[ADD])
        if not message["tool_calls"]:
            return {"ok": 1, "no": -2}[message["content"]]
        prompt.append(message)
        for call in message["tool_calls"]:
            result = add(**json.loads(call["function"]["arguments"]))
            prompt.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
