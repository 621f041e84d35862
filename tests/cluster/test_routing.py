"""Through the router, a client gets what a single worker would give it."""

import json

import pytest

from rig import CHAT, QWEN, V4, Rig, answer, chat, lasting, together, total, words

CLIENTS = 32
ROUTES = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string", "maxLength": 4}, "lines": {"enum": [1, 20]}},
    "required": ["path"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS, "strict": True}}]


def turns(route, seed, count):
    """The requests of a conversation, each of which begins with the one before."""
    messages = [{"role": "user", "content": words(seed, 300)}]
    for turn in range(count):
        text = "".join(message["content"] for message in messages)
        yield {"model": "model", "temperature": 0} | {
            CHAT: {"messages": messages, "max_tokens": 5, "logprobs": True},
            "/v1/completions": {"prompt": text, "max_tokens": 5, "logprobs": 2},
            "/v1/responses": {"input": messages, "max_output_tokens": 5, "store": False},
            "/v1/messages": {"messages": messages, "max_tokens": 5},
        }[route]
        messages = messages + [{"role": role, "content": words(turn, 20)} for role in ("assistant", "user")]


@pytest.fixture(scope="module", params=[V4, QWEN])
def apart(request, tmp_path_factory):
    with Rig(request.param, tmp_path_factory.mktemp("apart")) as rig:
        prefill = rig.worker()
        decoders = [rig.worker(peers=[prefill]) for _ in range(2)]
        yield rig, rig.router([prefill], decoders), prefill, decoders


def converse(service, client):
    """Every fourth client has a tool called, and sends its result. Returns the answers."""
    body = chat(client, 10 + 13 * client, temperature=client % 3 * 0.6, max_tokens=12 + client)
    if client % 4:
        return [answer(service, CHAT, body | {"stream": client % 2 == 1})]
    calling = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
    body = chat(client, 10, **calling)
    first = service.ask(CHAT, body)
    [choice] = first["choices"]
    [call] = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls" and "path" in json.loads(call["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": words(client, 20)}
    body |= {
        "messages": [*body["messages"], choice["message"], result],
        "tool_choice": "auto",
        "max_tokens": 8,
    }
    return [lasting(first), answer(service, CHAT, body)]


def test_32_clients_get_the_tokens_and_logprobs_of_one_worker(apart):
    rig, router, prefill, decoders = apart
    before = total(decoders, "prefill_tokens_total")
    answers = together(lambda client: converse(router, client), range(CLIENTS))
    for client, got in enumerate(answers):
        assert got == converse(rig.alone, client) and '"logprob": -' in json.dumps(got), client

    assert total(decoders, "prefill_tokens_total") - before == sum(map(len, answers))
    assert all(decoder.metrics()["handoffs_received_total"] > 0 for decoder in decoders)
    assert prefill.metrics()["prefill_tokens_total"] > 5000
    assert prefill.metrics()["generated_tokens_total"] == total(decoders, "handoff_failures_total") == 0
    rig.check_nothing_is_held()


@pytest.mark.parametrize("route", ROUTES)
def test_every_api_hands_off(apart, route):
    rig, router, _, decoders = apart
    before = total(decoders, "prefill_tokens_total")
    for stream, body in zip([False, True], turns(route, route, 2), strict=True):
        body |= {"stream": stream}
        assert answer(router, route, body) == answer(rig.alone, route, body)
    assert total(decoders, "prefill_tokens_total") - before == 2
    rig.check_nothing_is_held()


@pytest.mark.parametrize("case", [V4, QWEN])
def test_replicas_find_earlier_turns_in_their_caches(case, tmp_path):
    with Rig(case, tmp_path) as rig:
        replicas = [rig.worker() for _ in range(2)]
        router = rig.router([], replicas)
        conversations = [(it, list(turns(it, f"{it}{seed}", 3))) for seed in range(2) for it in ROUTES]
        together(lambda it: router.ask(it[0], it[1][0]), conversations)
        assert all(replica.metrics()["prefill_tokens_total"] > 0 for replica in replicas)
        for turn in (1, 2):
            for route, bodies in conversations:
                body = bodies[turn] | {"stream": turn == 2}
                before = total(replicas, "cached_tokens_total")
                assert answer(router, route, body) == answer(rig.alone, route, body)
                assert total(replicas, "cached_tokens_total") - before >= 256, (route, turn)
        rig.check_nothing_is_held()
