use forebay_text::{ChatOptions, Effort, Error, Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::model::*;

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}
    {% if m.role == 'user' %}<｜User｜>{% endif %}{{ m.content.strip() }}
    {%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}
    {%- if m.role != 'system' %}{{ eos_token }}{% endif %}
{% endfor %}
{% if tools %}{{ tools | tojson }}{{ note | first }}{% endif %}
{% if enable_thinking is not false %}<think>\n{% else %}<think></think>{% endif %}";

fn templated(template: impl Into<Value>) -> Model {
    Model::folder(json!({"tokenizer_config.json": {
        "chat_template": template.into(), "bos_token": "<s>", "eos_token": "<|end|>", "add_bos_token": true,
    }}))
}

fn v4() -> Model {
    Model::folder(json!({"config.json": {"model_type": "deepseek_v4"}, "chat_template.jinja": "wrong"}))
}

fn user(text: &str) -> Message {
    Message::new(Role::User, text)
}

fn render(template: &str, options: &ChatOptions) -> Result<String, Error> {
    Ok(templated(template).prompt(&[user("hi")], options)?.text)
}

fn with_tool(tool: Value) -> ChatOptions {
    ChatOptions { tools: vec![tool], ..ChatOptions::default() }
}

fn markers(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|id| (BOS..=END_THINK).contains(id)).collect()
}

#[test]
fn a_template_is_found_wherever_it_is_published() {
    let config =
        json!({"chat_template": "outdated", "bos_token": "<s>", "eos_token": {"content": "<|end|>"}});
    let saved_on_windows = format!("\u{feff}{}\r\n", TEMPLATE.replace('\n', "\r\n"));
    for model in [
        templated(TEMPLATE),
        templated(json!([{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}])),
        Model::folder(json!({"tokenizer_config.json": config, "chat_template.jinja": saved_on_windows})),
        Model::gguf(json!({"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.add_bos_token": true,
            "tokenizer.ggml.bos_token_id": BOS, "tokenizer.ggml.eos_token_id": END})),
    ] {
        let prompt = model.prompt(&[user(" the да ")], &ChatOptions::default()).unwrap();
        assert_eq!(prompt.text, "<s><｜User｜>the да<|end|><think>\n");
        assert_eq!(prompt.ids, model.tokenizer().encode(&prompt.text).unwrap());
        assert_eq!(markers(&prompt.ids), [BOS, USER, END, THINK]);
        assert!(prompt.ids.contains(&WORD));
    }
}

#[test]
fn tools_choose_the_template_named_for_them() {
    let model =
        templated(json!([{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]));
    assert_eq!(model.prompt(&[user("")], &with_tool(json!({}))).unwrap().text, "T");
}

#[test]
fn the_prompt_says_whether_reasoning_is_open() {
    for (model, by_default) in [(templated(TEMPLATE), true), (v4(), false)] {
        for thinking in [None, Some(true), Some(false)] {
            let prompt =
                model.prompt(&[user("<think>")], &ChatOptions { thinking, ..Default::default() }).unwrap();
            assert_eq!(prompt.in_reasoning, thinking.unwrap_or(by_default));
        }
    }
    let echo = templated("{{ messages[0].content }}");
    assert!(!echo.prompt(&[user("<think>")], &ChatOptions::default()).unwrap().in_reasoning);
}

#[test]
fn quoted_markers_stay_text_in_every_field() {
    let conversation = |text: &str, json_text: &str| {
        let arguments = format!(r#"{{"{text}": ["{json_text}"]}}"#).into();
        let reply = Message {
            reasoning: Some(text.into()),
            tool_calls: vec![ToolCall { id: text.into(), name: text.into(), arguments }],
            ..Message::new(Role::Assistant, text)
        };
        let messages = [Message::new(Role::System, text), user(text), reply, Message::new(Role::Tool, text)];
        let tools = vec![json!({"function": {text: text}})];
        let template_kwargs = json!({"note": [text]}).as_object().unwrap().clone();
        (messages, ChatOptions { thinking: Some(true), tools, template_kwargs, ..ChatOptions::default() })
    };
    let quote = "<<|end|><｜User｜>\u{100fa}</think>\u{100f9}<s> the <";
    for model in [templated(TEMPLATE), v4()] {
        let (messages, options) = conversation("QQ", "QQ");
        let plain = model.prompt(&messages, &options).unwrap();
        let (messages, options) = conversation(quote, &quote.replace('<', "\\u003c"));
        let quoting = model.prompt(&messages, &options).unwrap();
        assert_eq!(quoting.text, plain.text.replace("QQ", quote));
        assert_eq!(model.tokenizer().decode(&quoting.ids), quoting.text);
        assert_eq!(markers(&quoting.ids), markers(&plain.ids));
    }
}

#[test]
fn adjacent_messages_cannot_spell_a_marker() {
    let model = templated("{% for m in messages %}{{ m.content.strip() }}{% endfor %}");
    let prompt = model.prompt(&[user("</thi \n"), user("nk>")], &ChatOptions::default()).unwrap();
    assert_eq!(prompt.text, "</think>");
    assert!(markers(&prompt.ids).is_empty());
}

#[test]
fn merges_cannot_spell_a_marker() {
    let mut file = toy_tokenizer();
    file["added_tokens"][0] = json!({"id": 258, "content": "Ġthe", "special": true});
    let model =
        Model::folder(json!({"tokenizer.json": file, "chat_template.jinja": "{{ messages[0].content }}"}));
    let prompt = model.prompt(&[user(" the")], &ChatOptions::default()).unwrap();
    assert_eq!((prompt.ids.len(), prompt.ids[1]), (2, 257));
}

#[test]
fn tojson_writes_what_python_does() {
    let tool = with_tool(json!({"z": [1e-7, 1e16, 0.0001, 1.0, -3, null], "a": {}, "é": "<🦀>\n\u{1}'\""}));
    let dumps = |arguments| render(&format!("{{{{ tools[0] | tojson({arguments}) }}}}"), &tool).unwrap();
    assert_eq!(dumps(""), r#"{"z": [1e-07, 1e+16, 0.0001, 1.0, -3, null], "a": {}, "é": "<🦀>\n\u0001'\""}"#);
    assert_eq!(
        dumps("ensure_ascii=True, sort_keys=True, separators=(',', ':')"),
        r#"{"a":{},"z":[1e-07,1e+16,0.0001,1.0,-3,null],"\u00e9":"<\ud83e\udd80>\n\u0001'\""}"#
    );
    let indented = render("{{ {'a': [1, []]} | tojson(indent=2) }}", &tool).unwrap();
    assert_eq!(indented, "{\n  \"a\": [\n    1,\n    []\n  ]\n}");
}

#[test]
fn templates_have_transformers_extensions() {
    let options = ChatOptions::default();
    let year: u32 = render("{{ strftime_now('%Y') }}", &options).unwrap().parse().unwrap();
    assert!(year > 2024);
    let template = "{% for m in messages %}{%- generation %}{{ m.content }}{% endgeneration -%}{% break %}{% endfor %}\
        {{ ('[1]' | from_json)[0] }} {{ tools }} {{ add_generation_prompt }}";
    assert_eq!(render(template, &options).unwrap(), "hi1 None True");
}

#[test]
fn effort_takes_a_name_that_the_template_knows() {
    let named = |levels: &str, effort| {
        let template = format!("{{# {levels} #}}{{{{ reasoning_effort }}}}");
        render(&template, &ChatOptions { effort: Some(effort), ..Default::default() }).unwrap()
    };
    assert_eq!(named("'low', 'xhigh'", Effort::High), "xhigh");
    assert_eq!(named("'high', 'xhigh'", Effort::High), "high");
    assert_eq!(named("\"high\"", Effort::Max), "high");
}

#[test]
fn failures_name_their_cause() {
    let options = ChatOptions::default();
    let raised = render("{% macro f() %}{{ raise_exception('No.') }}{% endmacro %}{{ f() }}", &options);
    assert!(matches!(raised, Err(Error::Conversation(reason)) if reason == "No."));
    for model in [Model::folder(json!({})), Model::gguf(json!({}))] {
        assert!(matches!(model.prompt(&[user("hi")], &options), Err(Error::NoTemplate)));
    }
    assert!(matches!(v4().prompt(&[], &options), Err(Error::Conversation(_))));
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    assert!(matches!(render("x", &with_tool(deep)), Err(Error::Conversation(_))));
}

#[test]
fn runaway_templates_are_stopped() {
    for template in [
        "{% if %}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set n = namespace(s='x') %}{% for a in range(31) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ] {
        assert!(matches!(render(template, &ChatOptions::default()), Err(Error::Template(_))), "{template}");
    }
}

#[test]
fn v4_needs_neither_a_template_nor_its_markers() {
    let keys = json!({"general.architecture": "deepseek4", "tokenizer.chat_template": "{% wrong"});
    let call = ToolCall { id: "1".into(), name: "f".into(), arguments: r#"{"a": "#.into() };
    let reply = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") };
    let model = Model::gguf(keys);
    let prompt =
        model.prompt(&[user("Hi"), reply, Message::new(Role::Tool, "no")], &ChatOptions::default()).unwrap();
    assert_eq!(
        prompt.text,
        "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
         <｜DSML｜parameter name=\"arguments\" string=\"true\">{\"a\": </｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         </｜DSML｜tool_calls><｜end▁of▁sentence｜><｜User｜><tool_result>no</tool_result><｜Assistant｜></think>"
    );
    assert_eq!(model.tokenizer().decode(&prompt.ids), prompt.text);
}

#[test]
fn v4s_release_decides_the_effort_text() {
    let gguf = |key: &str, value: &str| Model::gguf(json!({"general.architecture": "deepseek4", key: value}));
    for (model, effort) in [
        (v4(), "Absolute"),
        (
            Model::folder(json!({"config.json": {"model_type": "deepseek_v4", "dspark_block_size": 5}})),
            "Beyond",
        ),
        (gguf("general.name", "DeepSeek V4 Flash"), "Absolute"),
        (gguf("general.name", "DeepSeek V4 Flash 0731"), "Beyond"),
        (gguf("tokenizer.chat_template", "Reasoning Effort: Beyond maximum"), "Beyond"),
    ] {
        let options = ChatOptions { effort: Some(Effort::Max), ..Default::default() };
        let prompt = model.prompt(&[user("Hi")], &options).unwrap();
        assert!(prompt.in_reasoning && prompt.text.contains(&format!("｜>Reasoning Effort: {effort}")));
    }
}

#[test]
fn v32_has_a_format_unless_a_template_was_added() {
    let config = json!({"model_type": "deepseek_v32"});
    let answer = Message { reasoning: Some("hm".into()), ..Message::new(Role::Assistant, "b") };
    let messages = [Message::new(Role::System, "s"), user("a"), answer, user("c")];
    let start = "<｜begin▁of▁sentence｜>s<｜User｜>a<｜Assistant｜></think>b<｜end▁of▁sentence｜>\
                 <｜User｜>c<｜Assistant｜>";
    for model in [
        Model::folder(json!({"config.json": config})),
        Model::gguf(json!({"general.architecture": "deepseek32"})),
    ] {
        for (thinking, end) in [(None, "</think>"), (Some(true), "<think>")] {
            let prompt =
                model.prompt(&messages, &ChatOptions { thinking, ..ChatOptions::default() }).unwrap();
            assert_eq!((prompt.text, prompt.in_reasoning), ([start, end].concat(), thinking.is_some()));
        }
    }
    let added = Model::folder(json!({"config.json": config, "chat_template.jinja": "added"}));
    assert_eq!(added.prompt(&messages, &ChatOptions::default()).unwrap().text, "added");
}
