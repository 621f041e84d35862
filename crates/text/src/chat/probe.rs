//! Finds what a template does by itself, by rendering small conversations.

use std::collections::BTreeMap;

use serde_json::json;

use super::adapt::Abilities;
use super::jinja::Templates;
use super::{ChatOptions, Message, Role, ToolCall};

/// Texts that no template holds.
const WORDS: [&str; 5] = ["Qz1", "Qz2", "Qz3", "Qz4", "Qz5"];

pub(super) fn abilities(templates: &Templates) -> Abilities {
    use Role::{Assistant, System, Tool, User};

    let tokens = BTreeMap::from(["bos_token", "eos_token"].map(|name| (name, "<>".to_owned())));
    let render =
        |messages: &[Message], options: &ChatOptions| templates.render(messages, options, &tokens).ok();
    let say = |roles: &[Role]| -> Vec<_> {
        roles.iter().zip(WORDS).map(|(&role, word)| Message::new(role, word)).collect()
    };
    let plain = |roles: &[Role]| render(&say(roles), &ChatOptions::default());
    let keeps = |roles: &[Role]| in_order(plain(roles), &WORDS[..roles.len()]);
    let Some(question) = plain(&[User]) else { return Abilities::ALL };

    let schema = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}});
    let function = json!({"name": "Qz6", "description": "A tool", "parameters": schema});
    let options =
        ChatOptions { tools: vec![json!({"type": "function", "function": function})], ..Default::default() };
    let mut round = say(&[User, Assistant, Tool]);
    let id = "call00001".to_owned();
    round[2].tool_call_id = Some(id.clone());
    let without_call = render(&round, &options);
    round[1].tool_calls = vec![ToolCall { id, name: "Qz7".into(), arguments: json!({"key": "Qz8"}) }];
    let with_call = render(&round, &options);

    // What follows a reply must be more than what ends it before a user's turn.
    let after_reply = |roles: &[Role]| Some(plain(roles)?.split_once(WORDS[1])?.1.to_owned());
    let opens = after_reply(&[User, Assistant]).zip(after_reply(&[User, Assistant, User]));
    Abilities {
        several_systems: keeps(&[System, System, User])
            && plain(&[System, System, User]).is_some_and(|text| !text.contains(&WORDS[..2].concat())),
        late_system: keeps(&[System, User, Assistant, System, User])
            && plain(&[User, System]).is_some_and(|text| !text.contains(&WORDS[..2].concat())),
        adjacent_users: keeps(&[User, User]),
        unasked_replies: keeps(&[User, Assistant, Assistant])
            && opens.is_some_and(|(last, earlier)| !earlier.starts_with(&last)),
        offers_tools: in_order(render(&say(&[User]), &options), &["Qz6"]),
        writes_calls: in_order(with_call.clone(), &["Qz7", "Qz8"]),
        writes_results: in_order(with_call.or(without_call), &WORDS[..3]),
        spaces_replies: plain(&[User, Assistant, User])
            .is_some_and(|text| text.starts_with(&format!("{question} {}", WORDS[1]))),
    }
}

fn in_order(text: Option<String>, words: &[&str]) -> bool {
    text.is_some_and(|text| {
        words.iter().try_fold(&*text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
    })
}
