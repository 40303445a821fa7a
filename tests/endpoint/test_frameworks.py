"""The manual's agents, and their frameworks' other ways of asking, against scripted replies."""

import asyncio

import pytest

from tests.endpoint.helpers import KEY, MODEL, QUESTION, call, manual, result, says

ADDS = says("", reasoning_content="I need the tool.", tool_calls=[call("call_1", a=2, b=3)])


def arguments(script):
    return {"base_url": script.url, "api_key": KEY, "model": MODEL, "prompt": [QUESTION], "answer": "5"}


@pytest.mark.parametrize("name", ["with_openai", "with_anthropic", "with_agents_sdk"])
def test_the_manuals_agents_send_back_the_reply_and_the_tools_result(script, name):
    script.replies = [ADDS, says("It is 5.")]
    assert asyncio.run(manual()[name](**arguments(script))) == 1
    first, second = script.chats
    assert second.messages == [QUESTION, ADDS.message, result("call_1", "5")]
    assert second.tools == first.tools
    assert [*first.tools[0]["function"]["parameters"]["properties"]] == ["a", "b"]


@pytest.mark.parametrize("route", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_streams_on_both_routes(script, route):
    import agents

    async def play():
        async with manual()["new_client"](script.url, KEY) as client:
            model = getattr(agents, route)(MODEL, client)
            tools = [agents.function_tool(manual()["add"])]
            settings = agents.ModelSettings(include_usage=True)
            agent = agents.Agent("Adder", model=model, tools=tools, model_settings=settings)
            run = agents.Runner.run_streamed(agent, [QUESTION], run_config=agents.RunConfig(tracing_disabled=True))
            async for _ in run.stream_events():
                pass
        return run

    adds = says("I add.", tool_calls=[call("call_1", a=2, b=3), call("call_2", a=1, b=1)])
    script.replies = [adds, says("It is 5.", reasoning_content="Done.")]
    run = asyncio.run(play())
    assert run.final_output == "It is 5."
    assert run.context_wrapper.usage.output_tokens == 14
    assert script.chats[1].messages == [QUESTION, adds.message, result("call_1", "5"), result("call_2", "2")]


def test_smolagents_calls_tools_once_it_is_told_not_to_force_them(script):
    import smolagents

    script.replies = [ADDS, says("", tool_calls=[call("call_2", "final_answer", answer="5")])]
    assert manual()["with_smolagents"](**arguments(script)) == 1
    assert script.chats[1].messages[-1] == {"role": "user", "content": "Observation:\n5"}
    assert "Observation:" in script.chats[1].stop
    forcing = smolagents.ToolCallingAgent([], smolagents.OpenAIModel(MODEL, script.url, KEY), verbosity_level=-1)
    with pytest.raises(smolagents.AgentGenerationError, match='Set it to "auto"'):
        forcing.run("Add.")


def test_smolagents_streams_code(script):
    import smolagents

    script.replies = [says("<code>final_answer(2 + 3)", stop_string="</code>")]
    model = smolagents.OpenAIModel(MODEL, script.url, KEY)
    assert smolagents.CodeAgent([], model, stream_outputs=True, verbosity_level=-1).run("Add.") == 5
