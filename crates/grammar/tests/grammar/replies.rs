//! What a good model writes is allowed, and what a bad one writes is stopped at the fault.

use forebay_grammar::{Calls, Demands};
use forebay_text::CallFormat;
use serde_json::{Value, json};

use crate::rig::{Rig, Start, demands, rigs, tool};
use crate::schemas::usual;

fn follow(rig: &Rig, start: Start, demands: Demands, text: &str) -> Result<(), String> {
    rig.follow(rig.guide(start, demands).unwrap().unwrap(), &rig.spell(text, false))
}

#[test]
fn calls_as_the_format_spells_them_are_allowed() {
    let arguments = [
        json!({"path": "if a <b && c</d>:\n  \"é\"\\\n", "offset": -9_007_199_254_740_991_i64, "flags": [true]}),
        json!({"z": "null", "tree": {"kids": [{}, {"kids": []}]}, "again": "<\"é\">\n"}),
        json!({"short": "a\nb", "code": "xylophone", "day": "2024-02-29", "host": "10.0.0.255"}),
        json!({"maybe": null, "either": 550, "list": [7, 7], "one": {}}),
        json!({"a": 1, "b": "c", "other": 2}),
        json!({}),
        json!({"z": [1, {"x": null}], "a": "anything"}),
    ];
    let names = ["f", "f_1", "f2", "g.h", "i-j", "k", "loose"];
    let mut tools: Vec<_> =
        names.iter().zip(usual()).map(|(name, schema)| tool(name, true, schema)).collect();
    tools.push(tool("loose", false, json!({"properties": {"a": {"not": {"const": 1}}}})));
    let calls: Vec<_> = names.into_iter().zip(arguments).collect();
    for rig in rigs() {
        let (text, gap) = (rig.write(&calls), rig.format.tags().gap);
        for (start, calls_are, lead, long) in [
            (Start::Answer, Calls::Required, String::new(), false),
            (Start::Undecided, Calls::Required, "<think>Say <tool_call> tags.</think>\n\n".into(), true),
            (Start::Reasoning, Calls::Auto, format!("Unfinished{gap}"), true),
            (Start::Answer, Calls::Auto, format!("1 < 2, so:{gap}"), false),
        ] {
            let tokens = rig.spell(&(lead + &text), long);
            let guide = rig.guide(start, demands(&tools, calls_are)).unwrap().unwrap();
            assert_eq!(rig.follow(guide, &tokens), Ok(()), "{:?}, {start:?}", rig.format);
            let parsed = rig.parse(start, &tools, &tokens).calls;
            let parsed =
                parsed.iter().map(|(name, text)| (&**name, serde_json::from_str::<Value>(text).unwrap()));
            assert_eq!(parsed.collect::<Vec<_>>(), calls, "{:?}", rig.format);
        }
    }
}

#[test]
fn granite_may_open_with_its_token_or_with_text() {
    let (rig, tools) = (Rig::new(CallFormat::Granite, true), [tool("f", true, Value::Null)]);
    for open in ["<|tool_call|>", "<tool_call>"] {
        for calls in [Calls::Required, Calls::Auto] {
            let text = format!(r#"{open}[{{"name":"f","arguments":{{}}}}]"#);
            assert_eq!(follow(&rig, Start::Answer, demands(&tools, calls), &text), Ok(()));
        }
    }
}

#[test]
fn reasoning_is_free_but_cannot_end_a_reply_that_owes_an_answer() {
    let (rig, schema) = (rigs().next().unwrap(), json!({"type": "object"}));
    let demands = Demands { answer: Some(&schema), ..demands(&[], Calls::Auto) };
    assert_eq!(follow(&rig, Start::Reasoning, demands, "Hm <|im_start|>"), Err("Hm <|im_start|>".into()));
    assert_eq!(follow(&rig, Start::Reasoning, demands, "Hm</think>\n\n{\n  \"a\": 1\n}"), Ok(()));
    assert_eq!(follow(&rig, Start::Answer, demands, "<think></think>{}"), Err(String::new()));
}

#[test]
fn whitespace_is_bounded() {
    let (rig, schema) = (rigs().next().unwrap(), json!({"type": "object"}));
    let demands = Demands { answer: Some(&schema), ..demands(&[], Calls::Auto) };
    for (lead, most) in [("", 2), ("{", 41), ("{\"a\":", 41), ("{\"a\": 1", 41), ("{}", 0)] {
        for padding in [" ".repeat(99), "\n".repeat(99), " \n\t".repeat(33), format!("\n{}", " ".repeat(99))]
        {
            let reached = follow(&rig, Start::Answer, demands, &format!("{lead}{padding}")).unwrap_err();
            assert!((lead.len()..=lead.len() + most).contains(&reached.len()), "{reached:?}");
        }
    }
}

#[test]
fn only_what_is_demanded_is_constrained() {
    let (rig, tools) = (Rig::new(CallFormat::Hermes, true), [tool("f", false, usual().swap_remove(0))]);
    assert!(rig.guide(Start::Answer, demands(&tools, Calls::Auto)).unwrap().is_none());
    assert!(rig.guide(Start::Answer, demands(&[], Calls::None)).unwrap().is_none());

    let forbidden = follow(&rig, Start::Answer, demands(&tools, Calls::None), "So <tool_call>");
    assert_eq!(forbidden, Err("So ".into()));

    let single = Demands { parallel: false, ..demands(&tools, Calls::Auto) };
    let call = ("f", json!({"offset": 1, "path": "out of order"}));
    let once = rig.write(std::slice::from_ref(&call));
    assert_eq!(follow(&rig, Start::Answer, single, &once), Ok(()));
    assert_eq!(follow(&rig, Start::Answer, single, &rig.write(&[call.clone(), call])), Err(once.clone()));
    assert!(follow(&rig, Start::Answer, demands(&tools, Calls::Required), &once).is_err());
}

#[test]
fn unquoted_strings_take_the_usual_spellings_of_each_format() {
    let rig = Rig::new(CallFormat::DeepSeekV4, true);
    for (format, good, bad) in [
        ("date", "2000-02-29", "1900-02-29"),
        ("time", "23:59:07.25+05:30", "24:00:00Z"),
        ("date-time", "2026-12-31T08:00:00Z", "2026-11-31T08:00:00Z"),
        ("duration", "P1Y2M3DT4H5M", "PT"),
        ("hostname", "a-1.example", "-a.example"),
        ("email", "o'neil.b+c@mail.example", "a..b@mail.example"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://a.example/b%20c?d=e#f", "no scheme"),
    ] {
        let tools = [tool("f", true, json!({"properties": {"a": {"type": "string", "format": format}}}))];
        let fits = |value: &str| {
            let text = rig.write(&[("f", json!({"a": value}))]);
            follow(&rig, Start::Answer, demands(&tools, Calls::Required), &text).is_ok()
        };
        assert!(fits(good) && !fits(bad), "{format}");
    }
}
