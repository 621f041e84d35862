//! Rows that the host prepares from token ids and positions.

use forebay_format::Matrix;

use crate::BankId;

/// A lookup table that stays on disk: the rows of its parts, one part after the other.
#[derive(Clone, Debug)]
pub struct Table(pub Vec<Matrix>);

/// A short list of integers.
#[derive(Clone, Debug)]
pub enum Integers {
    /// From the header, with the name of their key.
    Known(String, Vec<i64>),
    /// All values of a tensor.
    Stored(Matrix),
}

impl Integers {
    /// The key or tensor.
    pub fn name(&self) -> &str {
        match self {
            Self::Known(key, _) => key,
            Self::Stored(matrix) => &matrix.name,
        }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Known(_, values) => values.len(),
            Self::Stored(matrix) => matrix.rows * matrix.cols,
        }
    }
}

/// How n-grams choose rows.
///
/// For each `n` from 2 to the number of multipliers, the latest `n` token ids, newest first, are
/// multiplied by them and combined by XOR. Each head of that `n` reads row
/// `hash % size + offset`. History before the start, or before a `boundary` token that is not the
/// newest, reads as `boundary`.
#[derive(Clone, Debug)]
pub struct NgramHash {
    /// One for each position of the longest n-gram.
    pub multipliers: Integers,
    /// One for each head: those of 2-grams first.
    pub sizes: Integers,
    /// One for each head.
    pub offsets: Integers,
    /// The token that ends a document.
    pub boundary: u32,
}

/// The source of a value that no op computes.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a program has a handful of inputs")]
pub enum Input {
    /// The token's row of a table.
    Embedding(Table),
    /// One row of a table for each head of the hash, side by side.
    Ngrams(Table, NgramHash),
    /// Ids: the token's row of an integer table, which names experts of a bank.
    Routes(Matrix, BankId),
    /// Cosines and then sines of `(position - lag) * frequency`, with the product in f32.
    Angles {
        /// Radians for each position.
        frequencies: Vec<f32>,
        /// Positions below it count as 0.
        lag: usize,
    },
    /// In a [`Part`](crate::Part): entries of the result of the part before, from this one on.
    Carried(usize),
}

impl Table {
    /// The total number of rows.
    pub fn rows(&self) -> usize {
        self.0.iter().map(|part| part.rows).sum()
    }

    /// One row as a matrix, if there is such a row.
    pub fn row(&self, mut row: usize) -> Option<Matrix> {
        for part in &self.0 {
            if row < part.rows {
                return Some(part.row(row));
            }
            row -= part.rows;
        }
        None
    }
}
