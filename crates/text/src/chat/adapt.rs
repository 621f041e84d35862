//! Reshapes a conversation, as clients send it, into one that a format can write.
//!
//! A message's new shape depends only on its neighbours, so a longer conversation starts as the shorter
//! one did.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::Value;

use super::{Message, Role, tools};
use crate::CallFormat;

/// What a format does by itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abilities {
    /// It writes each of several system messages at the start, apart.
    pub several_systems: bool,
    /// It writes a later system message in its place.
    pub late_system: bool,
    pub adjacent_users: bool,
    /// It opens an assistant's turn that answers no user and no result.
    pub unasked_replies: bool,
    pub offers_tools: bool,
    pub writes_calls: bool,
    pub writes_results: bool,
    /// It puts a space before a past reply, which in a new one the model writes.
    pub spaces_replies: bool,
}

impl Abilities {
    pub const ALL: Self = Self {
        several_systems: true,
        late_system: true,
        adjacent_users: true,
        unasked_replies: true,
        offers_tools: true,
        writes_calls: true,
        writes_results: true,
        spaces_replies: false,
    };
}

/// Takes quoted messages and tools. What is added to them is the format's own text, markers included.
pub(super) fn adapt(
    messages: Vec<Message>,
    tools: &[Value],
    can: Abilities,
    calls: CallFormat,
) -> Vec<Message> {
    let mut out: Vec<Message> = Vec::with_capacity(messages.len() + 2);
    let mut leading = true;
    for mut message in match_results(messages) {
        leading &= message.role == Role::System;
        match message.role {
            Role::System if !leading && !can.late_system => message.role = Role::User,
            Role::Tool if !can.writes_results => {
                message = Message::new(
                    Role::User,
                    format!("<tool_response>\n{}\n</tool_response>", message.content),
                );
            }
            Role::Assistant => {
                if can.spaces_replies && message.content.starts_with(' ') {
                    message.content.remove(0);
                }
                if !can.writes_calls {
                    let written = tools::calls(calls, &message.content, &take(&mut message.tool_calls));
                    message.content += &written;
                }
            }
            _ => {}
        }
        let unasked = out.last().is_none_or(|last| matches!(last.role, Role::System | Role::Assistant));
        match (out.last_mut().filter(|last| last.role == message.role), message.role) {
            (Some(last), Role::System) if leading && !can.several_systems => join(last, message),
            (Some(last), Role::User) if !can.adjacent_users => join(last, message),
            (_, Role::Assistant) if unasked && !can.unasked_replies => out.extend([silence(), message]),
            _ => out.push(message),
        }
    }
    if !can.unasked_replies && out.last().is_some_and(|last| last.role == Role::Assistant) {
        out.push(silence());
    }
    if !out.iter().any(|message| matches!(message.role, Role::User | Role::Developer)) {
        out.insert(out.iter().take_while(|message| message.role == Role::System).count(), silence());
    }
    if !can.offers_tools && !tools.is_empty() {
        if out[0].role != Role::System {
            out.insert(0, Message::new(Role::System, ""));
        }
        join(&mut out[0], Message::new(Role::System, tools::offer(calls, tools)));
    }
    out
}

/// A user's turn where the format needs one.
fn silence() -> Message {
    Message::new(Role::User, "")
}

fn join(first: &mut Message, second: Message) {
    if !first.content.is_empty() && !second.content.is_empty() {
        first.content += "\n\n";
    }
    first.content += &second.content;
    first.tools.extend(second.tools);
}

/// Formats pair results with calls by position. So results go straight after their calls and in that
/// order, with an empty one for each that is missing among them. Those that answer nothing are the user's.
fn match_results(messages: Vec<Message>) -> Vec<Message> {
    let mut out = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while messages.peek().is_some() {
        let reply = messages.next_if(|message| message.role == Role::Assistant);
        let calls = reply.as_ref().map_or(&[][..], |reply| &reply.tool_calls);
        let mut places: HashMap<_, VecDeque<_>> = HashMap::new();
        calls.iter().zip(0..).for_each(|(call, place)| places.entry(&call.id).or_default().push_back(place));

        let (mut results, mut others) = (vec![None; calls.len()], Vec::new());
        while let Some(message) = messages.next_if(|message| message.role != Role::Assistant) {
            let id = message.tool_call_id.as_ref().filter(|_| message.role == Role::Tool);
            match id.and_then(|id| places.get_mut(id)?.pop_front()) {
                Some(place) => results[place] = Some(message),
                None => others.push(message),
            }
        }
        let mut free = results.iter_mut().filter(|result| result.is_none());
        let mut later = Vec::new();
        for message in others {
            match (message.role, (message.role == Role::Tool).then(|| free.next()).flatten()) {
                (_, Some(place)) => *place = Some(message),
                (Role::Tool, None) => later.push(Message::new(Role::User, message.content)),
                _ => later.push(message),
            }
        }
        let answered = results.iter().any(Option::is_some);
        let results = results.into_iter().zip(calls).filter(|_| answered).map(|(result, call)| {
            result.unwrap_or_else(|| Message {
                tool_call_id: Some(call.id.clone()),
                ..Message::new(Role::Tool, "")
            })
        });
        let results: Vec<_> = results.collect();
        out.extend(reply.into_iter().chain(results).chain(later));
    }
    out
}
