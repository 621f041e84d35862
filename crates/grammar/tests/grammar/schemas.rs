//! Schemas as clients send them, and beyond the limits.

use serde_json::{Value, json};

pub const SAFE: i64 = 9_007_199_254_740_991;

pub fn usual() -> Vec<Value> {
    let object = |properties: Value, required: Value| json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    let mut tree = object(
        json!({
            "z": {"$ref": "#/$defs/a~1b"},
            "tree": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
            "again": {"$ref": "#/properties/z"},
        }),
        json!(["z", "tree"]),
    );
    tree["$defs"] = json!({
        "a/b": {"type": "string", "enum": ["1", "null", "two words", "<\"é\">\n"]},
        "node": object(json!({"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}}), json!([])),
    });
    vec![
        json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {
                "path": {"type": "string", "description": "Where", "format": "path"},
                "offset": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
                "timeout": {"type": "number", "exclusiveMinimum": 0, "maximum": SAFE, "default": 1},
                "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": SAFE},
            },
            "required": ["path", "offset"],
        }),
        tree,
        object(
            json!({
                "short": {"type": "string", "minLength": 2, "maxLength": 5},
                "code": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$|^x"},
                "day": {"type": "string", "format": "date"},
                "host": {"anyOf": [{"type": "string", "format": "ipv4"}, {"const": "localhost"}]},
            }),
            json!(["short", "code", "day"]),
        ),
        object(
            json!({
                "maybe": {"type": ["string", "null"]},
                "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500, "maximum": 600}]},
                "list": {"type": ["string", "array"], "items": {"const": 7}, "minItems": 1},
                "one": {"oneOf": [{"const": true}, {"const": "a"}, {"type": "object", "additionalProperties": false}]},
                "never": false,
            }),
            json!(["maybe", "either", "list", "one"]),
        ),
        json!({"properties": {"a": {"const": 1}}, "required": ["b"], "additionalProperties": {"enum": [2, "c"]}}),
        json!({"type": "object", "properties": {}}),
    ]
}

pub fn on_a_large_stack(work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(64 << 20).spawn(work).unwrap().join().unwrap();
}

pub fn object(properties: usize, each: impl Fn(usize) -> Value) -> Value {
    let properties: Value = (0..properties).map(|index| (format!("p{index}"), each(index))).collect();
    json!({"type": "object", "properties": properties})
}

pub fn chain(links: usize, link: impl Fn(String) -> Value) -> Value {
    let mut definitions: Value =
        (0..links).map(|index| (format!("d{index}"), link(format!("#/$defs/d{}", index + 1)))).collect();
    definitions[format!("d{links}")] = json!({"type": "object"});
    json!({"$defs": definitions, "$ref": "#/$defs/d0"})
}

pub fn refused() -> Vec<(Value, &'static str)> {
    let choice =
        |index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    vec![
        (json!({"type": "text"}), "`type` cannot be \"text\""),
        (json!({"type": "object", "properties": 3}), "`properties` cannot be 3"),
        (json!({"anyOf": [7]}), "a schema must be an object or a boolean"),
        (json!({"type": "array", "uniqueItems": true}), "`uniqueItems` is not supported"),
        (json!({"$ref": "https://example.com/schema"}), "leads nowhere within it"),
        (json!({"$ref": "#/$defs/missing"}), "leads nowhere within it"),
        (json!({"$ref": "#"}), "leads back to itself"),
        (
            json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}),
            "leads back to itself",
        ),
        (json!(false), "Unsatisfiable"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"type": "string", "pattern": "(?=a)é"}), "not a plain regular expression"),
        (json!({"type": "string", "pattern": "a".repeat(5000)}), "at most 4096 bytes"),
        (json!({"type": "array", "minItems": u64::MAX}), "`minItems` cannot be"),
        (json!({"oneOf": [{"type": "string"}, {"type": "string", "minLength": 1}]}), "oneOf"),
        (json!({"enum": (0..20_000).collect::<Value>()}), "too large"),
        (json!({"const": "a".repeat(300_000)}), "too large"),
        (object(1001, |_| json!({})), "at most 1000 properties"),
        (chain(200, |next| json!({"$ref": next})), "more than 128 levels"),
        (chain(40, |next| object(2, |_| json!({"type": "object", "$ref": next}))), "expands"),
        (json!({"allOf": (0..40).map(choice).collect::<Value>()}), "expands"),
        (
            object(1000, |index| json!({"type": "string", "pattern": format!(r"^\p{{L}}{index}\p{{Lu}}+$")})),
            "256 patterns",
        ),
    ]
}
