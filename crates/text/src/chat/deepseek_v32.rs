//! DeepSeek V3.2's prompt format.
//!
//! The markers and the fixed text are those of `encoding_dsv32.py`, which DeepSeek publishes with the
//! weights under the MIT licence. The model was trained on them, so they must stay exact.

use super::deepseek_v4::{ASSISTANT, BOS, END_THINK, EOS, THINK, USER};
use super::{ChatOptions, Message, Role, kwargs, tools};
use crate::{CallFormat, Error};

const BEFORE_TOOLS: &str = r#"

## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
"#;

/// Renders adapted messages.
pub(super) fn render(messages: &[Message], options: &ChatOptions) -> Result<String, Error> {
    let thinking = options.thinking.unwrap_or(options.effort.is_some());
    // Reasoning before the last question is dropped. A late system message is no question.
    let question = messages.iter().rposition(|message| message.role == Role::User);
    let question = question.filter(|_| !kwargs::keeps_reasoning(options));
    let mut out = String::from(BOS);
    let system = messages.first().filter(|message| message.role == Role::System);
    out.extend(system.map(|message| message.content.as_str()));
    if !options.tools.is_empty() {
        out.extend([BEFORE_TOOLS, &tools::schemas(&options.tools), "</functions>\n"]);
    }
    for (index, message) in messages.iter().enumerate() {
        let reasons = thinking && Some(index) >= question;
        let mode = if reasons { THINK } else { END_THINK };
        let (content, next) = (message.content.as_str(), messages.get(index + 1).map(|next| next.role));
        let reply_follows = next.is_none_or(|role| role == Role::Assistant);
        match message.role {
            Role::System if index == 0 => {}
            Role::System | Role::User => out.extend([USER, content]),
            Role::Assistant => {
                if reasons {
                    out.extend([message.reasoning.as_deref().unwrap_or(""), END_THINK]);
                }
                out.extend([
                    content,
                    &tools::calls(CallFormat::DeepSeekV32, content, &message.tool_calls),
                    EOS,
                ]);
                if next == Some(Role::Tool) {
                    out += "\n\n<function_results>";
                }
            }
            Role::Tool => {
                out.extend(["\n<result>", content, "</result>"]);
                if next != Some(Role::Tool) {
                    out.extend(["\n</function_results>\n\n", if reply_follows { mode } else { END_THINK }]);
                }
                continue;
            }
            Role::Developer | Role::LatestReminder => {
                return Err(Error::Conversation("it has a role that only DeepSeek V4 knows".into()));
            }
        }
        if reply_follows || message.role == Role::User {
            out.extend([ASSISTANT, mode]);
        }
    }
    Ok(out)
}
