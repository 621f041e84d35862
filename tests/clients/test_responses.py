"""OpenAI's SDK on /v1/responses."""

import json

import openai
import pytest

from weather import ANSWER, ARGUMENTS, CONTEXT, GREETING, REPORT, RESULT, THOUGHT, Forecast, Report, user

ASK = {"model": "any", "reasoning": {"effort": "medium"}}


def test_a_stream_adds_up_to_the_whole_answer(server):
    responses = server.openai().responses
    ask = {**ASK, "input": "Slowly!", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    whole = responses.create(**ask)
    with responses.stream(**ask) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in whole, streamed:
        assert (response.status, response.output_text) == ("completed", GREETING)
        assert response.output[0].content[0].text == THOUGHT
    assert streamed.output[1].content[0].logprobs == whole.output[1].content[0].logprobs != []
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:3]] == ["response.created"] + 2 * ["response.in_progress"]
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1] == GREETING


def test_a_tool_round_trip(server):
    responses = server.openai().responses
    ask = {**ASK, "tools": [openai.pydantic_function_tool(Forecast), {"type": "web_search"}]}
    items = user("Forecast?")
    with responses.stream(**ask, input=items) as stream:
        first = stream.get_final_response()
    [_, call] = first.output
    assert (call.name, call.parsed_arguments) == ("Forecast", Forecast(**ARGUMENTS))

    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert responses.parse(**ask, input=items).output_text == ANSWER


def test_a_custom_tool_in_a_namespace(server):
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "custom", "name": "ask"}]}
    ]
    with server.openai().responses.stream(**ASK, input="Custom?", tools=tools) as stream:
        [_, call] = stream.get_final_response().output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "sky",
        "ask",
        'Say "when"',
    )


def test_structured_output(server):
    responses = server.openai().responses
    assert responses.parse(**ASK, input="Report!", text_format=Report).output_parsed == Report(**REPORT)
    with responses.stream(**ASK, input="Report!", text_format=Report) as stream:
        assert stream.get_final_response().output_parsed == Report(**REPORT)


def test_a_call_that_is_cut_short_can_be_replayed(server):
    responses = server.openai().responses
    ask = {
        **ASK,
        "tools": [{"type": "function", "name": "Forecast", "parameters": Forecast.model_json_schema()}],
    }
    call = responses.create(**ask, input="Forecast?").output[-1]
    for limit in range(8, 80):
        last = list(responses.create(**ask, input="Forecast?", max_output_tokens=limit, stream=True))[-1]
        assert (last.type, last.response.incomplete_details.reason) == (
            "response.incomplete",
            "max_output_tokens",
        )
        cut = last.response.output[-1]
        if cut.type == "function_call" and "Z" in cut.arguments:
            break
    assert cut.status == "incomplete" and call.arguments.startswith(cut.arguments)
    with pytest.raises(ValueError):
        json.loads(cut.arguments)
    result = {"type": "function_call_output", "call_id": cut.call_id, "output": RESULT}
    assert responses.create(**ask, input=[*user("Forecast?"), cut, result]).output_text == ANSWER


def test_errors(server):
    responses = server.openai().responses
    with pytest.raises(openai.AuthenticationError):
        server.openai("wrong").responses.create(**ASK, input="Hello!")
    with pytest.raises(openai.BadRequestError, match="stores nothing") as refusal:
        responses.create(**ASK, input="Hello!", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**ASK, input="Hello! " * CONTEXT, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.RateLimitError):
        responses.create(**ASK, input="Busy?")
    with pytest.raises(openai.InternalServerError, match="the drive is gone"):
        responses.create(**ASK, input="Fail!")
    with responses.stream(**ASK, input="Fail!") as stream:
        last = list(stream)[-1]
    assert last.type == "response.failed" and "the drive is gone" in last.response.error.message
