//! The server's plumbing and OpenAI's completions, as a client on a socket sees them.

mod chat;
mod completions;
mod fields;
mod guards;
mod lifecycle;
mod limits;
mod messages;
mod page;
mod responses;
#[path = "../support/rig.rs"]
mod rig;
mod routes;

use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// A chat of one message, with more fields.
fn hello(more: Value) -> Value {
    rig::with(&json!({"model": "any name", "messages": [{"role": "user", "content": "Hello"}]}), more)
}

/// Asks for a whole answer and for a stream, and returns the first if the second adds up to it.
#[track_caller]
fn both_ways(server: &rig::Server, path: &str, body: &Value) -> Value {
    let whole = server.post(path, body).json(200);
    let streamed = rig::with(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let answer = server.post(path, &streamed);
    assert!(answer.body.ends_with("\n\ndata: [DONE]\n\n"));
    let mut chunks = answer.events();
    let last = chunks.pop().unwrap();
    assert_eq!(last["choices"], json!([]));
    for count in ["prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details"] {
        assert_eq!(last["usage"][count], whole["usage"][count]);
    }

    let mut sum = json!([]);
    for chunk in &chunks {
        assert_eq!((&chunk["id"], &chunk["model"]), (&last["id"], &whole["model"]));
        assert_eq!(chunk["object"], if path == CHAT { "chat.completion.chunk" } else { "text_completion" });
        assert_eq!(chunk.get("usage"), Some(&Value::Null));
        add(&mut sum, &chunk["choices"]);
    }
    sum.as_array_mut().unwrap().sort_by_key(|choice| choice["index"].as_u64());
    assert_eq!(essence(&sum), essence(&whole["choices"]));
    whole
}

/// Accumulates as OpenAI's SDK does: strings and lists grow, and entries with an index are merged.
fn add(sum: &mut Value, delta: &Value) {
    match (sum, delta) {
        (_, Value::Null) => {}
        (Value::String(sum), Value::String(more)) => sum.push_str(more),
        (Value::Object(sum), Value::Object(more)) => {
            more.iter().for_each(|(key, more)| add(sum.entry(key).or_insert(Value::Null), more));
        }
        (Value::Array(sum), Value::Array(more)) => {
            for item in more {
                match sum.iter_mut().find(|old| item["index"].is_u64() && old["index"] == item["index"]) {
                    Some(old) => add(old, item),
                    None => sum.push(item.clone()),
                }
            }
        }
        (sum, _) => *sum = delta.clone(),
    }
}

/// Without nulls and indexes, with random ids as their lengths, and with a delta as a message.
fn essence(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(essence).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, value)| !value.is_null() && *key != "index")
            .map(|(key, value)| match key.as_str() {
                "id" => ("id", value.as_str().unwrap().len().into()),
                "delta" => ("message", essence(value)),
                key => (key, essence(value)),
            })
            .collect(),
        other => other.clone(),
    }
}
