//! Replies in every format, parsed wherever their tokens split.

use std::collections::HashMap;

use forebay_text::CallFormat::{self, *};
use forebay_text::{ChatOptions, Message, Part, Prompt, ReplyParser, Role, Tokenizer};
use serde_json::{Value, json};

use crate::model::{MARKERS, Model, marked_tokenizer};

/// A reply's parts, added up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sum {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<(String, String)>,
    pub broken: bool,
    pub stop: Option<String>,
}

pub fn parse(mut parser: ReplyParser, tokenizer: &Tokenizer, ids: &[u32], cut: bool) -> Sum {
    let mut parts = Vec::new();
    ids.iter().for_each(|&id| parser.push(tokenizer, id, &mut parts));
    if cut {
        parser.cut_short(&mut parts)
    } else {
        parser.finish(&mut parts)
    }
    let mut sum =
        Sum { broken: !parser.calls_are_whole(), stop: parser.stopped().map(Into::into), ..Sum::default() };
    let mut in_call = false;
    for part in parts {
        let (Part::Reasoning(text) | Part::Text(text) | Part::Call(text) | Part::Arguments(text)) = &part;
        assert!(!text.is_empty());
        match &part {
            Part::Reasoning(_) => sum.reasoning += text,
            Part::Text(_) => sum.text += text,
            Part::Call(_) => sum.calls.push((text.clone(), String::new())),
            Part::Arguments(_) => sum.calls.last_mut().filter(|_| in_call).unwrap().1 += text,
        }
        in_call = matches!(part, Part::Call(_) | Part::Arguments(_));
    }
    assert_eq!(parser.calls(), sum.calls.len());
    let is_object =
        |call: &(_, String)| serde_json::from_str::<Value>(&call.1).is_ok_and(|it| it.is_object());
    assert_eq!(sum.calls.iter().all(is_object), !sum.broken, "{sum:?}");
    sum
}

fn sum(reasoning: &str, text: &str, calls: &[(&str, &str)]) -> Sum {
    let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    Sum { reasoning: reasoning.into(), text: text.into(), calls, ..Sum::default() }
}

const FORMATS: [CallFormat; 7] = [DeepSeekV4, DeepSeekV32, DeepSeekV31, DeepSeekV3, QwenXml, Hermes, Granite];
/// Inside a marker's text, it has that spelled with ordinary tokens.
const SPELLED: char = '¦';

/// Calls to `f`, as the format's tags spell them.
fn calls(format: CallFormat, values: &[&str]) -> String {
    let tags = format.tags();
    let call = |value: &&str| {
        let arguments = match tags.parameters {
            Some(it) => [it.before_key, "s", it.before_string, value, it.after_value].concat(),
            None => arguments(value),
        };
        [tags.before_name, "f", tags.after_name, &arguments, tags.after_arguments].concat()
    };
    [tags.open, &values.iter().map(call).collect::<Vec<_>>().join(tags.between), tags.close].concat()
}

fn arguments(value: &str) -> String {
    format!("{{\"s\": {}}}", json!(value))
}

#[derive(Clone)]
struct Setting {
    format: CallFormat,
    thinking: Option<bool>,
    markers: Vec<&'static str>,
    stop: Vec<String>,
    cut: bool,
}

fn setting(format: CallFormat) -> Setting {
    // Granite's vocabulary lacks Qwen's tags.
    let markers = MARKERS.into_iter().filter(|it| format != Granite || !it.ends_with("tool_call>")).collect();
    Setting { format, thinking: Some(false), markers, stop: vec![], cut: false }
}

fn thinking(format: CallFormat) -> Setting {
    Setting { thinking: Some(true), ..setting(format) }
}

fn tools() -> Vec<Value> {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "number"}, "i": {"type": "integer"}, "b": {"type": "boolean"},
        "any": {"anyOf": [{"type": "object"}, {"type": "null"}]}, "list": {"type": ["string", "null"]},
        "one": {"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]}, "enum": {"enum": ["1", "2"]},
    });
    let defs = json!({"loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}});
    vec![
        json!({"type": "function", "function": {"name": "f", "parameters": {"properties": properties, "$defs": defs}}}),
    ]
}

/// A vocabulary with a token for every short run of bytes in some text.
struct Rig {
    setting: Setting,
    tokenizer: Tokenizer,
    prompt: Prompt,
    ids: HashMap<Vec<u8>, u32>,
}

const LONGEST: usize = 9;

impl Rig {
    fn new(setting: &Setting, text: &[u8]) -> Self {
        let mut runs: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).collect();
        runs.extend((2..=LONGEST).flat_map(|len| text.windows(len).map(Vec::from)));
        runs.retain(|run| !setting.markers.iter().any(|marker| marker.as_bytes() == run));
        let mut ids = HashMap::new();
        for run in runs {
            let next = ids.len() as u32;
            ids.entry(run).or_insert(next);
        }
        let visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let hidden: HashMap<_, _> = (0..=255).filter(|byte| !visible(byte)).zip('\u{100}'..).collect();
        let spell = |run: &[u8]| -> String {
            run.iter().map(|it| *hidden.get(it).unwrap_or(&char::from(*it))).collect()
        };
        let mut file = marked_tokenizer();
        file["model"] =
            json!({"vocab": ids.iter().map(|(run, &id)| (spell(run), id)).collect::<Value>(), "merges": []});
        let added =
            setting.markers.iter().zip(ids.len()..).map(|(text, id)| json!({"id": id, "content": text}));
        file["added_tokens"] = added.collect();

        let padded = matches!(setting.format, QwenXml | Hermes);
        let model = Model::folder(json!({
            "tokenizer.json": file,
            "config.json": {"model_type": if padded { "toy" } else { "deepseek_v4" }},
            "chat_template.jinja": "{{ '<think>\\n' if thinking else '.' }}",
        }));
        let options = ChatOptions { thinking: setting.thinking, ..ChatOptions::default() };
        let prompt = model.prompt(&[Message::new(Role::User, "")], &options).unwrap();
        Self { setting: setting.clone(), tokenizer: model.tokenizer(), prompt, ids }
    }

    fn split(&self, mut reply: &[u8], mut len: impl FnMut() -> usize) -> Vec<u32> {
        let mut ids = Vec::new();
        let marker =
            |text: &[u8]| self.setting.markers.iter().find(|marker| text.starts_with(marker.as_bytes()));
        let spelled = SPELLED.to_string().into_bytes();
        while !reply.is_empty() {
            if let Some(rest) = reply.strip_prefix(&spelled[..]) {
                reply = rest;
            } else if let Some(marker) = marker(reply) {
                ids.push(self.tokenizer.marker(marker).unwrap());
                reply = &reply[marker.len()..];
            } else {
                let ends = |&at: &usize| {
                    marker(&reply[at..]).is_some()
                        || reply[at..].starts_with(&spelled)
                        || !self.ids.contains_key(&reply[..=at])
                };
                let most = len().min(reply.len());
                let (run, rest) = reply.split_at((1..most).find(ends).unwrap_or(most));
                ids.push(self.ids[run]);
                reply = rest;
            }
        }
        ids
    }

    fn parser(&self) -> ReplyParser {
        ReplyParser::new(
            &self.tokenizer,
            &self.prompt,
            Some(self.setting.format),
            &tools(),
            &self.setting.stop,
        )
    }

    /// The sum, which must be the same for several splits.
    fn read(&self, reply: &[u8]) -> Sum {
        let sum = |ids: Vec<u32>| parse(self.parser(), &self.tokenizer, &ids, self.setting.cut);
        let (bytewise, mut rng) = (sum(self.split(reply, || 1)), fastrand::Rng::with_seed(1));
        for _ in 0..4 {
            assert_eq!(
                sum(self.split(reply, || rng.usize(1..=LONGEST))),
                bytewise,
                "{:?}",
                reply.escape_ascii().to_string()
            );
        }
        bytewise
    }
}

impl Setting {
    fn read(&self, reply: impl AsRef<[u8]>) -> Sum {
        Rig::new(self, reply.as_ref()).read(reply.as_ref())
    }
}

#[test]
fn no_piece_of_a_tag_leaks_and_held_text_is_sent() {
    let values = ["ls 2>&1", "a <", "\"é\\\n\t🦀 }", "", "\n"];
    let expected: Vec<_> = values.iter().map(|value| ("f".into(), arguments(value))).collect();
    for format in FORMATS {
        let reply = ["Look:", format.tags().gap, &calls(format, &values)].concat();
        for setting in [setting(format), Setting { markers: vec![], ..setting(format) }] {
            assert_eq!(
                setting.read(&reply),
                Sum { calls: expected.clone(), ..sum("", "Look:", &[]) },
                "{format:?}"
            );
        }
        for cut in [false, true] {
            for text in ["2 <", "a\n\n", "a\n\n<tool"] {
                assert_eq!(Setting { cut, ..setting(format) }.read(text), sum("", text, &[]));
            }
        }
    }
}

#[test]
fn a_string_streams_before_its_end() {
    for format in FORMATS {
        let reply = calls(format, &["first second"]);
        let rig = Rig::new(&setting(format), b"");
        let (mut parser, mut parts) = (rig.parser(), Vec::new());
        for id in rig.split(reply.split(" second").next().unwrap().as_bytes(), || 1) {
            parser.push(&rig.tokenizer, id, &mut parts);
        }
        assert_eq!(parts[0], Part::Call("f".into()));
        assert_eq!(parts.last(), Some(&Part::Arguments("t".into())), "{format:?}");
    }
}

#[test]
fn a_call_ends_reasoning() {
    for format in FORMATS {
        let reply = ["Hm.", format.tags().gap, &calls(format, &["x"])].concat();
        assert_eq!(thinking(format).read(&reply), sum("Hm.", "", &[("f", &arguments("x"))]));
        assert_eq!(thinking(format).read(reply + "</think>So"), sum("Hm.", "So", &[("f", &arguments("x"))]));
    }
}

fn qwen(key: &str, body: &str) -> String {
    let reply = format!("<tool_call>\n<function=f>\n<parameter={key}>{body}\n</function>\n</tool_call>");
    let sum = setting(QwenXml).read(reply);
    assert!(sum.text.is_empty() && sum.calls.len() == 1 && !sum.broken, "{sum:?}");
    sum.calls[0].1.strip_prefix(&format!("{{\"{key}\": ")).unwrap().strip_suffix('}').unwrap().into()
}

#[test]
fn a_qwen_value_loses_one_newline_at_each_end() {
    for (body, value) in [
        ("\n    if x:\n        y\n\n</parameter>", "    if x:\n        y\n"),
        ("\n\n  y </parameter>", "\n  y "),
        ("y</parameter>", "y"),
        ("\n</parameter>", ""),
        (
            "\n<parameter name=\"a\">1</parameter>\n</a>\n</parameter>",
            "<parameter name=\"a\">1</parameter>\n</a>",
        ),
        ("\n<tool_call></think>\n</parameter>", "<tool_call></think>"),
        ("\nunclosed", "unclosed"),
    ] {
        assert_eq!(qwen("s", body), json!(value).to_string());
    }
}

#[test]
fn values_follow_the_schema() {
    let big = "123456789012345678901234567890";
    for (key, text, json) in [
        ("s", "00731", r#""00731""#),
        ("s", "30", r#""30""#),
        ("s", "null", r#""null""#),
        ("n", "30", "30"),
        ("n", " -1.50e3 ", "-1.50e3"),
        ("i", "1000", "1000"),
        ("i", big, big),
        ("i", "soon", r#""soon""#),
        ("i", "-1.5", r#""-1.5""#),
        ("i", "007", r#""007""#),
        ("b", "True", "true"),
        ("any", r#"{"a":1}"#, r#"{"a":1}"#),
        ("any", r#"{"a":"#, r#""{\"a\":""#),
        ("any", "[1]", r#""[1]""#),
        ("list", "null", "null"),
        ("list", "None", r#""None""#),
        ("list", "nullify", r#""nullify""#),
        ("list", "1", r#""1""#),
        ("one", "[1, 2]", "[1, 2]"),
        ("one", "[1, 2", r#""[1, 2""#),
        ("enum", "1", r#""1""#),
        ("undeclared", "false", "false"),
        ("undeclared", "\"x\"", r#""\"x\"""#),
    ] {
        assert_eq!(qwen(key, &format!("\n{text}\n</parameter>")), json, "{key}: {text}");
    }
    for (key, string, text, json) in [
        ("undeclared", true, "30", r#""30""#),
        ("list", true, "null", r#""null""#),
        ("i", true, "30", "30"),
        ("i", false, big, big),
        ("i", false, "soon", r#""soon""#),
        ("s", false, r#""a\n""#, r#""a\n""#),
    ] {
        let reply = format!(
            "<｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"{key}\" string=\"{string}\">{text}</｜DSML｜parameter></｜DSML｜invoke>"
        );
        assert_eq!(setting(DeepSeekV4).read(reply), sum("", "", &[("f", &format!("{{\"{key}\": {json}}}"))]));
    }
}

#[test]
fn a_limit_inside_a_call_leaves_it_broken_and_no_tag_in_the_text() {
    for format in FORMATS {
        let reply = ["Look:", format.tags().gap, &calls(format, &["ab", "cd"])].concat();
        let rig = Rig::new(&setting(format), b"");
        let (ids, mut broken) = (rig.split(reply.as_bytes(), || 1), 0);
        for len in 5..=ids.len() {
            let sum = parse(rig.parser(), &rig.tokenizer, &ids[..len], true);
            // Until it is whole, or has a marker, the first tag is text like any other.
            let unproven =
                sum.calls.is_empty() && !sum.text.contains(['>', '｜']) && reply.starts_with(&sum.text);
            assert!(sum.text == "Look:" || unproven, "{format:?}: {sum:?}");
            assert!(
                sum.calls.iter().zip(["ab", "cd"]).all(|(call, value)| arguments(value).starts_with(&call.1))
            );
            broken += usize::from(sum.broken);
        }
        assert!(broken > 10);
    }
}

#[test]
fn only_real_tokens_count() {
    assert_eq!(
        thinking(DeepSeekV4).read("a<¦/think>b</think>c</think>"),
        sum("a</think>b", "c</think>", &[])
    );
    let undecided = Setting { thinking: None, ..setting(Hermes) };
    assert_eq!(undecided.read("<¦think>a"), sum("", "<think>a", &[]));
    assert_eq!(undecided.read("a<think>"), sum("", "a<think>", &[]));
    for format in FORMATS.into_iter().filter(|&format| format != Granite) {
        let text = calls(format, &["x"]);
        assert_eq!(setting(format).read(text.replace('｜', "｜¦").replace('<', "<¦")), sum("", &text, &[]));
    }
    let quoting = setting(DeepSeekV4).read(calls(DeepSeekV4, &["</｜¦DSML｜parameter>"]));
    assert_eq!(quoting, sum("", "", &[("f", &arguments("</｜DSML｜parameter>"))]));
}

#[test]
fn separators_belong_to_no_part() {
    let undecided = Setting { thinking: None, ..setting(Hermes) };
    assert_eq!(undecided.read("<think>\na\n\nb\n</think>\n\nc\n"), sum("a\n\nb", "c\n", &[]));
    assert_eq!(undecided.read("<think>\n\n</think>\n\nc"), sum("", "c", &[]));
    assert_eq!(thinking(DeepSeekV4).read("\na\n</think>\nb"), sum("\na\n", "\nb", &[]));
    for format in FORMATS {
        let (call, f) = (calls(format, &["x"]), ("f", r#"{"s": "x"}"#));
        assert_eq!(setting(format).read(format!("\n\n{call}")), sum("", "", &[f]));
        assert_eq!(setting(format).read("\n\na"), sum("", "\n\na", &[]));
        assert_eq!(setting(format).read(format!("{call}\n\n{call}\n")), sum("", "", &[f, f]));
        assert_eq!(setting(format).read(format!("{call} Done.")), sum("", " Done.", &[f]));
    }
}

#[test]
fn what_proves_to_be_no_call_is_text() {
    let long = format!("<tool_call>\n<function={}>", "f".repeat(600));
    for (format, text) in [
        (DeepSeekV4, "a\n\n<｜DSML｜tool_calls>\nNever mind."),
        (DeepSeekV4, "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\nb"),
        (DeepSeekV3, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\nno"),
        (QwenXml, "Write <tool_call> first, or <tool_call>"),
        (QwenXml, &long),
        (Hermes, "a\n<tool_call>\n{'name': 'f'}\n</tool_call>"),
        (Hermes, "<tool_call>\n{\"name\": 3, \"arguments\": {}}\n</tool_call>"),
        (Hermes, "<tool_call>\n{\"na"),
        (Granite, r#"<tool_call>[{"arguments": {"city": "Paris"}}]"#),
        (Granite, "<|tool_call|>[]"),
    ] {
        assert_eq!(setting(format).read(text), sum("", text, &[]));
        assert_eq!(thinking(format).read(format!("{text}</think>b")), sum(text, "b", &[]));
    }
}

#[test]
fn slips_do_not_cost_a_call() {
    let one = r#"{"a": 1}"#;
    for (format, reply, arguments, text) in [
        (Granite, r#"<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]"#, one, ""),
        (Granite, r#"<|tool_call|><tool_call> [ {"arguments": {"a": 1}, "name": "f"} ]"#, one, ""),
        (Granite, r#"<tool_call>{"type": "function", "name":"f", "parameters":{"a": 1}}"#, one, ""),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>"#, one, ""),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, one, ""),
        (Hermes, r#"<tool_call>{"name": "f"}</tool_call>"#, "{}", ""),
        (
            Hermes,
            "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n</tool_call>\"}}",
            r#"{"a": "\n</tool_call>"}"#,
            "",
        ),
        (QwenXml, "<tool_call><function=f>Hm, <parameter=a>1</parameter></tool_call>", one, "Hm,"),
        (QwenXml, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n", one, ""),
        (
            DeepSeekV4,
            "<｜DSML｜function_calls><｜DSML｜invoke name=\"f\"></｜DSML｜function_calls>",
            "{}",
            "",
        ),
    ] {
        assert_eq!(setting(format).read(reply), sum("", text, &[("f", arguments)]), "{reply}");
    }
    for arguments in ["{\"a\": [1\n", "{a: 1}"] {
        let reply = format!("<tool_call>{{\"name\": \"f\", \"arguments\": {arguments}</tool_call>b");
        assert_eq!(setting(Hermes).read(reply), Sum { broken: true, ..sum("", "b", &[("f", arguments)]) });
    }
}

#[test]
fn characters_come_whole_and_invalid_bytes_are_replaced() {
    let read = thinking(DeepSeekV4).read(b"\xf0\x9f\xa6\x80\xf0\x9f</think>\xffa\xe4\xbd");
    assert_eq!(read, sum("🦀\u{fffd}", "\u{fffd}a\u{fffd}", &[]));
}

#[test]
fn a_stop_string_cuts_only_the_answer() {
    let stopping =
        |stop: &[&str]| Setting { stop: stop.iter().map(|&it| it.into()).collect(), ..thinking(DeepSeekV4) };
    let stopped = |stop: &str, sum: Sum| Sum { stop: Some(stop.into()), ..sum };
    let fox = stopping(&["red fox", ""]);
    assert_eq!(fox.read("red fox</think>a red red foxes"), stopped("red fox", sum("red fox", "a red ", &[])));
    assert_eq!(fox.read("</think>a red"), sum("", "a red", &[]));
    let call = calls(DeepSeekV4, &["red fox"]);
    let f = ("f", r#"{"s": "red fox"}"#);
    assert_eq!(fox.read(format!("</think>red\n\n{call} fox")), sum("", "red fox", &[f]));
    assert_eq!(fox.read(format!("</think>red fox{call}")), stopped("red fox", Sum::default()));
    assert_eq!(stopping(&["\n"]).read(format!("</think>a\n\n{call}")), sum("", "a", &[f]));
    assert_eq!(stopping(&["<"]).read("</think>2 <"), stopped("<", sum("", "2 ", &[])));
}

#[test]
fn stop_strings_agree_with_a_plain_search() {
    let (rig, mut rng) =
        (Rig::new(&setting(Hermes), "aaabbabaééaébé".as_bytes()), fastrand::Rng::with_seed(2));
    for _ in 0..2000 {
        let mut word = |len| -> String {
            (0..rng.usize(1..len)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()).collect()
        };
        let (text, stop) = (word(14), [word(7), word(7), word(5)]);
        let found =
            stop.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at, stop))).min();
        let expected = Sum {
            stop: found.map(|it| it.2.clone()),
            ..sum("", &text[..found.map_or(text.len(), |it| it.1)], &[])
        };
        let ids = rig.split(text.as_bytes(), || rng.usize(1..5));
        assert_eq!(
            parse(ReplyParser::plain(&stop), &rig.tokenizer, &ids, false),
            expected,
            "{text} {stop:?}"
        );
    }
}

#[test]
fn mangled_replies_add_up_the_same_wherever_tokens_split() {
    let mut rng = fastrand::Rng::with_seed(3);
    for format in FORMATS {
        let whole =
            ["Hm\n</think>\n\né 2 <", format.tags().gap, &calls(format, &["[1, \"🦀\"]", "x\n"]), " stop"]
                .concat();
        let pieces: Vec<_> = whole.split_inclusive(['>', '\n', '"', ' ']).collect();
        for (cut, markers) in [(false, setting(format).markers), (true, vec!["<think>", "</think>"])] {
            let stop = vec!["stop".into(), "\n\n\n".into()];
            let rig = Rig::new(&Setting { cut, markers, stop, ..thinking(format) }, whole.as_bytes());
            let mut with_calls = 0;
            for _ in 0..40 {
                let mut mangled = pieces.clone();
                for _ in 0..rng.usize(..5) {
                    let at = rng.usize(..mangled.len());
                    match rng.bool() {
                        true => drop(mangled.remove(at)),
                        false => mangled.insert(at, rng.choice(&pieces).unwrap()),
                    }
                }
                let reply = mangled.concat().into_bytes();
                let sum = rig.read(&reply[..rng.usize(..2 * reply.len()).min(reply.len())]);
                with_calls += usize::from(!sum.calls.is_empty());
            }
            assert!(with_calls > 10, "{format:?}");
        }
    }
}

/// Work that grew with the square of these would take minutes.
#[test]
fn long_replies_and_stop_strings_take_linear_time() {
    let long = "a".repeat(30_000);
    let stop: Vec<_> = (0..200).map(|len| "a".repeat(len * 5) + "b").chain([long.clone() + "b"]).collect();
    for format in [QwenXml, Hermes] {
        let rig = Rig::new(&Setting { stop: stop.clone(), ..setting(format) }, b"");
        let text = long.clone() + &long + &"\n".repeat(20_000) + ".";
        let ids = rig.split([text.as_str(), &calls(format, &[&long])].concat().as_bytes(), || 1);
        assert!(
            parse(rig.parser(), &rig.tokenizer, &ids, false) == sum("", &text, &[("f", &arguments(&long))])
        );
    }
}
