//! A client's JSON schema, checked against the limits.

mod read;
mod size;
mod union;

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

/// Schemas within schemas, references included.
pub(crate) const MAX_DEPTH: usize = 128;
/// Subschemas and listed values, in all of a request's schemas.
const MAX_NODES: usize = 10_000;
/// Their names, values and patterns.
const MAX_TEXT: usize = 256 << 10;
const MAX_PATTERNS: usize = 256;
const MAX_PATTERN: usize = 4096;
/// Nodes once references are copied and combinations multiplied out.
const MAX_WORK: usize = 50_000;
const DEFINITIONS: &str = "#/$defs/";
const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// What a request's schemas have used of the limits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Budget {
    nodes: usize,
    text: usize,
    patterns: usize,
    work: usize,
}

impl Budget {
    fn node(&mut self, text: usize) -> Result<(), String> {
        (self.nodes, self.text) = (self.nodes + 1, self.text + text);
        if self.nodes > MAX_NODES || self.text > MAX_TEXT {
            let limits =
                format!("{MAX_NODES} subschemas and values, and {MAX_TEXT} bytes of names and values");
            return Err(format!("it is too large; a request's schemas may have {limits}"));
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: &str) -> Result<(), String> {
        self.patterns += 1;
        if self.patterns > MAX_PATTERNS || pattern.len() > MAX_PATTERN {
            return Err(format!(
                "a request may have {MAX_PATTERNS} patterns, of at most {MAX_PATTERN} bytes"
            ));
        }
        Ok(())
    }

    fn value(&mut self, value: &Value) -> Result<(), String> {
        self.node(value.as_str().map_or(0, str::len))?;
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.value(item)),
            Value::Object(fields) => {
                fields.iter().try_for_each(|(key, item)| self.node(key.len()).and_then(|()| self.value(item)))
            }
            _ => Ok(()),
        }
    }

    pub fn work(&mut self, nodes: usize) -> Result<(), String> {
        self.work = self.work.saturating_add(nodes);
        if self.work > MAX_WORK {
            let remedy = "use fewer `allOf`, and fewer keywords beside `$ref` and `anyOf`";
            return Err(format!("it expands to over {MAX_WORK} subschemas; {remedy}"));
        }
        Ok(())
    }
}

/// Every `$ref` in it is an index into `definitions`.
pub(crate) struct Schema {
    root: Value,
    definitions: Vec<Value>,
}

impl Schema {
    pub fn new(source: &Value, budget: &mut Budget) -> Result<Self, String> {
        let before = *budget;
        let schema = read::read(source, budget)?;
        schema.check_ends()?;
        for node in schema.definitions.iter().chain([&schema.root]) {
            budget.work(schema.size(node, false, &mut Vec::new(), &mut { before })?.nodes)?;
        }
        Ok(schema)
    }

    /// For a tool's arguments, which are an object.
    pub fn of_arguments(source: &Value, budget: &mut Budget) -> Result<Self, String> {
        let mut schema = Self::new(source, budget)?;
        let is_object = |kind: &Value| kind == "object";
        let fits =
            |kind: &Value| kind.as_array().map_or(is_object(kind), |kinds| kinds.iter().any(is_object));
        let root = schema.root.as_object_mut().filter(|root| root.get("type").is_none_or(fits));
        let root = root.ok_or("its parameters must be the schema of an object")?;
        root.insert("type".into(), "object".into());
        if root.len() == 2 && root.get("properties") == Some(&json!({})) {
            root.insert("additionalProperties".into(), false.into());
        }
        Ok(schema)
    }

    /// Refuses recursion that has no way out, in which a reply would be trapped.
    fn check_ends(&self) -> Result<(), String> {
        let mut ending = vec![false; self.definitions.len()];
        while ending.contains(&false) {
            let known = ending.clone();
            // A definition comes before those that it refers to, unless they were met earlier.
            for (index, node) in self.definitions.iter().enumerate().rev() {
                ending[index] = ending[index] || self.ends(node, &ending);
            }
            if ending == known {
                return Err("a `$ref` leads back to itself, and nothing on the way is optional".into());
            }
        }
        Ok(())
    }

    fn ends(&self, node: &Value, ending: &[bool]) -> bool {
        let ends = |node: &Value| self.ends(node, ending);
        let list = |key: &str| node[key].as_array().map(|list| list.iter());
        let mut required = list("required").into_iter().flatten().filter_map(Value::as_str);
        self.index(node).is_none_or(|index| ending[index])
            && list("allOf").is_none_or(|mut all| all.all(ends))
            && ["anyOf", "oneOf"].into_iter().filter_map(list).all(|mut any| any.len() == 0 || any.any(ends))
            && (node["type"] != "object" || required.all(|key| ends(&node["properties"][key])))
            && (node["type"] != "array" || node["minItems"].as_u64() < Some(1) || ends(&node["items"]))
    }

    pub fn root(&self) -> &Value {
        &self.root
    }

    fn index(&self, node: &Value) -> Option<usize> {
        let index = node.get("$ref")?.as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()?;
        (index < self.definitions.len()).then_some(index)
    }

    /// What a node's `$ref` leads to.
    pub fn target(&self, node: &Value) -> Option<&Value> {
        self.index(node).map(|index| &self.definitions[index])
    }

    /// The root, if it does no more than list properties.
    pub fn plain_object(&self) -> Result<&Map<String, Value>, String> {
        let mut node = &self.root;
        for _ in 0..MAX_DEPTH {
            let Some(object) = node.as_object() else { break };
            let only = |keys: &[&str]| object.keys().all(|key| key == "type" || keys.contains(&key.as_str()));
            match self.target(node) {
                Some(target) if only(&["$ref"]) => node = target,
                None if only(&["properties", "required", "additionalProperties"]) => return Ok(object),
                _ => break,
            }
        }
        Err("this model writes each argument apart, so the top of the schema may only have `properties`, \
             `required` and `additionalProperties`"
            .into())
    }

    /// A node with the definitions that it needs.
    pub fn document(&self, node: &Value, budget: &mut Budget) -> Result<Value, String> {
        let (mut needed, mut pending) = (BTreeSet::new(), vec![node]);
        while let Some(node) = pending.pop() {
            pending.extend(
                self.index(node).filter(|&index| needed.insert(index)).map(|it| &self.definitions[it]),
            );
            pending.extend(node.as_array().into_iter().flatten());
            pending.extend(node.as_object().into_iter().flat_map(Map::values));
            budget.work(1 + node.as_str().map_or(0, |text| text.len() / 64))?;
        }
        let mut document = if node.is_object() { node.clone() } else { json!({"allOf": [node]}) };
        document["$defs"] =
            needed.into_iter().map(|it| (it.to_string(), self.definitions[it].clone())).collect();
        Ok(document)
    }
}

fn too_deep() -> String {
    format!("it nests more than {MAX_DEPTH} levels deep, counting references")
}
