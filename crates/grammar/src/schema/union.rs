//! Finds that no value fits two branches of a `oneOf`. llguidance does so too, but not through references,
//! which is how Pydantic writes a tagged union.

use std::collections::BTreeSet;

use serde_json::Value;

/// These keep the work in proportion to the branches.
const MAX_KEYS_TRIED: usize = 4;
const MAX_TAGS: usize = 64;

/// Whether the branches differ in type, or as objects in the string of a required property.
pub(super) fn are_apart<'a>(source: &'a Value, branches: &'a [Value]) -> bool {
    let (mut kinds, mut objects) = (BTreeSet::new(), Vec::new());
    for branch in branches.iter().map(|branch| follow(source, branch)) {
        match branch["type"].as_str() {
            Some("object") => objects.push(branch),
            Some(kind) if kinds.insert(if kind == "integer" { "number" } else { kind }) => {}
            _ => return false,
        }
    }
    let [first, _, ..] = objects[..] else { return true };
    let tags = |object: &'a Value, key: &str| {
        let property = follow(source, &object["properties"][key]);
        let constant = property.get("const").map(std::slice::from_ref);
        constant.or(property["enum"].as_array().map(Vec::as_slice)).filter(|tags| tags.len() <= MAX_TAGS)
    };
    required(first).filter(|key| tags(first, key).is_some()).take(MAX_KEYS_TRIED).any(|key| {
        let mut seen = BTreeSet::new();
        let mut is_new = |tag: &'a Value| tag.as_str().is_some_and(|tag| seen.insert(tag));
        objects.iter().all(|object| {
            required(object).any(|name| name == key)
                && tags(object, key).is_some_and(|tags| tags.iter().all(&mut is_new))
        })
    })
}

fn required(object: &Value) -> impl Iterator<Item = &str> {
    object["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// What stands beside a reference can only narrow its target.
fn follow<'a>(source: &'a Value, node: &'a Value) -> &'a Value {
    node["$ref"].as_str().and_then(|path| source.pointer(path.strip_prefix('#')?)).unwrap_or(node)
}
