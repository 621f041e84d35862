//! GPT-2's spelling of bytes as printable characters. Visible Latin-1 bytes stand for themselves, and
//! the 68 others take U+0100 onwards, in order.

pub(super) fn byte(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

/// Appends a token's bytes. A token that is not written in the alphabet stands for its own text.
pub(super) fn decode(token: &str, out: &mut Vec<u8>) {
    if token.chars().all(|letter| byte(letter).is_some()) {
        out.extend(token.chars().filter_map(byte));
    } else {
        out.extend(token.bytes());
    }
}
