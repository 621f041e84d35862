//! A call's `input` must be an object, even if the reply ended inside it.

use crate::api::is_object;

/// The whole values in the beginning of a JSON object, as Anthropic's SDK reads them from a stream.
/// They keep their spelling, and so every digit.
pub fn object(text: &str) -> String {
    let mut closers = Vec::new();
    // Where the last member or element began.
    let mut boundary = 0;
    let (mut in_string, mut escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        match (in_string, byte) {
            (true, _) if escaped => escaped = false,
            (true, b'\\') => escaped = true,
            (_, b'"') => in_string = !in_string,
            (false, b'{' | b'[') => {
                closers.push(if byte == b'{' { '}' } else { ']' });
                boundary = at + 1;
            }
            (false, b'}' | b']') => drop(closers.pop()),
            (false, b',') => boundary = at,
            _ => {}
        }
    }
    let closers: String = closers.iter().rev().collect();
    let closed = |text| Some(format!("{text}{closers}")).filter(|text| is_object(text));
    closed(text).or_else(|| closed(&text[..boundary])).unwrap_or_else(|| "{}".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_object_keeps_its_whole_values() {
        let whole = r#"{"a": "x\",}é", "b": [1, {"c": true}], "d": "\\"}"#;
        let mut seen: Vec<_> = (0..=whole.len())
            .filter_map(|end| whole.get(..end))
            .map(|text| serde_json::from_str::<serde_json::Value>(&object(text)).unwrap().to_string())
            .collect();
        seen.dedup();
        let expected = [
            r#"{}"#,
            r#"{"a":"x\",}é"}"#,
            r#"{"a":"x\",}é","b":[]}"#,
            r#"{"a":"x\",}é","b":[1]}"#,
            r#"{"a":"x\",}é","b":[1,{}]}"#,
            r#"{"a":"x\",}é","b":[1,{"c":true}]}"#,
            r#"{"a":"x\",}é","b":[1,{"c":true}],"d":"\\"}"#,
        ];
        assert_eq!(seen, expected);
    }
}
