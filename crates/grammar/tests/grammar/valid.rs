//! JSON Schema's keywords, straight from their definitions.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::Value;

pub fn is_valid(root: &Value, schema: &Value, value: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return *schema == true };
    let fits = |schema: &Value, value: &Value| is_valid(root, schema, value);
    keywords.iter().all(|(keyword, given)| {
        let list = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
        let fitting = || list.iter().filter(|schema| fits(schema, value)).count();
        let bound = given.as_f64().unwrap_or_default();
        match (keyword.as_str(), value) {
            ("$ref", _) => fits(root.pointer(&given.as_str().unwrap()[1..]).unwrap(), value),
            ("type", _) => list.iter().any(|name| is_of_type(name.as_str().unwrap(), value)),
            ("enum", _) => list.contains(value),
            ("const", _) => given == value,
            ("allOf", _) => fitting() == list.len(),
            ("anyOf", _) => fitting() > 0,
            ("oneOf", _) => fitting() == 1,
            ("minimum", Value::Number(number)) => number.as_f64().unwrap() >= bound,
            ("exclusiveMinimum", Value::Number(number)) => number.as_f64().unwrap() > bound,
            ("maximum", Value::Number(number)) => number.as_f64().unwrap() <= bound,
            ("minLength", Value::String(text)) => text.chars().count() as f64 >= bound,
            ("maxLength", Value::String(text)) => text.chars().count() as f64 <= bound,
            ("pattern", Value::String(text)) => {
                regex::Regex::new(given.as_str().unwrap()).unwrap().is_match(text)
            }
            ("format", Value::String(text)) => has_format(given.as_str().unwrap(), text),
            ("minItems", Value::Array(items)) => items.len() as f64 >= bound,
            ("maxItems", Value::Array(items)) => items.len() as f64 <= bound,
            ("items", Value::Array(items)) => items.iter().all(|item| fits(given, item)),
            ("required", Value::Object(fields)) => {
                list.iter().all(|key| fields.contains_key(key.as_str().unwrap()))
            }
            ("properties", Value::Object(fields)) => {
                fields.iter().all(|(key, field)| given.get(key).is_none_or(|schema| fits(schema, field)))
            }
            ("additionalProperties", Value::Object(fields)) => fields
                .iter()
                .all(|(key, field)| schema["properties"].get(key).is_some() || fits(given, field)),
            _ => true,
        }
    })
}

fn is_of_type(name: &str, value: &Value) -> bool {
    match name {
        "null" => value.is_null(),
        "boolean" => value.is_boolean(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "string" => value.is_string(),
        "array" => value.is_array(),
        _ => value.is_object(),
    }
}

fn has_format(name: &str, text: &str) -> bool {
    match name {
        "ipv4" => text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
        "uuid" => text.split('-').map(str::len).eq([8, 4, 4, 4, 12]),
        "date" => {
            let parts: Vec<usize> = text.split('-').map(|part| part.parse().unwrap()).collect();
            let [year, month, day] = parts[..] else { return false };
            let leap = year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
            let days = [0, 31, 28 + usize::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
            (1..=days[month]).contains(&day)
        }
        _ => true,
    }
}
