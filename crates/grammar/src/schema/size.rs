//! How large a schema grows when it is compiled.

use serde_json::Value;

use super::{Budget, COMBINATIONS, MAX_DEPTH, Schema, too_deep};

impl Schema {
    /// A bound on a node as llguidance holds it. To combine schemas it copies each into every branch of
    /// the others, and copies references too, with no limit of its own on the result.
    pub(super) fn size(
        &self,
        node: &Value,
        combined: bool,
        path: &mut Vec<usize>,
        visits: &mut Budget,
    ) -> Result<Size, String> {
        visits.work(1)?;
        let Some(object) = node.as_object() else { return Ok(Size::LEAF) };
        let is_operand =
            |key: &str| COMBINATIONS.contains(&key) || ["$ref", "enum", "patternProperties"].contains(&key);
        let operands = object.keys().filter(|key| is_operand(key)).count()
            + usize::from(object.keys().any(|key| !is_operand(key)))
            + object.get("allOf").and_then(Value::as_array).map_or(0, |all| all.len().saturating_sub(1));
        let combined = combined || operands > 1;

        let (mut own, mut others) = (Size::LEAF, Vec::new());
        for (key, value) in object {
            let children: Vec<_> = match (key.as_str(), value) {
                ("properties" | "patternProperties", Value::Object(map)) => map.values().collect(),
                ("allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", Value::Array(list)) => {
                    list.iter().collect()
                }
                ("items" | "additionalItems" | "additionalProperties", _) => vec![value],
                _ => Vec::new(),
            };
            let sizes = children.into_iter().map(|child| self.size(child, combined, path, visits));
            let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
            let sum = sizes.iter().fold(Size { nodes: 0, branches: 1 }, |sum, &size| sum.beside(size));
            let choices = value.as_array().map_or(1, Vec::len).max(1);
            match key.as_str() {
                "allOf" => others.extend(sizes),
                "anyOf" | "oneOf" => others.push(sum.beside(Size { nodes: 0, branches: choices })),
                "enum" => others.push(Size { nodes: choices, branches: choices }),
                "type" => own = own.beside(Size { nodes: choices - 1, branches: choices }),
                // These apply to each property of the other side.
                "patternProperties" => others.push(sum.beside(Size { nodes: 0, branches: sum.nodes.max(1) })),
                "additionalProperties" => {
                    own = own.beside(sum).beside(Size { nodes: 0, branches: sum.nodes })
                }
                _ => own = own.beside(sum),
            }
        }
        if let Some(index) = self.index(node).filter(|index| combined && !path.contains(index)) {
            if path.len() == MAX_DEPTH {
                return Err(too_deep());
            }
            path.push(index);
            others.push(self.size(&self.definitions[index], true, path, visits)?);
            path.pop();
        }
        Ok(if operands > 1 { others.into_iter().fold(own, Size::with) } else { others.pop().unwrap_or(own) })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub nodes: usize,
    /// At least 1.
    branches: usize,
}

impl Size {
    const LEAF: Self = Self { nodes: 1, branches: 1 };

    fn beside(self, other: Self) -> Self {
        let branches = self.branches.saturating_add(other.branches.saturating_sub(1));
        Self { nodes: self.nodes.saturating_add(other.nodes), branches }
    }

    fn with(self, other: Self) -> Self {
        let copies = |a: Self, b: Self| a.nodes.saturating_mul(b.branches);
        let branches = self.branches.saturating_mul(other.branches);
        Self { nodes: copies(self, other).saturating_add(copies(other, self)), branches }
    }
}
