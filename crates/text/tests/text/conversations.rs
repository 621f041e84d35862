//! Conversations as clients send them, and replies that come back in the next one.

use forebay_checkpoint::Checkpoint;
use forebay_testbed::Case;
use forebay_text::{
    CallFormat, ChatFormat, ChatOptions, Effort, Error, Message, Prompt, ReplyParser, Role, Tokenizer,
    ToolCall,
};
use serde_json::{Value, json};

use crate::model::{Model, marked_tokenizer};
use crate::replies::parse;

pub struct Chat {
    pub name: String,
    pub tokenizer: Tokenizer,
    pub format: ChatFormat,
}

impl Chat {
    pub fn new(name: &str, checkpoint: &Checkpoint) -> Self {
        let (tokenizer, format) =
            (Tokenizer::load(checkpoint).unwrap(), ChatFormat::load(checkpoint).unwrap());
        Self { name: name.into(), tokenizer, format }
    }

    fn toy(architecture: &str, template: Option<&str>) -> Self {
        let model = Model::folder(json!({
            "config.json": {"model_type": architecture}, "tokenizer.json": marked_tokenizer(), "chat_template.jinja": template,
        }));
        Self::new(architecture, &model.checkpoint)
    }

    fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Prompt {
        let prompt = self.format.prompt(&self.tokenizer, messages, options);
        prompt.unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    fn is_qwen3(&self) -> bool {
        matches!(&*self.name, "Qwen3-30B-A3B" | "qwen3_moe")
    }

    fn assert_begins(&self, next: &Prompt, ids: &[u32]) {
        assert!(
            next.ids.starts_with(ids),
            "{}: {:?}\nagainst {:?}",
            self.name,
            next.text,
            self.tokenizer.decode(ids)
        );
    }
}

/// A message for each letter, whose text is `w` and its index. `c` makes two calls, which `1` and `2` answer.
pub fn script(roles: &str) -> Vec<Message> {
    let call = |id: char| ToolCall {
        id: id.into(),
        name: "undeclared".into(),
        arguments: r#"{"z":1,"a":"x"}"#.into(),
    };
    let message = |(role, index): (char, usize)| {
        let from = |role| Message::new(role, format!("w{index}."));
        match role {
            's' => from(Role::System),
            'u' => from(Role::User),
            'a' => from(Role::Assistant),
            'c' => Message { tool_calls: vec![call('1'), call('2')], ..from(Role::Assistant) },
            id => Message { tool_call_id: Some(id.into()), ..from(Role::Tool) },
        }
    };
    roles.chars().zip(0..).map(message).collect()
}

fn with_tools(thinking: bool) -> ChatOptions {
    let parameters = json!({"z": 0, "a": 0, "$defs": {}, "properties": {"n": {"type": "integer"}}});
    let tool = json!({"type": "function", "function": {"name": "offered", "description": "", "parameters": parameters}});
    ChatOptions { thinking: Some(thinking), tools: vec![tool], ..ChatOptions::default() }
}

fn in_order(text: &str, words: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
    words.into_iter().try_fold(text, |rest, word| Some(rest.split_once(word.as_ref())?.1)).is_some()
}

/// All that must hold for every format.
pub fn check(chat: &Chat, format: CallFormat) {
    assert_eq!(chat.format.call_format(), Some(format), "{}", chat.name);
    check_shapes(chat);
    check_calls_in_history(chat);
    check_round_trip(chat, format);
    check_prefill(chat);
}

fn check_shapes(chat: &Chat) {
    let shapes = "ssuu suasu sus suass sua uaa uaau s a sau uc12 uc12u uc12s uc12c12a uc1 ucu uc u1 1 uc112";
    for options in [ChatOptions::default(), with_tools(false), with_tools(true)] {
        let opening =
            |roles| chat.prompt(&script(roles), &options).text.rsplit_once('.').unwrap().1.to_owned();
        let openings = [opening("u"), opening("uc12"), opening("ucu")];
        for roles in shapes.split(' ') {
            let messages = script(roles);
            let prompt = chat.prompt(&messages, &options);
            let context = format!("{}, {roles}: {:?}", chat.name, prompt.text);
            let words = messages.iter().map(|message| &message.content);
            assert!(in_order(&prompt.text, words) || roles == "uc112", "{context}");
            assert!(!prompt.text.contains("w0.w1."), "{context}");
            assert_eq!(prompt.text.contains("offered"), !options.tools.is_empty(), "{context}");
            assert_eq!(prompt.text.contains("undeclared"), roles.contains('c'), "{context}");
            // The reply gets a turn of its own.
            let marker = openings[0]
                .trim_start_matches("<|im_end|>")
                .trim_start_matches("<|end_of_text|>")
                .trim_start();
            assert!(
                prompt.text.ends_with(marker) || openings[1..].iter().any(|it| prompt.text.ends_with(it)),
                "{context}"
            );

            assert!(prompt.lasting < prompt.ids.len() && prompt.lasting + 32 > prompt.ids.len(), "{context}");
            // Qwen3 gives a last reply a block of reasoning, which it drops again.
            let rewritten = chat.is_qwen3() && roles.ends_with(['a', 'c']);
            if options.thinking == Some(false) && roles.contains('u') && !rewritten {
                chat.assert_begins(
                    &chat.prompt(&script(&format!("{roles}au")), &options),
                    &prompt.ids[..prompt.lasting],
                );
            }
        }
        // A late system message costs no more than the generation prompt.
        for roles in ["su", "suau", "suc12"] {
            let (prompt, next) =
                (chat.prompt(&script(roles), &options), chat.prompt(&script(&format!("{roles}s")), &options));
            let end = prompt.text.rfind('.').unwrap();
            assert!(next.text.starts_with(&prompt.text[..end]), "{}: {:?}", chat.name, next.text);
        }
    }
    for effort in [Effort::Low, Effort::Medium, Effort::High, Effort::Max] {
        assert!(
            chat.prompt(&script("u"), &ChatOptions { effort: Some(effort), ..with_tools(true) })
                .text
                .contains("w0.")
        );
    }
}

fn check_calls_in_history(chat: &Chat) {
    let options = with_tools(true);
    let text = |messages: &[Message]| chat.prompt(messages, &options).text;
    assert!(in_order(&text(&script("u")), ["\"z\"", "\"a\"", "\"$defs\""]));
    assert!(in_order(&text(&script("uc2u1")), ["w1.", "w4.", "w2.", "w3."]), "{}", chat.name);
    let big = "-123456789012345678901234567890";
    for (arguments, shown) in [
        (r#"{"cut": "sho"#, "sho"),
        ("[7531]", "7531"),
        ("", "w2"),
        (&format!(r#"{{"\"1":[1.5,{big}]}}"#), big),
    ] {
        let mut messages = script("uc12");
        messages[1].tool_calls[0].arguments = arguments.into();
        assert!(in_order(&text(&messages), ["undeclared", shown]), "{}: {arguments}", chat.name);
    }
}

/// Replies as the model writes them come back as the ids that were sampled.
fn check_round_trip(chat: &Chat, format: CallFormat) {
    let tags = format.tags();
    let big = "123456789012345678901234567890";
    let call = |fields: &[(&str, &str, bool)]| {
        let arguments = match tags.parameters {
            Some(it) if fields.is_empty() => it.none.into(),
            Some(it) => fields.iter().fold(String::new(), |all, &(key, value, string)| {
                [
                    all.as_str(),
                    it.before_key,
                    key,
                    if string { it.before_string } else { it.before_json },
                    value,
                    it.after_value,
                ]
                .concat()
            }),
            None => {
                let field = |&(key, value, string)| {
                    format!(
                        "\"{key}\": {}",
                        if string { json!(value).to_string() } else { String::from(value) }
                    )
                };
                format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
            }
        };
        [tags.before_name, "offered", tags.after_name, &arguments, tags.after_arguments].concat()
    };
    let first =
        call(&[("z", "  \"é\" 2>&1\n", true), ("n", big, false), ("a", r#"{"b": [1.5, null]}"#, false)]);
    let block = |calls: &[&str]| [tags.open, &calls.join(tags.between), tags.close].concat();
    let answers = [
        (["Let me see.", tags.gap, &block(&[&first, &call(&[])])].concat(), 2),
        ([tags.bare_gap, &block(&[&first])].concat(), 1),
        ("Done:\n\n1 < 2".into(), 0),
    ];
    for thinking in [false, true] {
        let (options, mut messages) = (with_tools(thinking), script("su"));
        for (answer, count) in &answers {
            let prompt = chat.prompt(&messages, &options);
            let opens_itself = thinking && prompt.text.ends_with("<|im_start|>assistant\n");
            let written = match (prompt.in_reasoning, prompt.text.ends_with('\n')) {
                _ if opens_itself => format!("<think>\nHm.\n\nSo.\n</think>\n\n{answer}"),
                (true, true) => format!("Hm.\n\nSo.\n</think>\n\n{answer}"),
                (true, false) => format!("Hm.\n\nSo.</think>{answer}"),
                _ if prompt.text.ends_with("Assistant:") => format!(" {answer}"),
                _ => answer.clone(),
            };
            let sampled = chat.tokenizer.encode(&written).unwrap();
            let parser = ReplyParser::new(&chat.tokenizer, &prompt, Some(format), &options.tools, &[]);
            let sum = parse(parser, &chat.tokenizer, &sampled, false);
            assert_eq!((sum.calls.len(), sum.broken), (*count, false), "{}: {sum:?}", chat.name);

            let calls = sum.calls.into_iter().zip('1'..);
            let tool_calls = calls
                .map(|((name, text), id)| ToolCall { id: id.into(), name, arguments: text.into() })
                .collect();
            messages.push(Message {
                reasoning: Some(sum.reasoning),
                tool_calls,
                ..Message::new(Role::Assistant, sum.text)
            });
            messages.extend(script(["a", "1", "12"][*count]));
            let next = chat.prompt(&messages, &options);
            // This template spells the start of a turn without reasoning differently once it is past.
            if !thinking && chat.is_qwen3() {
                chat.assert_begins(&next, &prompt.ids[..prompt.lasting]);
                assert!(
                    next.ids[prompt.lasting..].windows(sampled.len()).any(|ids| ids == sampled),
                    "{}",
                    chat.name
                );
            } else {
                chat.assert_begins(&next, &[prompt.ids, sampled].concat());
            }
        }
    }
}

fn check_prefill(chat: &Chat) {
    for thinking in [false, true] {
        let options = ChatOptions { continue_last: true, ..with_tools(thinking) };
        let (prompt, begun) = (chat.prompt(&script("u"), &options), chat.prompt(&script("ua"), &options));
        assert!(begun.text.starts_with(&prompt.text) && begun.text.ends_with("w1.") && !begun.in_reasoning);
        assert_eq!(begun.text[prompt.text.len()..].contains("</think>"), prompt.in_reasoning);
        chat.assert_begins(&prompt, &begun.ids[..begun.lasting]);
    }
}

#[test]
fn built_in_formats_hold_every_conversation() {
    check(&Chat::toy("deepseek_v4", None), CallFormat::DeepSeekV4);
    check(&Chat::toy("deepseek_v32", None), CallFormat::DeepSeekV32);
}

#[test]
fn the_testbeds_models_hold_every_conversation() {
    for (case, format) in [
        (Case::DeepseekV4, CallFormat::DeepSeekV4),
        (Case::DeepseekV3, CallFormat::DeepSeekV3),
        (Case::Qwen4Exp, CallFormat::QwenXml),
        (Case::Qwen3Moe, CallFormat::Hermes),
        (Case::Granite, CallFormat::Granite),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = case.write(folder.path());
        check(&Chat::new(case.name(), &Checkpoint::open(&path).unwrap()), format);
    }
}

#[test]
fn a_strict_template_that_knows_no_tools_is_worked_around() {
    let template = "{# <｜tool▁calls▁begin｜> #}{% for m in messages %}\
        {% if loop.previtem and loop.previtem.role == m.role or m.role == 'system' and not loop.first %}\
        {{ raise_exception('take turns') }}{% endif %}\
        {% if m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}<|endoftext|>\
        {% elif m.role != 'tool' %}<｜User｜>{{ m.content }}{% endif %}{% endfor %}<｜Assistant｜>";
    check(&Chat::toy("toy", Some(template)), CallFormat::DeepSeekV31);
    let unknown = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}";
    assert_eq!(Chat::toy("toy", Some(unknown)).format.call_format(), None);
}

#[test]
fn v32_writes_tools_as_its_encoder_does() {
    let mut messages = script("suc21s");
    messages[2].reasoning = Some("hm".into());
    let text = Chat::toy("deepseek_v32", None).prompt(&messages, &with_tools(true)).text;
    let call = "<｜DSML｜invoke name=\"undeclared\">\n<｜DSML｜parameter name=\"z\" string=\"false\">1</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"a\" string=\"true\">x</｜DSML｜parameter>\n</｜DSML｜invoke>\n";
    let end = format!(
        "}}\n</functions>\n<｜User｜>w1.<｜Assistant｜><think>hm</think>w2.\n\n<｜DSML｜function_calls>\n{call}{call}\
         </｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>w4.</result>\n<result>w3.</result>\n\
         </function_results>\n\n</think><｜User｜>w5.<｜Assistant｜><think>"
    );
    assert!(
        text.starts_with("<｜begin▁of▁sentence｜>w0.\n\n## Tools\n\nYou have") && text.ends_with(&end),
        "{text}"
    );
}

#[test]
fn kwargs_reach_templates_and_drive_the_built_in_formats() {
    let options = |kwargs: Value| ChatOptions {
        template_kwargs: kwargs.as_object().unwrap().clone(),
        ..Default::default()
    };
    let echo =
        Chat::toy("toy", Some("{# 'xhigh' #}{{ colour }} {{ enable_thinking }} {{ reasoning_effort }}"));
    let kwargs = json!({"colour": "red", "thinking": true, "reasoning_effort": "high"});
    assert_eq!(echo.prompt(&script("u"), &options(kwargs)).text, "red True xhigh");

    let mut messages = script("uau");
    messages[1].reasoning = Some("pondered".into());
    for chat in [Chat::toy("deepseek_v4", None), Chat::toy("deepseek_v32", None)] {
        for (kwargs, reasons, keeps) in [
            (json!({"enable_thinking": true}), true, false),
            (json!({"thinking_mode": "thinking", "drop_thinking": false}), true, true),
            (json!({"reasoning_effort": "minimal", "preserve_thinking": true}), true, true),
            (json!({"reasoning_effort": "max", "thinking": false}), false, false),
            (json!({"reasoning_effort": "none", "thinking": null}), false, false),
        ] {
            let prompt = chat.prompt(&messages, &options(kwargs));
            assert_eq!((prompt.in_reasoning, prompt.text.contains("pondered")), (reasons, keeps));
        }
    }
    for name in ["messages", "tools", "bos_token", "thinking", "reasoning_effort", "thinking_mode"] {
        let refused = echo.format.prompt(&echo.tokenizer, &messages, &options(json!({name: "x"})));
        assert!(matches!(refused, Err(Error::Kwarg { name: named, .. }) if named == name));
    }
}
