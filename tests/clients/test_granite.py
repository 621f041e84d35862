"""Real Granite, unscripted. The prompts ask for neither calls nor JSON, so constraints must give them."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from harness import FETCHED, ROOT, serve
from weather import user

CHAT = user("I live in Paris. Say hello to me.")
QUESTION = user("What is the capital of France, and is it in Europe?")


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: Literal["Paris", "Rome"]


class Capital(pydantic.BaseModel):
    city: str
    in_europe: bool


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    command = [ROOT / "target/debug/forebay", "serve", FETCHED / "granite-q4km.gguf", "--context", "2048"]
    with serve(command, tmp_path_factory.mktemp("granite")) as server:
        yield server


def test_chat(granite):
    chat = granite.openai().chat.completions
    ask = {"model": "any", "temperature": 0, "max_tokens": 100}
    tools = [openai.pydantic_function_tool(Weather)]
    with chat.stream(**ask, messages=CHAT, tools=tools, tool_choice="required") as stream:
        [choice] = stream.get_final_completion().choices
    call = choice.message.tool_calls[0]
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))

    messages = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "23 degrees"}]
    assert "23" in chat.create(**ask, messages=messages, tools=tools).choices[0].message.content
    parsed = chat.parse(**ask, messages=QUESTION, response_format=Capital).choices[0].message.parsed
    assert parsed == Capital(city="Paris", in_europe=True)


def test_responses(granite):
    responses = granite.openai().responses
    ask = {"model": "any", "temperature": 0, "max_output_tokens": 100}
    tools = [{"type": "function", "name": "Weather", "parameters": Weather.model_json_schema()}]
    with responses.stream(**ask, input=CHAT, tools=tools, tool_choice="required") as stream:
        call = stream.get_final_response().output[0]
    assert (call.name, json.loads(call.arguments)) == ("Weather", {"city": "Paris"})
    parsed = responses.parse(**ask, input=QUESTION, text_format=Capital).output_parsed
    assert parsed == Capital(city="Paris", in_europe=True)


def test_messages(granite):
    messages = granite.anthropic().messages
    ask = {"model": "any", "max_tokens": 100, "extra_body": {"temperature": 0}}
    tools = [{"name": "Weather", "input_schema": Weather.model_json_schema()}]
    with messages.stream(**ask, messages=CHAT, tools=tools, tool_choice={"type": "any"}) as stream:
        message = stream.get_final_message()
    call = message.content[0]
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "Weather", {"city": "Paris"})
    parsed = messages.parse(**ask, messages=QUESTION, output_format=Capital).parsed_output
    assert parsed == Capital(city="Paris", in_europe=True)


def test_no_tokens_at_all_only_fill_the_cache(granite):
    messages = granite.anthropic().messages
    ask = {"model": "any", "messages": user("Name a colour. " * 20)}
    first = messages.create(**ask, max_tokens=0)
    assert (first.content, first.usage.output_tokens) == ([], 0)
    assert messages.create(**ask, max_tokens=1).usage.input_tokens < first.usage.input_tokens / 4
