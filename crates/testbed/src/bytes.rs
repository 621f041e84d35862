//! A tensor's bytes, which at real width exist only while they are written.

use std::io::{self, Write};
use std::rc::Rc;

use crate::rng::Rng;

type Source = dyn Fn(&mut dyn Write) -> io::Result<()>;

pub(crate) struct Bytes {
    pub len: usize,
    source: Box<Source>,
}

impl Bytes {
    pub fn lazy(len: usize, source: impl Fn(&mut dyn Write) -> io::Result<()> + 'static) -> Self {
        Self { len, source: Box::new(source) }
    }

    /// Pieces from random places in a pool of `unit`-byte blocks, so that no two experts are alike.
    pub fn pieces(pool: Rc<[u8]>, unit: usize, len: usize, seed: u64) -> Self {
        Self::lazy(len, move |out| {
            let (mut rng, blocks, mut left) = (Rng::new(seed), pool.len() / unit, len / unit);
            while left > 0 {
                let count = left.min(blocks / 4);
                out.write_all(&pool[rng.below(blocks - count) * unit..][..count * unit])?;
                left -= count;
            }
            Ok(())
        })
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        (self.source)(out)
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::lazy(bytes.len(), move |out| out.write_all(&bytes))
    }
}
