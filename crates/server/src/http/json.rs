//! One pass over a body before it is parsed, to learn what parsing will cost.

use axum::http::StatusCode;

use super::Error;
use super::limits::NESTING;

/// A string is in the parsed value, and first in the parser's growing buffer, then in the request.
const PER_BYTE: usize = 3;
/// A value with its spare capacity and its smallest allocation, and one exact copy.
const PER_ELEMENT: usize = 256;
/// The same with a key and its hash, or the first allocation of an array or object.
const PER_MEMBER: usize = 512;

/// Returns the most bytes that the parsed text and a request made from it take.
///
/// On the way it turns the escape of half a surrogate pair into that of U+FFFD. JavaScript writes one
/// when a string was cut inside a character, and `serde_json` has no option to accept it.
pub fn prepare(text: &mut [u8]) -> Result<usize, Error> {
    let mut cost = PER_BYTE * text.len();
    let mut open = Vec::new();
    let mut in_string = false;
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => match (code_unit(text, at), code_unit(text, at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 11,
                (Some(0xd800..0xe000), _) => text[at + 2..at + 6].copy_from_slice(b"fffd"),
                _ => at += 1,
            },
            (false, b'[' | b'{') if open.len() == NESTING => {
                let message = format!("the body nests arrays and objects more than {NESTING} deep");
                return Err(Error::new(StatusCode::BAD_REQUEST, "invalid_json", message));
            }
            (false, b'[' | b'{') => {
                open.push(byte);
                cost += PER_MEMBER + PER_ELEMENT;
            }
            (false, b']' | b'}') => drop(open.pop()),
            (false, b',') => cost += if open.last() == Some(&b'[') { PER_ELEMENT } else { PER_MEMBER },
            _ => {}
        }
        at += 1;
    }
    Ok(cost)
}

fn code_unit(text: &[u8], at: usize) -> Option<u32> {
    let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?))
}
