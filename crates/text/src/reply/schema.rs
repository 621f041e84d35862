//! Which types of JSON a tool's schema allows an argument.

use std::collections::HashSet;

use serde_json::Value;

/// A set of JSON's types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Types(u8);

impl Types {
    pub const STRING: Self = Self(1);
    pub const INTEGER: Self = Self(2);
    pub const FRACTION: Self = Self(4);
    pub const BOOLEAN: Self = Self(8);
    pub const NULL: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub const ANY: Self = Self(127);

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Any, if the schema does not say.
    pub fn of_argument(parameters: &Value, key: &str) -> Self {
        let objects = alternatives(parameters, vec![parameters]);
        let mut schemas: Vec<_> = objects.iter().filter_map(|it| it["properties"].get(key)).collect();
        if schemas.is_empty() {
            schemas.extend(objects.iter().filter_map(|it| it.get("additionalProperties")));
        }
        let stated = alternatives(parameters, schemas).into_iter().flat_map(|schema| {
            let names =
                schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
            let nullable = (schema["nullable"] == true).then_some(Self::NULL);
            names.iter().filter_map(Self::named).chain(values.map(Self::of_value)).chain(nullable)
        });
        stated.reduce(|a, b| Self(a.0 | b.0)).unwrap_or(Self::ANY)
    }

    fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()? {
            "string" => Self::STRING,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "boolean" => Self::BOOLEAN,
            "null" => Self::NULL,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    fn of_value(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(number) if number.is_f64() => Self::NUMBER,
            Value::Number(_) => Self::INTEGER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }
}

/// The schemas, with all that they combine or refer to. Each is visited once, so cycles do no harm.
fn alternatives<'a>(root: &'a Value, mut pending: Vec<&'a Value>) -> Vec<&'a Value> {
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    while let Some(schema) = pending.pop() {
        if seen.insert(std::ptr::from_ref(schema)) {
            found.push(schema);
            pending.extend(
                ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten(),
            );
            pending.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
        }
    }
    found
}
