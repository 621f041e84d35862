//! One pass over a body before it is parsed, to learn what parsing will cost.

use axum::http::StatusCode;
use serde_json::Value;

use super::Error;
use super::limits::NESTING;

/// A string is in the parsed value, and first in the parser's growing buffer, then in the request.
const PER_BYTE: usize = 3;
/// The smallest allocation. A string has two quotes, for itself and for a copy.
const PER_QUOTE: usize = 32;
/// A value in an array that has just doubled, and a copy.
const PER_ELEMENT: usize = 3 * size_of::<Value>();
/// The same in an object, with a key and its hash. A copy of an object keeps the spare room.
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
            (_, b'"') => {
                in_string = !in_string;
                cost += PER_QUOTE;
            }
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
                // The first allocation has room for several.
                cost += 2 * if byte == b'[' { PER_ELEMENT } else { PER_MEMBER };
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

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::Cell;

    use serde_json::Value;

    use super::prepare;

    thread_local! {
        /// The bytes that this thread holds, and the most that it has held.
        static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
    }

    struct Counting;

    #[global_allocator]
    static ALLOCATOR: Counting = Counting;

    /// Counts a block as glibc sizes it.
    fn count(size: usize, sign: isize) {
        let (now, most) = HELD.get();
        let now = now + sign * (size + 8).next_multiple_of(16).max(32) as isize;
        HELD.set((now, most.max(now)));
    }

    // SAFETY: every call is passed on to the system's allocator unchanged.
    unsafe impl GlobalAlloc for Counting {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            count(layout.size(), 1);
            // SAFETY: the caller's promises are those that `System` needs.
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            count(layout.size(), -1);
            // SAFETY: as above.
            unsafe { System.dealloc(block, layout) }
        }

        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            count(layout.size(), -1);
            count(size, 1);
            // SAFETY: as above.
            unsafe { System.realloc(block, layout, size) }
        }
    }

    #[test]
    fn the_cost_covers_a_parsed_value_and_a_copy() {
        // Each count is just past a doubling.
        let list = |item: &str| format!("[{}]", vec![item; 4097].join(","));
        let members = (0..3585).map(|key| format!("\"{key}\":\"a\"")).collect::<Vec<_>>().join(",");
        let items = ["0", "\"a\"", "[]", "[0]", "[[[\"a\"]]]", "[0,0,0,0,0]", "{}", r#"{"a":{"b":"c"}}"#];
        let items = [&items[..], &[r#"{"":0}"#, r#"{"a":0,"b":0,"c":0,"d":0}"#]].concat();
        let others = [format!("{{{members}}}"), format!("\"{}\"", "a\\n".repeat(40_000))];
        for text in items.into_iter().map(list).chain(others) {
            let mut text = text.into_bytes();
            let cost = prepare(&mut text).unwrap();
            HELD.set((0, 0));
            let value: Value = serde_json::from_slice(&text).unwrap();
            drop(std::hint::black_box(value.clone()));
            let most = HELD.get().1 as usize;
            assert!(
                (text.len()..=cost).contains(&most),
                "{most} of {cost} for {}",
                text[..20].escape_ascii()
            );
        }
    }

    #[test]
    fn only_halves_of_surrogate_pairs_are_replaced() {
        let units = [0x41, 0x5c, 0x22, 0xd7ff, 0xd800, 0xd83d, 0xdbff, 0xdc00, 0xde00, 0xdfff, 0xe000];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut text, mut expected) = (String::from('"'), Vec::<u16>::new());
            for _ in 0..random.usize(..6) {
                let unit = random.choice(units).unwrap();
                let (spelling, meaning) = match random.u8(..6) {
                    0 => (r"\\ud800".into(), r"\ud800".encode_utf16().collect()),
                    1 => (r#"\"["#.into(), "\"[".encode_utf16().collect()),
                    2 => (format!("\\u{unit:04X}"), vec![unit]),
                    _ => (format!("\\u{unit:04x}"), vec![unit]),
                };
                text += &spelling;
                expected.extend(meaning);
            }
            let mut text = (text + "\"").into_bytes();
            prepare(&mut text).unwrap();
            assert_eq!(serde_json::from_slice::<String>(&text).unwrap(), String::from_utf16_lossy(&expected));
        }
    }
}
