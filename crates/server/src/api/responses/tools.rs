//! Namespaced and custom tools, as the plain functions that models know.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use crate::api::fields::{Field, Fields, Items};
use crate::api::turns::{append, tool};
use crate::request::{Failure, ToolChoice};

/// A custom tool is offered as a function with one string, of this name.
pub const CUSTOM_INPUT: &str = "input";
/// Each function repeats its namespace's name, so a long one would multiply the body.
const MAX_NAME_BYTES: usize = 256;

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Name {
    pub namespace: Option<String>,
    pub name: String,
    pub custom: bool,
}

/// The client's names, by those that the model is given.
#[derive(Default)]
pub struct Names(HashMap<String, Name>);

impl Names {
    /// A model may leave out a namespace where that is unambiguous. An undeclared name stays as it is.
    pub fn resolve(&self, called: String) -> Name {
        let mut bare = self.0.values().filter(|tool| tool.name == called);
        let known = self.0.get(&called).or_else(|| bare.next().filter(|_| bare.next().is_none())).cloned();
        known.unwrap_or(Name { namespace: None, name: called, custom: false })
    }
}

/// OpenAI allows no dot in a name, so this cannot be mistaken for another tool's.
pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .filter(|it| !it.is_empty())
        .map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

#[derive(Default)]
pub struct Tools {
    offered: Map<String, Value>,
    /// The names in the list that is being read.
    listed: HashSet<String>,
    names: Names,
}

impl Tools {
    /// A later list may declare a tool anew, as Codex does when one changes.
    pub fn declare(&mut self, tools: Items) -> Result<(), Failure> {
        self.listed.clear();
        for entry in tools {
            let entry: Fields = entry.read()?;
            if entry.required::<&str>("type")? != "namespace" {
                self.add(&entry, None, &mut String::new())?;
                continue;
            }
            let namespace = name(&entry)?;
            let about = entry.optional::<&str>("description")?.filter(|about| !about.is_empty());
            let mut note =
                about.map(|about| format!("About all {namespace} tools: {about}")).unwrap_or_default();
            for nested in entry.required::<Items>("tools")? {
                self.add(&nested.read()?, Some(namespace), &mut note)?;
            }
        }
        Ok(())
    }

    /// The first tool that is offered takes the `note` into its description.
    fn add(&mut self, entry: &Fields, namespace: Option<&str>, note: &mut String) -> Result<(), Failure> {
        let custom = match entry.required("type")? {
            "function" => false,
            "custom" => true,
            "namespace" => return Err(entry.invalid("type", "must be function or custom inside a namespace")),
            // The rest are hosted, or have a meaning that only OpenAI's models know.
            _ => return Ok(()),
        };
        let name = name(entry)?;
        let full = full_name(namespace, name);
        let mut description: String = entry.optional("description")?.unwrap_or_default();
        append(&mut description, &std::mem::take(note));
        let function = if custom {
            tool(&full, &description, custom_parameters(entry)?.as_object(), false)
        } else {
            let parameters = entry.optional::<Fields>("parameters")?;
            tool(&full, &description, parameters.map(|schema| schema.map), entry.flag("strict")?)
        };
        let known = Name { namespace: namespace.map(String::from), name: name.into(), custom };
        if !self.listed.insert(full.clone()) {
            return Err(entry.invalid("name", "is also that of an earlier tool"));
        }
        self.names.0.insert(full.clone(), known);
        self.offered.insert(full, function);
        Ok(())
    }

    /// Reads `tool_choice`, and returns it also as the response repeats it.
    pub fn choose(&mut self, choice: Option<Field>) -> Result<(ToolChoice, Value), Failure> {
        let Some(choice) = choice else { return Ok((ToolChoice::Auto, "auto".into())) };
        if !choice.value.is_object() {
            return mode(choice);
        }
        let choice: Fields = choice.read()?;
        match choice.required("type")? {
            kind @ ("function" | "custom") => {
                Ok((ToolChoice::Named(self.find(&choice)?), json!({"type": kind, "name": name(&choice)?})))
            }
            "allowed_tools" => {
                let mut allowed = HashSet::new();
                let mut namespaces = HashSet::new();
                for entry in choice.required::<Items>("tools")? {
                    let entry: Fields = entry.read()?;
                    match entry.required("type")? {
                        "function" | "custom" => allowed.insert(self.find(&entry)?),
                        "namespace" => namespaces.insert(name(&entry)?),
                        _ => false,
                    };
                }
                self.offered.retain(|full, _| {
                    let namespace = self.names.0[full].namespace.as_deref();
                    allowed.contains(full) || namespace.is_some_and(|it| namespaces.contains(it))
                });
                mode(choice.required("mode")?)
            }
            _ => {
                let complaint = "must be function, custom or allowed_tools; hosted tools are not supported";
                Err(choice.invalid("type", complaint))
            }
        }
    }

    /// The model's name for the tool that a choice refers to.
    fn find(&self, reference: &Fields) -> Result<String, Failure> {
        let full = full_name(reference.optional("namespace")?, name(reference)?);
        let tool = self.names.resolve(full);
        let full = full_name(tool.namespace.as_deref(), &tool.name);
        if !self.names.0.contains_key(&full) {
            return Err(reference.invalid("name", "must be that of one tool in `tools`"));
        }
        Ok(full)
    }

    pub fn finish(self) -> (Vec<Value>, Names) {
        (self.offered.into_values().collect(), self.names)
    }
}

fn mode(mode: Field) -> Result<(ToolChoice, Value), Failure> {
    let choice = match mode.value.as_str() {
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        _ => return Err(mode.invalid("must be auto, none or required")),
    };
    Ok((choice, mode.value.clone()))
}

fn name<'a>(entry: &Fields<'a>) -> Result<&'a str, Failure> {
    let name = Some(entry.required::<&str>("name")?).filter(|it| (1..=MAX_NAME_BYTES).contains(&it.len()));
    name.ok_or_else(|| entry.invalid("name", &format!("must have 1 to {MAX_NAME_BYTES} bytes")))
}

/// A grammar is shown to the model, and not enforced.
fn custom_parameters(entry: &Fields) -> Result<Value, Failure> {
    let mut input = json!({"type": "string"});
    if let Some(format) = entry.optional::<Fields>("format")? {
        match format.required("type")? {
            "text" => {}
            "grammar" => {
                let syntax: &str = format.required("syntax")?;
                let definition: &str = format.required("definition")?;
                input["description"] =
                    format!("Text that matches this {syntax} grammar:\n{definition}").into();
            }
            _ => return Err(format.invalid("type", "must be text or grammar")),
        }
    }
    Ok(json!({"type": "object", "properties": { CUSTOM_INPUT: input }, "required": [CUSTOM_INPUT]}))
}
