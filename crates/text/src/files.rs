//! The optional files beside a model's weights.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde_json::Value;

use crate::Error;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// A file's text without its BOM, or `None` if there is no such file.
pub(crate) fn text(path: &Path, limit: usize) -> Result<Option<String>, Error> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    let file = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.map_err(unreadable)?,
    };
    if !file.is_file() {
        return Err(Error::damaged(path, "it is not a regular file"));
    }
    if file.len() > limit as u64 {
        return Err(Error::unsupported(path, format!("{} bytes", file.len()), format!("at most {limit}")));
    }
    let mut text = fs::read_to_string(path).map_err(unreadable)?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}

/// A JSON file's value, or null if there is no such file.
pub(crate) fn json(path: &Path) -> Result<Value, Error> {
    Ok(if path.exists() { forebay_checkpoint::read_json(path)? } else { Value::Null })
}
