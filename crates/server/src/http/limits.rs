//! What clients may bring, and the memory that this takes.

const MIB: usize = 1 << 20;

pub const CONNECTIONS: usize = 512;
/// Bytes in a request's head, and in each of a connection's two buffers.
pub const HEAD: usize = 16 << 10;
/// Arrays and objects inside one another.
pub const NESTING: usize = 100;
/// Bytes of all replies that are not streamed, until they have been sent.
pub const GATHERED: usize = 32 * MIB;
/// The part of that which large replies leave free, so that they cannot crowd out small ones.
pub const KEPT_FOR_SMALL: usize = 8 * MIB;
pub const SMALL_REPLY: usize = 256 << 10;

/// Bytes in a body. Text takes about 4 a token, and about 10 where every character is escaped.
pub fn body(context: usize) -> usize {
    (4 * MIB + 16 * context).min(128 * MIB)
}

/// Bytes of all parsed bodies. One body may take them all, as a context's worth of token ids does.
pub fn parsed(context: usize) -> usize {
    (24 * MIB + 256 * context).min(2048 * MIB)
}

/// The most memory that the server holds beside its tokenizer, for a vocabulary, a context, and the
/// numbers of replies that run and that wait.
pub fn memory_bound(vocab: usize, context: usize, running: usize, waiting: usize) -> u64 {
    let connections = CONNECTIONS * 3 * HEAD;
    let own = connections + 2 * body(context) + parsed(context) + GATHERED;
    own as u64 + crate::service::memory_bound(vocab, context, running, waiting)
}
