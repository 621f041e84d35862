//! DeepSeek V4's prompt format.
//!
//! The markers and the fixed texts are those of `encoding_dsv4.py`, which DeepSeek publishes with the
//! weights under the MIT licence. The model was trained on them, so they must stay exact.

use serde_json::{Map, Value};

use super::{ChatOptions, Effort, Message, Role, Task, kwargs, tools};
use crate::CallFormat;

pub(super) const BOS: &str = "<｜begin▁of▁sentence｜>";
pub(super) const EOS: &str = "<｜end▁of▁sentence｜>";
pub(super) const USER: &str = "<｜User｜>";
pub(super) const ASSISTANT: &str = "<｜Assistant｜>";
const REMINDER: &str = "<｜latest_reminder｜>";
pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";

const ABSOLUTE_MAXIMUM: &str = "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n\
    You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the \
    root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
    adversarial scenarios.\n\
    Explicitly write out your entire deliberation process, documenting every intermediate step, \
    considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n";

const BEYOND_MAXIMUM: &str = "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n\
    You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively \
    decompose the problem into its most fundamental components, trace every causal chain to its root, and \
    resolve the underlying cause rather than any surface symptom.\n\
    Do not stop reasoning until you have independently verified the solution from multiple angles and are \
    certain that no assumption remains unchecked and no error remains undiscovered.\n\n";

const BEFORE_TOOLS: &str = r#"

## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"#;

const AFTER_TOOLS: &str =
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n";

/// The releases differ only in how they ask for effort.
#[derive(Clone, Copy)]
pub(super) enum Release {
    First,
    V0731,
}

impl Release {
    pub fn of_config(config: &Map<String, Value>) -> Self {
        if config.keys().any(|key| key.starts_with("dspark_")) { Self::V0731 } else { Self::First }
    }

    /// Conversion drops the `dspark_` keys, but leaves the release's name or its effort text.
    pub fn of_gguf(keys: &Map<String, Value>) -> Self {
        let has =
            |key: &str, sign: &str| keys.get(key).and_then(Value::as_str).is_some_and(|it| it.contains(sign));
        let named =
            ["general.name", "general.version", "general.finetune"].iter().any(|key| has(key, "0731"));
        if named || has("tokenizer.chat_template", "Beyond maximum") { Self::V0731 } else { Self::First }
    }

    fn preamble(self, effort: Option<Effort>) -> &'static str {
        match (self, effort) {
            (Self::First, Some(Effort::Max)) | (Self::V0731, Some(Effort::High)) => ABSOLUTE_MAXIMUM,
            (Self::V0731, Some(Effort::Max)) => BEYOND_MAXIMUM,
            _ => "",
        }
    }
}

/// Renders adapted messages, of which there is at least one.
pub(super) fn render(release: Release, mut messages: Vec<Message>, options: &ChatOptions) -> String {
    if !options.tools.is_empty() {
        if messages[0].role != Role::System {
            messages.insert(0, Message::new(Role::System, ""));
        }
        messages[0].tools.extend_from_slice(&options.tools);
    }
    let thinking = options.thinking.unwrap_or(options.effort.is_some());
    let asks = |turn: &Message| matches!(turn.role, Role::User | Role::Developer);

    let mut turns = into_turns(messages);
    let mut forgotten = 0;
    if thinking && !kwargs::keeps_reasoning(options) && turns.iter().all(|turn| turn.tools.is_empty()) {
        // Without tools, reasoning and developer turns are dropped once there is a later question.
        let recent = turns.split_off(turns.iter().rposition(asks).unwrap_or(0));
        turns.retain(|turn| turn.role != Role::Developer);
        forgotten = turns.len();
        turns.extend(recent);
    }

    let mut out = String::from(BOS);
    if thinking {
        out += release.preamble(options.effort);
    }
    for (index, turn) in turns.iter().enumerate() {
        let reasons = thinking && index >= forgotten;
        match turn.role {
            Role::System => {}
            Role::User | Role::Tool | Role::Developer => out += USER,
            Role::LatestReminder => out += REMINDER,
            Role::Assistant => {
                let answers_task = index > 0 && turns[index - 1].task.is_some();
                if reasons && !answers_task {
                    out.extend([turn.reasoning.as_deref().unwrap_or(""), END_THINK]);
                }
            }
        }
        out += &turn.content;
        match turn.role {
            Role::System | Role::Developer if !turn.tools.is_empty() => {
                out.extend([BEFORE_TOOLS, &tools::schemas(&turn.tools), AFTER_TOOLS]);
            }
            Role::Assistant => {
                out.extend([&tools::calls(CallFormat::DeepSeekV4, &turn.content, &turn.tool_calls), EOS]);
            }
            _ => {}
        }

        let next = turns.get(index + 1).map_or(Role::Assistant, |next| next.role);
        if matches!(next, Role::Assistant | Role::LatestReminder) {
            // DeepSeek's encoder opens a reply only after a question. Clients ask for one anywhere.
            let opens = asks(turn) || (next == Role::Assistant && turn.role != Role::LatestReminder);
            match turn.task {
                Some(Task::Action) => out.extend([ASSISTANT, if thinking { THINK } else { END_THINK }]),
                None if opens => out.extend([ASSISTANT, if reasons { THINK } else { END_THINK }]),
                _ => {}
            }
            out.extend(turn.task.map(task_marker));
        }
    }
    out
}

/// Folds each run of user messages and tool results into one user turn.
fn into_turns(mut messages: Vec<Message>) -> Vec<Message> {
    // A system message has no marker, so a late one stands apart only between a reply and a question.
    for index in 1..messages.len() {
        let apart = messages[index - 1].role == Role::Assistant
            && messages.get(index + 1).is_some_and(|next| next.role == Role::User);
        let message = &mut messages[index];
        if message.role == Role::System && message.tools.is_empty() && !apart {
            message.role = Role::User;
        }
    }
    let from_user = |message: &Message| matches!(message.role, Role::User | Role::Tool);
    let runs = messages.chunk_by(|a, b| from_user(a) && a.task.is_none() && from_user(b));
    let fold = |run: &[Message]| {
        let parts = run.iter().map(|message| match message.role {
            Role::Tool => format!("<tool_result>{}</tool_result>", message.content),
            _ => message.content.clone(),
        });
        let content = parts.collect::<Vec<_>>().join("\n\n");
        Message { task: run[run.len() - 1].task, ..Message::new(Role::User, content) }
    };
    runs.map(|run| if from_user(&run[0]) { fold(run) } else { run[0].clone() }).collect()
}

fn task_marker(task: Task) -> &'static str {
    match task {
        Task::Action => "<｜action｜>",
        Task::Query => "<｜query｜>",
        Task::Authority => "<｜authority｜>",
        Task::Domain => "<｜domain｜>",
        Task::Title => "<｜title｜>",
        Task::ReadUrl => "<｜read_url｜>",
    }
}
