//! The variables that a request passes to the template.

use serde::Deserialize;
use serde_json::Value;

use super::{ChatOptions, Effort};
use crate::Error;

/// Variables that hold the conversation, or are written into the prompt as markers.
const RESERVED: [&str; 8] = [
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
];

/// Moves the variables that name thinking or effort to the options' own fields.
pub(super) fn resolve(options: &mut ChatOptions) -> Result<(), Error> {
    let refuse = |name: &str, reason| Error::Kwarg { name: name.into(), reason };
    if let Some(name) = RESERVED.iter().find(|&&name| options.template_kwargs.contains_key(name)) {
        return Err(refuse(name, "cannot be set; leave it out"));
    }
    let mut take = |name: &str| options.template_kwargs.shift_remove(name).filter(|value| !value.is_null());
    match take("reasoning_effort") {
        None => {}
        Some(level) if level == "none" => (options.thinking, options.effort) = (Some(false), None),
        Some(level) => {
            let levels = "must be none, minimal, low, medium, high, xhigh or max";
            options.effort =
                Some(Effort::deserialize(level).map_err(|_| refuse("reasoning_effort", levels))?);
        }
    }
    if let Some(mode) = take("thinking_mode") {
        let known = Some(mode == "thinking").filter(|&thinking| thinking || mode == "chat");
        options.thinking = Some(known.ok_or_else(|| refuse("thinking_mode", "must be thinking or chat"))?);
    }
    for name in ["thinking", "enable_thinking"] {
        if let Some(switch) = take(name) {
            options.thinking = Some(switch.as_bool().ok_or_else(|| refuse(name, "must be true or false"))?);
        }
    }
    Ok(())
}

/// Whether a built-in format is told to keep the reasoning that it would drop, in DeepSeek's words or Qwen's.
pub(super) fn keeps_reasoning(options: &ChatOptions) -> bool {
    let is = |name: &str, value: bool| options.template_kwargs.get(name) == Some(&Value::Bool(value));
    is("drop_thinking", false) || is("preserve_thinking", true)
}
