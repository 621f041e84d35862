"""Anthropic's SDK on /v1/messages."""

import anthropic
import pytest

from weather import ANSWER, ARGUMENTS, CONTEXT, GREETING, REPORT, RESULT, THOUGHT, Forecast, Report, user

PROMPT = {"model": "any", "thinking": {"type": "adaptive"}, "system": "Be brief."}
ASK = {**PROMPT, "max_tokens": 1000}
TOOLS = [{"name": "Forecast", "input_schema": Forecast.model_json_schema(), "strict": True}]


def test_a_stream_adds_up_to_the_whole_answer(server):
    messages = server.anthropic().messages
    whole = messages.create(**ASK, messages=user("Slowly!"))
    with messages.stream(**ASK, messages=user("Slowly!")) as stream:
        assert "".join(stream.text_stream) == GREETING
        streamed = stream.get_final_message()
    tokens = messages.count_tokens(**PROMPT, messages=user("Slowly!")).input_tokens
    for message in whole, streamed:
        [thinking, text] = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, GREETING, "end_turn")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == tokens
    assert streamed.content[0].signature == whole.content[0].signature != ""
    assert (streamed.usage.input_tokens, streamed.usage.output_tokens) == (1, whole.usage.output_tokens)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip(server, display):
    messages = server.anthropic().messages
    ask = {**ASK, "thinking": {"type": "adaptive", "display": display}}
    ask["tools"] = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    turns = user("Forecast?")
    with messages.stream(**ask, messages=turns) as stream:
        first = stream.get_final_message()
    [thinking, call] = first.content
    assert thinking.thinking == ("" if display == "omitted" else THOUGHT)
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "Forecast", ARGUMENTS)

    turns.append({"role": "assistant", "content": first.content})
    turns.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    )
    assert messages.create(**ask, messages=turns).content[-1].text == ANSWER


def test_structured_output(server):
    messages = server.anthropic().messages
    assert messages.parse(**ASK, messages=user("Report!"), output_format=Report).parsed_output == Report(
        **REPORT
    )
    with messages.stream(**ASK, messages=user("Report!"), output_format=Report) as stream:
        assert stream.get_final_message().parsed_output == Report(**REPORT)


def test_the_last_turn_is_continued(server):
    turns = [*user("A tale, please."), {"role": "assistant", "content": "Once upon"}]
    message = server.anthropic().messages.create(**ASK, messages=turns, stop_sequences=["."])
    assert [block.text for block in message.content] == [" a time"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")


def test_a_call_that_is_cut_anywhere_reads_the_same_streamed_and_whole(server):
    messages = server.anthropic().messages
    ask = {**PROMPT, "messages": user("Forecast?"), "tools": [{**TOOLS[0], "strict": False}]}
    inputs = []
    for limit in range(0, messages.create(**ask, max_tokens=1000).usage.output_tokens, 3):
        whole = messages.create(**ask, max_tokens=limit)
        with messages.stream(**ask, max_tokens=limit) as stream:
            streamed = stream.get_final_message()
        assert whole.stop_reason == streamed.stop_reason == "max_tokens"
        calls = [
            [it.input for it in message.content if it.type == "tool_use"] for message in (whole, streamed)
        ]
        assert calls[0] == calls[1]
        inputs += calls[0]
    assert {} in inputs and {"city": ARGUMENTS["city"]} in inputs


def test_the_model_is_listed(server):
    assert [model.id for model in server.anthropic().models.list()] == ["scripted"]


def test_errors(server):
    messages = server.anthropic().messages
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.anthropic("wrong").messages.create(**ASK, messages=user("Hello!"))
    assert refusal.value.body["error"]["type"] == "authentication_error"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]"):
        messages.create(**ASK, messages=[{"role": "user", "content": [image]}])
    tokens = messages.count_tokens(**PROMPT, messages=user("Hello! " * CONTEXT)).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > {CONTEXT} maximum"
    ):
        messages.create(**ASK, messages=user("Hello! " * CONTEXT), stream=True)
    with pytest.raises(anthropic.RateLimitError):
        messages.create(**ASK, messages=user("Busy?"))
    with pytest.raises(anthropic.InternalServerError, match="the drive is gone"):
        messages.create(**ASK, messages=user("Fail!"))
    with pytest.raises(anthropic.APIStatusError, match="the drive is gone"):
        list(messages.create(**ASK, messages=user("Fail!"), stream=True))
