//! Keeps the keywords of a schema that constrain, and gathers what its references lead to.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{Budget, COMBINATIONS, DEFINITIONS, MAX_DEPTH, Schema, too_deep, union};
use crate::brief;

const MAX_PROPERTIES: usize = 1000;
/// No reply is this long, so a higher maximum says nothing.
const MAX_LENGTH: u64 = 1 << 24;

const UNSUPPORTED: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

pub(super) fn read(source: &Value, budget: &mut Budget) -> Result<Schema, String> {
    let before = *budget;
    let mut read = |close| {
        *budget = before;
        let (indices, definitions) = Default::default();
        let mut reader = Reader { source, budget, indices, definitions, close, combined: false };
        let root = reader.schema(source, 0)?;
        Ok::<_, String>((Schema { root, definitions: reader.definitions }, reader.combined))
    };
    let (schema, combined) = read(true)?;
    Ok(if combined { read(false)?.0 } else { schema })
}

struct Reader<'a, 'b> {
    source: &'a Value,
    budget: &'b mut Budget,
    indices: HashMap<*const Value, usize>,
    definitions: Vec<Value>,
    /// Whether an object that lists its properties gets no others.
    close: bool,
    /// Whether objects meet in a combination, where closing them would change what they mean.
    combined: bool,
}

impl Reader<'_, '_> {
    fn schema(&mut self, node: &Value, depth: usize) -> Result<Value, String> {
        self.budget.node(0)?;
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let object = match node {
            Value::Bool(_) => return Ok(node.clone()),
            Value::Object(object) => object,
            _ => return Err("a schema must be an object or a boolean".into()),
        };
        let mut kept = Map::new();
        for (key, value) in object {
            if let Some(value) = self.keyword(key, value, depth + 1)? {
                kept.insert(key.clone(), value);
            }
        }
        let branches = node["oneOf"].as_array().filter(|_| !kept.contains_key("anyOf"));
        if branches.is_some_and(|branches| union::are_apart(self.source, branches)) {
            let branches = kept.shift_remove("oneOf");
            kept.extend(branches.map(|branches| ("anyOf".into(), branches)));
        }

        let has = |keys: &[&str]| keys.iter().filter(|&&key| kept.contains_key(key)).count();
        let shapes = has(&["properties", "required", "additionalProperties", "minProperties"]).min(1);
        self.combined |= shapes + has(&COMBINATIONS) + has(&["$ref", "enum", "const"]) > 1
            || has(&["oneOf", "patternProperties"]) > 0
            || kept.get("allOf").is_some_and(|all| all.get(1).is_some());
        // Left open, a small model makes up properties until its tokens run out.
        let listed = kept.get("properties").and_then(Value::as_object).filter(|listed| !listed.is_empty());
        let mut required =
            kept.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
        let complete = listed.is_some_and(|listed| required.all(|key| listed.contains_key(key)));
        if self.close && complete && has(&["additionalProperties", "minProperties"]) == 0 {
            kept.insert("additionalProperties".into(), false.into());
        }
        Ok(kept.into())
    }

    /// `None` for a keyword that constrains nothing.
    fn keyword(&mut self, key: &str, value: &Value, depth: usize) -> Result<Option<Value>, String> {
        let is_type = |name: &Value| {
            ["null", "boolean", "integer", "number", "string", "array", "object"].iter().any(|it| name == it)
        };
        let fits = match (key, value) {
            // Go writes an empty list so.
            (_, Value::Null) if key != "const" => return Ok(None),
            ("$ref", Value::String(reference)) => return self.reference(reference, depth).map(Some),
            ("properties" | "patternProperties", Value::Object(map)) => {
                if map.len() > MAX_PROPERTIES {
                    return Err(format!("an object may have at most {MAX_PROPERTIES} properties"));
                }
                if key == "patternProperties" {
                    map.keys().try_for_each(|pattern| self.budget.pattern(pattern))?;
                }
                self.budget.node(map.keys().map(String::len).sum())?;
                let entries = map.iter().map(|(name, node)| Ok((name.clone(), self.schema(node, depth)?)));
                return entries.collect::<Result<_, String>>().map(Some);
            }
            ("allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", Value::Array(list)) => {
                return list.iter().map(|node| self.schema(node, depth)).collect::<Result<_, _>>().map(Some);
            }
            ("items" | "additionalItems" | "additionalProperties", _) => {
                return self.schema(value, depth).map(Some);
            }
            ("type", Value::Array(names)) => names.len() <= 7 && names.iter().all(is_type),
            ("type", name) => is_type(name),
            ("required", Value::Array(names)) => {
                names.len() <= MAX_PROPERTIES && names.iter().all(Value::is_string)
            }
            ("enum", Value::Array(_)) | ("const", _) => true,
            ("pattern", Value::String(pattern)) => self.budget.pattern(pattern).map(|()| true)?,
            ("format", Value::String(name)) if crate::raw::format(name).is_some() => true,
            ("maxLength" | "maxItems" | "maxProperties", _) if value.as_f64() > Some(MAX_LENGTH as f64) => {
                return Ok(None);
            }
            ("minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties", _) => {
                // JSON does not tell 5 from 5.0.
                match value.as_f64().filter(|it| it.fract() == 0.0 && (0.0..=MAX_LENGTH as f64).contains(it))
                {
                    Some(length) => return Ok(Some((length as u64).into())),
                    None => false,
                }
            }
            ("minimum" | "maximum" | "multipleOf", _) => value.is_number(),
            ("exclusiveMinimum" | "exclusiveMaximum", _) => value.is_number() || value.is_boolean(),
            (
                "$ref" | "properties" | "patternProperties" | "prefixItems" | "required" | "enum" | "pattern",
                _,
            ) => false,
            _ if COMBINATIONS.contains(&key) => false,
            ("uniqueItems", Value::Bool(false)) => return Ok(None),
            ("propertyNames", _) if *value == json!({"type": "string"}) => return Ok(None),
            _ if UNSUPPORTED.contains(&key) => return Err(format!("`{key}` is not supported; leave it out")),
            _ => return Ok(None),
        };
        if !fits {
            return Err(format!("`{key}` cannot be {}", brief(&value.to_string())));
        }
        if ["enum", "const", "required", "pattern"].contains(&key) {
            self.budget.value(value)?;
        }
        Ok(Some(value.clone()))
    }

    fn reference(&mut self, reference: &str, depth: usize) -> Result<Value, String> {
        let target = reference.strip_prefix('#').and_then(|pointer| self.source.pointer(pointer));
        let target =
            target.ok_or_else(|| format!("the `$ref` {:?} leads nowhere within it", brief(reference)))?;
        let next = self.definitions.len();
        let index = *self.indices.entry(target).or_insert(next);
        if index == next {
            self.definitions.push(Value::Null);
            self.definitions[index] = self.schema(target, depth)?;
        }
        Ok(format!("{DEFINITIONS}{index}").into())
    }
}
