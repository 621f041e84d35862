//! The stored form of a page or a snapshot. All numbers are little-endian.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 8 | `FOREBAYS` |
//! | 4 | The version, 1 |
//! | 4 | 0 for a page; 1 to 4 for a snapshot, by its [`Occasion`] |
//! | 32 | The parent's key |
//! | 4 | The number of tokens, from 1 to 256 |
//! | 4 each | The tokens |
//! | As the model needs | The page or the block |
//! | 16 | XXH3-128 of all before |

use std::io::{self, ErrorKind, Read, Write};

use forebay_program::PAGE;
use xxhash_rust::xxh3::Xxh3;

use crate::tree::{Kind, Label, Occasion};

const MAGIC: &[u8; 12] = b"FOREBAYS\x01\0\0\0";
const KINDS: [Kind; 5] = [
    Kind::Page,
    Kind::Snapshot(Occasion::Passing),
    Kind::Snapshot(Occasion::Progress),
    Kind::Snapshot(Occasion::Fork),
    Kind::Snapshot(Occasion::Prompt),
];

pub const CHECKSUM: usize = 16;

/// What a record of this many tokens has beside its state.
pub const fn overhead(tokens: usize) -> usize {
    MAGIC.len() + 4 + 32 + 4 + 4 * tokens + CHECKSUM
}

/// The size of a record with this much state.
pub fn size(label: &Label, state: usize) -> u64 {
    (overhead(label.tokens.len()) + state) as u64
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}

/// Takes the state in pieces.
pub struct Encoder<W> {
    pub out: W,
    digest: Xxh3,
}

impl<W: Write> Encoder<W> {
    pub fn new(out: W, label: &Label) -> io::Result<Self> {
        let kind = KINDS.iter().position(|&kind| kind == label.kind).expect("every kind is listed") as u32;
        let count = label.tokens.len() as u32;
        let mut header = [&MAGIC[..], &kind.to_le_bytes(), &label.parent, &count.to_le_bytes()].concat();
        header.extend(label.tokens.iter().flat_map(|token| token.to_le_bytes()));
        let mut encoder = Self { out, digest: Xxh3::new() };
        encoder.write(&header)?;
        Ok(encoder)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.digest.update(bytes);
        self.out.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.digest.digest128().to_le_bytes()).map(|()| self.out)
    }
}

/// Yields the state in pieces, which are not to be trusted until [`Decoder::finish`].
pub struct Decoder<R> {
    pub input: R,
    digest: Xxh3,
}

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> io::Result<(Label, Self)> {
        let mut decoder = Self { input, digest: Xxh3::new() };
        if decoder.array()? != *MAGIC {
            return Err(invalid("it is not a record of this version"));
        }
        let kind = *KINDS.get(decoder.number()? as usize).ok_or_else(|| invalid("its kind is unknown"))?;
        let (parent, count) = (decoder.array()?, decoder.number()? as usize);
        if !(1..=PAGE).contains(&count) {
            return Err(invalid("its count of tokens is impossible"));
        }
        let tokens = (0..count).map(|_| decoder.number()).collect::<Result<_, _>>()?;
        Ok((Label { parent, kind, tokens }, decoder))
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> io::Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn read(&mut self, out: &mut [u8]) -> io::Result<()> {
        self.input.read_exact(out)?;
        self.digest.update(out);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        let expected = self.digest.digest128().to_le_bytes();
        if self.array()? == expected { Ok(()) } else { Err(invalid("its checksum is wrong")) }
    }
}
