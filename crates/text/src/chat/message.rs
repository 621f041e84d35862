//! What a conversation is made of.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
    /// DeepSeek V4's turn for search agents: a user turn that can declare tools. OpenAI's role of this
    /// name is [`Role::System`].
    Developer,
    /// DeepSeek V4's note of the date, place and language.
    LatestReminder,
}

/// A side question that DeepSeek V4 answers about a message, instead of replying to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is named after its token")]
pub enum Task {
    Action,
    Query,
    Authority,
    Domain,
    Title,
    ReadUrl,
}

/// One turn. Its strings stay text, whatever markers they quote.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its text, without reasoning.
    pub content: String,
    /// What the model thought before this reply. The format decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The calls that this reply makes.
    pub tool_calls: Vec<ToolCall>,
    /// The call that this result answers.
    pub tool_call_id: Option<String>,
    /// DeepSeek V4 only: tools declared by this system or developer message. See [`ChatOptions::tools`].
    pub tools: Vec<Value>,
    /// DeepSeek V4 only.
    pub task: Option<Task>,
}

impl Message {
    /// A message with nothing but text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let content = content.into();
        Self {
            role,
            content,
            reasoning: None,
            tool_calls: vec![],
            tool_call_id: None,
            tools: vec![],
            task: None,
        }
    }
}

/// A call that the model made.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// What its result refers to.
    pub id: String,
    /// The function.
    pub name: String,
    /// An object, or a string that holds one as JSON. Null or a blank string is none. Anything else,
    /// such as a call that was cut short, is shown to the model as one argument named `arguments`.
    pub arguments: Value,
}

/// How hard the model should think. Each format takes the nearest level that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the levels are only relative")]
pub enum Effort {
    #[serde(alias = "minimal")]
    Low,
    Medium,
    High,
    #[serde(alias = "xhigh")]
    Max,
}

/// What shapes a prompt besides its messages.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// Whether the model reasons before it answers. `None` leaves that to its template; DeepSeek V4,
    /// which has none, then reasons only if an effort is given.
    pub thinking: Option<bool>,
    /// `None` leaves it to the format.
    pub effort: Option<Effort>,
    /// The tools on offer, each as `{"type": "function", "function": {..}}`. Keys keep their order.
    pub tools: Vec<Value>,
    /// More variables for the template. Those that name thinking or effort take the place of the fields
    /// above, in every format. Those that hold the conversation or its tokens are refused.
    pub template_kwargs: Map<String, Value>,
    /// Whether the reply goes on with a last assistant message, instead of taking a new turn after it.
    pub continue_last: bool,
}
