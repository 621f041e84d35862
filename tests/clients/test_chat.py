"""OpenAI's SDK on /v1/chat/completions, /v1/completions and /v1/models."""

import openai
import pytest

from weather import ANSWER, ARGUMENTS, CONTEXT, GREETING, REPORT, RESULT, THOUGHT, Forecast, Report, user

ASK = {"model": "any", "reasoning_effort": "medium"}


def test_a_stream_adds_up_to_the_whole_answer(server):
    chat = server.openai().chat.completions
    ask = {**ASK, "messages": user("Slowly!"), "stop": None, "temperature": None, "logprobs": True}
    whole = chat.create(**ask)
    with chat.stream(**ask, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for completion in whole, streamed:
        [choice] = completion.choices
        message = choice.message
        assert (message.role, message.reasoning_content, message.content) == ("assistant", THOUGHT, GREETING)
        assert choice.finish_reason == "stop"
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content != []
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_tool_round_trip(server):
    chat = server.openai().chat.completions
    ask = {**ASK, "tools": [openai.pydantic_function_tool(Forecast)]}
    messages = user("Forecast?")
    with chat.stream(**ask, messages=messages) as stream:
        first = stream.get_final_completion()
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Forecast")
    assert call.function.parsed_arguments == Forecast(**ARGUMENTS)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert chat.create(**ask, messages=messages).choices[0].message.content == ANSWER


def test_structured_output(server):
    completion = server.openai().chat.completions.parse(
        **ASK, messages=user("Report!"), response_format=Report
    )
    assert completion.choices[0].message.parsed == Report(**REPORT)


def test_text_is_completed(server):
    completions = server.openai().completions
    whole = completions.create(model="any", prompt="Once upon", logprobs=2)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" a time.", "stop")
    # The SDK's type for a chunk wants a finish reason in each, which OpenAI does not send either.
    lenient = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.openai().api_key).completions
    chunks = list(lenient.create(model="any", prompt="Once upon", stop=" time", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " a"
    assert chunks[-1].choices[0].finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        completions.create(model="any", prompt="Once upon", max_tokens=-5)


def test_the_model_is_listed(server):
    assert [model.id for model in server.openai().models.list()] == ["scripted"]


def test_errors(server):
    chat = server.openai().chat.completions
    with pytest.raises(openai.AuthenticationError):
        server.openai("wrong").chat.completions.create(**ASK, messages=user("Hello!"))
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(**ASK, messages=user("Hello!"), temperature=9)
    assert refusal.value.param == "temperature"
    with pytest.raises(
        openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens"
    ) as refusal:
        chat.create(**ASK, messages=user("Hello! " * CONTEXT), stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.RateLimitError):
        chat.create(**ASK, messages=user("Busy?"))
    with pytest.raises(openai.InternalServerError, match="the drive is gone"):
        chat.create(**ASK, messages=user("Fail!"))
    with pytest.raises(openai.APIError, match="the drive is gone"):
        list(chat.create(**ASK, messages=user("Fail!"), stream=True))
