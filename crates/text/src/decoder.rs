/// Turns the bytes of successive tokens into text as soon as it is certain.
///
/// The pieces, with [`finish`](Self::finish), add up to `String::from_utf8_lossy` of all the bytes.
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// The start of a character that more bytes may complete.
    held: Vec<u8>,
}

impl Decoder {
    /// Takes one token's [bytes](crate::Tokenizer::bytes) and returns the text that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let certain = self.held.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..certain]).into_owned();
        self.held.drain(..certain);
        text
    }

    /// Ends the text, and leaves the decoder ready for another. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_only_what_may_become_a_character() {
        let mut decoder = Decoder::default();
        assert_eq!(decoder.push(b"a\xf0\x9f"), "a");
        assert_eq!(decoder.push(b"\xa6"), "");
        assert_eq!(decoder.push(b"\x80\xff"), "🦀\u{fffd}");
        assert_eq!(decoder.push(b"\xed\xa0"), "\u{fffd}\u{fffd}");
        assert_eq!(decoder.push(b"\xe4\xbd"), "");
        assert_eq!(decoder.finish(), "\u{fffd}");
        assert_eq!(decoder.finish(), "");
    }

    #[test]
    fn any_split_agrees_with_lossy_decoding_of_the_whole() {
        let alphabet = b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe4\xed\xf0\xf4\xf5\xff";
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (mut decoder, mut bytes, mut text) = (Decoder::default(), Vec::new(), String::new());
            for _ in 0..rng.usize(..6) {
                let token: Vec<u8> = (0..rng.usize(..4)).map(|_| *rng.choice(alphabet).unwrap()).collect();
                text += &decoder.push(&token);
                bytes.extend(token);
            }
            assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
