//! The values of formats that write a string as it is, without quotes or escapes.

use regex_syntax::hir::{Hir, HirKind, Look};
use serde_json::{Map, Value, json};

use crate::brief;
use crate::lark::{literal, regex};
use crate::schema::{Budget, MAX_DEPTH, Schema};

const ANY_TEXT: &str = "(?s:.*)";

/// The other types, each with how text starts that a parser may take for one.
const KINDS: [(&str, &str); 5] =
    [("null", "null"), ("boolean", "true|false"), ("number", "[-0-9]"), ("array", r"\["), ("object", r"\{")];

/// Schemas that all hold.
type Conjunction<'a> = Vec<&'a Map<String, Value>>;

/// The ways to write a value.
pub(crate) struct Spelling {
    /// Terminal expressions that a string must all match, if it may be a string.
    pub text: Option<Vec<String>>,
    /// The schema of what is written as JSON.
    pub json: Option<Value>,
}

/// If the format is `untyped`, the parser goes by the text and the schema's types to tell a string from JSON.
pub(crate) fn spelling(
    schema: &Schema,
    node: &Value,
    untyped: bool,
    budget: &mut Budget,
) -> Result<Spelling, String> {
    let options = options(schema, node, 0, budget)?;
    let mut strings = Vec::new();
    for option in options.iter().filter(|option| allows(option, "string")) {
        strings.push(conditions(option)?);
    }
    let any_text = strings.iter().any(Vec::is_empty);
    let mut text = (!strings.is_empty()).then(Vec::new);
    if let Some(text) = text.as_mut().filter(|_| !any_text) {
        let strings: Vec<_> = strings.iter().map(|conditions| conditions.join(" & ")).collect();
        text.push(format!("({})", strings.join(" | ")));
    }

    let mut kinds = Vec::new();
    for (kind, start) in KINDS {
        let mut allowing = options.iter().filter(|option| allows(option, kind)).peekable();
        let allowed = allowing.peek().is_some();
        let is_plain = |option: &Conjunction| option.iter().all(|part| says_only_type(part));
        let plain = allowing.any(|option| kind == "null" || is_plain(option));
        let stated = |part: &&Map<String, Value>| states_kind(part) && allows(&[part], kind);
        let mistakable = untyped && !plain && (allowed || options.iter().flatten().any(stated));
        if let Some(text) = text.as_mut().filter(|_| mistakable) {
            text.push(format!("~{}", regex(&format!(r"[ \t\r\n\x0c]*({start}){ANY_TEXT}"))));
        }
        // Any text covers a type that has no conditions.
        if allowed && !(untyped && any_text && plain) {
            kinds.push(kind);
        }
    }
    if let Some(text) = text.as_mut().filter(|text| !text.is_empty()) {
        // A negation alone would let in bytes that are not UTF-8.
        text.push(regex(ANY_TEXT));
    }

    let json = match (kinds.is_empty(), untyped && text.is_some()) {
        (true, _) => None,
        (false, true) => Some(schema.document(&json!({"type": kinds, "allOf": [node]}), budget)?),
        (false, false) => Some(schema.document(node, budget)?),
    };
    Ok(Spelling { text, json })
}

/// The schema as alternatives, without references or combinations.
fn options<'a>(
    schema: &'a Schema,
    node: &'a Value,
    depth: usize,
    budget: &mut Budget,
) -> Result<Vec<Conjunction<'a>>, String> {
    let Some(own) = node.as_object() else { return Ok(if *node == true { vec![vec![]] } else { vec![] }) };
    if depth > MAX_DEPTH {
        return Err("a `$ref` leads back to itself without any value between".into());
    }
    let list = |key| own.get(key).and_then(Value::as_array).map(|it| it.iter().collect::<Vec<_>>());
    let mut factors: Vec<_> =
        list("allOf").into_iter().flatten().chain(schema.target(node)).map(|it| (vec![it], false)).collect();
    factors.extend(list("anyOf").map(|it| (it, false)).into_iter().chain(list("oneOf").map(|it| (it, true))));

    let mut all = vec![vec![own]];
    for (choices, exclusive) in factors {
        let mut factor = Vec::new();
        for choice in choices {
            factor.extend(options(schema, choice, depth + 1, budget)?);
        }
        let strings = || factor.iter().filter(|option| allows(option, "string"));
        let listed = |option: &Conjunction| option.iter().any(|part| values(part).is_some());
        if exclusive && strings().count() > 1 && !strings().all(listed) {
            return Err("the strings of a `oneOf` may overlap; use `anyOf`".into());
        }
        budget.work(all.len().saturating_mul(factor.len()))?;
        all =
            all.iter().flat_map(|left| factor.iter().map(move |right| [&left[..], right].concat())).collect();
    }
    Ok(all)
}

fn values(part: &Map<String, Value>) -> Option<&[Value]> {
    let constant = part.get("const").map(std::slice::from_ref);
    constant.or_else(|| part.get("enum")?.as_array().map(Vec::as_slice))
}

fn states_kind(part: &Map<String, Value>) -> bool {
    part.contains_key("type") || values(part).is_some()
}

/// Whether nothing but a string's keywords and the type stand in it.
fn says_only_type(part: &Map<String, Value>) -> bool {
    let harmless = ["type", "$ref", "allOf", "anyOf", "oneOf", "minLength", "maxLength", "pattern", "format"];
    part.keys().all(|key| harmless.contains(&key.as_str()))
}

/// Whether some value of a kind may fit. Integers count as numbers.
fn allows(option: &[&Map<String, Value>], kind: &str) -> bool {
    let named = |name: &Value| name == kind || (name == "integer" && kind == "number");
    let is_of_kind = |value: &Value| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(_) => kind == "number",
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    };
    option.iter().all(|part| {
        part.get("type").is_none_or(|it| it.as_array().map_or_else(|| named(it), |it| it.iter().any(named)))
            && values(part).is_none_or(|values| values.iter().any(is_of_kind))
    })
}

fn conditions(option: &Conjunction) -> Result<Vec<String>, String> {
    let mut conditions = Vec::new();
    for part in option {
        if let Some(values) = values(part) {
            let texts: Vec<_> = values.iter().filter_map(Value::as_str).map(literal).collect();
            conditions.push(format!("({})", texts.join(" | ")));
        }
        let [least, most] = ["minLength", "maxLength"].map(|key| part.get(key).and_then(Value::as_u64));
        if least.is_some() || most.is_some() {
            let (least, most) = (least.unwrap_or(0), most.map(|most| most.to_string()).unwrap_or_default());
            conditions.push(regex(&format!("(?s:.{{{least},{most}}})")));
        }
        if let Some(pattern) = part.get("pattern").and_then(Value::as_str) {
            conditions.push(search(pattern)?);
        }
        conditions.extend(part.get("format").and_then(Value::as_str).and_then(format).map(|it| regex(&it)));
    }
    Ok(conditions)
}

/// Text in which a pattern is found. As in JSON Schema, `\d` and `\w` are ASCII.
fn search(pattern: &str) -> Result<String, String> {
    let parsed = regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw"))
        .map_err(|_| format!("the pattern {:?} is not a plain regular expression", brief(pattern)))?;
    let any = regex_syntax::parse(ANY_TEXT).map_err(|error| error.to_string())?;
    Ok(regex(&unanchor(unanchor(parsed, Look::Start, &any), Look::End, &any).to_string()))
}

/// Puts `any` at one end of each branch that has no anchor there.
fn unanchor(pattern: Hir, end: Look, any: &Hir) -> Hir {
    match pattern.kind() {
        HirKind::Look(look) if *look == end => pattern,
        HirKind::Capture(group) => unanchor((*group.sub).clone(), end, any),
        HirKind::Alternation(branches) => {
            Hir::alternation(branches.iter().map(|branch| unanchor(branch.clone(), end, any)).collect())
        }
        HirKind::Concat(parts) => {
            let (mut parts, at) = (parts.clone(), if end == Look::Start { 0 } else { parts.len() - 1 });
            parts[at] = unanchor(parts[at].clone(), end, any);
            Hir::concat(parts)
        }
        _ if end == Look::Start => Hir::concat(vec![any.clone(), pattern]),
        _ => Hir::concat(vec![pattern, any.clone()]),
    }
}

/// The usual spellings of the formats that are enforced. Any other format is only an annotation.
pub(crate) fn format(name: &str) -> Option<String> {
    const LEAP_YEAR: &str = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00";
    const DAY: &str = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    const MINUTE: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    const GROUP: &str = "[0-9A-Fa-f]{1,4}";
    const CLOCK: &str = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    const URI_LETTER: &str = "([-A-Za-z0-9._~!$&'()*+,;=:@/?]|%[0-9A-Fa-f]{2})";
    Some(match name {
        "date" => format!("([0-9]{{4}}-({DAY})|({LEAP_YEAR})-02-29)"),
        "time" => format!(r"{MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{MINUTE})"),
        "date-time" => format!("{}T{}", format("date")?, format("time")?),
        "duration" => {
            format!("P([0-9]+W|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({CLOCK})?|{CLOCK})")
        }
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "email" => format!(r"[-A-Za-z0-9_+'%]+(\.[-A-Za-z0-9_+'%]+)*@{LABEL}(\.{LABEL})+"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let up_to = |groups: usize| match groups {
                0 => String::new(),
                _ => format!("({GROUP}(:{GROUP}){{0,{}}})?", groups - 1),
            };
            let shortened: String =
                (0..8).map(|left| format!("|{}::{}", up_to(left), up_to(7 - left))).collect();
            format!("{GROUP}(:{GROUP}){{7}}{shortened}")
        }
        "uuid" => "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}".into(),
        "uri" => format!("[A-Za-z][-A-Za-z0-9+.]*:{URI_LETTER}*(#{URI_LETTER}*)?"),
        _ => return None,
    })
}

/// Text that does not hold a tag, whose only `<` is its first letter. Unlike a negation, this form lets
/// the lexer see that every ordinary token fits.
pub(crate) fn without(tag: &str) -> String {
    let letters: Vec<_> =
        tag.chars().skip(1).map(|letter| regex_syntax::escape(&letter.to_string())).collect();
    let (mut begun, mut departs) = (Vec::new(), Vec::new());
    for (len, next) in letters.iter().enumerate() {
        let start = format!("<{}", letters[..len].concat());
        departs.push(format!("{start}[^<{next}]"));
        begun.push(start);
    }
    let (begun, departs) = (begun.join("|"), departs.join("|"));
    regex(&format!("([^<]|({begun})*({departs}))*({begun})*"))
}
