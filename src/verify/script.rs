//! Ways to feed the same tokens to an engine.

use std::ops::Range;

use forebay_engine::Logits;

/// The sequence whose logits are compared. The others are its neighbours, with other tokens.
pub const SUBJECT: usize = 0;

/// Tokens that are decoded one by one, after the prompt.
const DECODED: usize = 12;

/// Positions of one sequence.
pub struct Piece {
    pub sequence: usize,
    pub positions: Range<usize>,
    pub logits: Logits,
}

/// The pieces that run together.
pub type Step = Vec<Piece>;

pub struct Script {
    pub sequences: usize,
    /// The steps of each load of the engine. The subject passes from one to the next through a folder of state.
    pub loads: Vec<Vec<Step>>,
}

fn piece(sequence: usize, positions: Range<usize>, logits: Logits) -> Piece {
    Piece { sequence, positions, logits }
}

fn decode(positions: Range<usize>) -> impl Iterator<Item = Step> {
    positions.map(|at| vec![piece(SUBJECT, at..at + 1, Logits::Last)])
}

/// How many of the tokens are prefilled.
pub fn prompt(tokens: usize) -> usize {
    tokens - DECODED.min(tokens / 2)
}

/// Where chunks end. Odd positions lie inside every group that a compressor pools.
pub fn cuts(tokens: usize) -> [usize; 2] {
    [(tokens / 7) | 1, (tokens / 2) | 1]
}

/// Where state is saved.
pub fn restart(tokens: usize) -> usize {
    (prompt(tokens) + (tokens - prompt(tokens)) / 3) | 1
}

impl Script {
    fn alone(loads: Vec<Vec<Step>>) -> Self {
        Self { sequences: 1, loads }
    }

    fn reply(tokens: usize, end: usize, logits: Logits) -> Vec<Step> {
        let prefill = vec![piece(SUBJECT, 0..prompt(tokens), logits)];
        std::iter::once(prefill).chain(decode(prompt(tokens)..end)).collect()
    }

    /// A prompt, and then decode.
    pub fn plain(tokens: usize) -> Self {
        Self::alone(vec![Self::reply(tokens, tokens, Logits::All)])
    }

    /// The same with only the prompt's last logits, so that no limit on their rows cuts the step.
    pub fn whole(tokens: usize) -> Self {
        Self::alone(vec![Self::reply(tokens, tokens, Logits::Last)])
    }

    /// Prefill throughout, with each kind of request for logits.
    pub fn chunked(tokens: usize) -> Self {
        let [first, second] = cuts(tokens);
        let chunks = [(0..first, Logits::None), (first..second, Logits::Last), (second..tokens, Logits::All)];
        Self::alone(vec![chunks.map(|(positions, logits)| vec![piece(SUBJECT, positions, logits)]).into()])
    }

    /// The subject follows one neighbour throughout. Another joins with a prefill during decode, and soon leaves.
    pub fn batched(tokens: usize) -> Self {
        let mut steps = Self::reply(tokens, tokens, Logits::All);
        for (index, step) in steps.iter_mut().enumerate() {
            step.insert(0, piece(1, if index == 0 { 0..3 } else { index + 2..index + 3 }, Logits::Last));
            match index {
                2 => step.push(piece(2, 0..5, Logits::Last)),
                3 | 4 => step.push(piece(2, index + 2..index + 3, Logits::Last)),
                _ => {}
            }
        }
        Self { sequences: 3, loads: vec![steps] }
    }

    /// With a restart during decode.
    pub fn restored(tokens: usize) -> Self {
        let at = restart(tokens);
        Self::alone(vec![Self::reply(tokens, at, Logits::Last), decode(at..tokens).collect()])
    }
}
