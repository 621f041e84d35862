//! What the host prepares for a program: params once, and input rows for each step.

use std::sync::Arc;
use std::thread;

use forebay_experts::Source;
use forebay_format::{Extent, Matrix, View};
use forebay_program::{Input, Integers, NgramHash, Param, Program, Table};

use crate::Error;

/// Fewer rows are not worth starting a thread.
const ROWS_FOR_A_THREAD: usize = 128;
const MOST_THREADS: usize = 16;
/// The rows that a thread asks the drive for before it waits for the first.
const ROWS_IN_FLIGHT: usize = 256;

/// New tokens of one sequence, and those before them.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    pub before: &'a [u32],
    pub new: &'a [u32],
}

impl Tokens<'_> {
    /// From new token `index` back to the start.
    fn backwards(&self, index: usize) -> impl Iterator<Item = u32> {
        self.before.iter().chain(&self.new[..=index]).rev().copied()
    }
}

/// The constants of an [`NgramHash`].
struct Hasher {
    multipliers: Vec<i64>,
    /// Each head's size and offset.
    heads: Vec<(i64, i64)>,
    boundary: u32,
}

pub struct Inputs {
    source: Arc<dyn Source>,
    /// For each of the program's inputs that needs one.
    hashers: Vec<Option<Hasher>>,
    threads: usize,
}

/// `data` is the matrix's own, if that has been read already.
fn read<T>(
    source: &dyn Source,
    matrix: &Matrix,
    data: Option<Vec<u8>>,
    decode: impl FnOnce(View) -> T,
) -> Result<T, Error> {
    let bytes = |extent: Option<Extent>| extent.map_or(Ok(Vec::new()), |extent| source.read_small(extent));
    let (data, scales) = (data.map_or_else(|| source.read_small(matrix.data), Ok)?, bytes(matrix.scales)?);
    Ok(decode(matrix.view(&data, &scales).with_factor(&bytes(matrix.factor)?)))
}

fn read_floats(source: &dyn Source, matrix: &Matrix, out: &mut [f32]) -> Result<(), Error> {
    read(source, matrix, None, |view| {
        out.chunks_exact_mut(matrix.cols).enumerate().for_each(|(row, out)| view.decode_row(row, out));
    })
}

fn read_integers(source: &dyn Source, matrix: &Matrix) -> Result<Vec<i64>, Error> {
    read(source, matrix, None, |view| {
        (0..matrix.rows).filter_map(|row| view.integers(row)).flatten().collect()
    })
}

fn constants(source: &dyn Source, integers: &Integers) -> Result<Vec<i64>, Error> {
    match integers {
        Integers::Known(_, values) => Ok(values.clone()),
        Integers::Stored(matrix) => read_integers(source, matrix),
    }
}

fn damaged(name: &str, problem: String) -> Error {
    Error::Table { tensor: name.into(), problem }
}

pub fn load_params(program: &Program, source: &dyn Source) -> Result<Vec<Vec<f32>>, Error> {
    let load = |param: &Param| match param {
        Param::Constant(values) => Ok(values.clone()),
        Param::Stored(matrix, transform) => {
            let mut values = vec![0.0; matrix.rows * matrix.cols];
            read_floats(source, matrix, &mut values)?;
            Ok(transform.apply(values))
        }
    };
    program.params.iter().map(load).collect()
}

impl Hasher {
    fn load(source: &dyn Source, table: &Table, hash: &NgramHash) -> Result<Self, Error> {
        let sizes = constants(source, &hash.sizes)?;
        let heads: Vec<_> = sizes.into_iter().zip(constants(source, &hash.offsets)?).collect();
        let rows = table.rows() as i64;
        if let Some((size, offset)) =
            heads.iter().find(|&&(size, offset)| size < 1 || offset < 0 || size > rows - offset)
        {
            let problem = format!("a head has {size} rows from row {offset}, and the table has {rows}");
            return Err(damaged(hash.sizes.name(), problem));
        }
        Ok(Self { multipliers: constants(source, &hash.multipliers)?, heads, boundary: hash.boundary })
    }

    /// Each head's row, for a history that begins with the newest token.
    fn rows(&self, mut history: impl Iterator<Item = u32>) -> Vec<usize> {
        let newest = history.next();
        let earlier =
            history.take_while(|&token| token != self.boundary).chain(std::iter::repeat(self.boundary));
        let terms = self.multipliers.iter().zip(newest.into_iter().chain(earlier));
        let hashes = terms.scan(0, |hash, (multiplier, token)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        let groups = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        let rows = hashes.skip(1).zip(groups).flat_map(|(hash, heads): (i64, _)| {
            heads.iter().map(move |&(size, offset)| (hash.rem_euclid(size) + offset) as usize)
        });
        rows.collect()
    }
}

impl Inputs {
    pub fn load(program: &Program, source: Arc<dyn Source>, threads: usize) -> Result<Self, Error> {
        let hashers = program.inputs.iter().map(|(_, input)| match input {
            Input::Ngrams(table, hash) => Hasher::load(&*source, table, hash).map(Some),
            _ => Ok(None),
        });
        Ok(Self { hashers: hashers.collect::<Result<_, _>>()?, source, threads: threads.min(MOST_THREADS) })
    }

    /// Reads rows of a table, one after the other, into `out`. An n-gram table is tens of gigabytes and is read at
    /// random, so its rows mostly come from the drive.
    fn table_rows(
        &self,
        table: &Table,
        rows: impl Iterator<Item = usize>,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let (source, width) = (&*self.source, table.0[0].cols);
        let mut rows = rows.map(|row| table.row(row).expect("ids and heads were checked against the table"));
        for out in out.chunks_mut(ROWS_IN_FLIGHT * width) {
            let tried = rows.by_ref().take(out.len() / width).map(|row| (source.try_small(row.data), row));
            let tried: Vec<_> = tried.collect();
            for ((data, row), out) in tried.into_iter().zip(out.chunks_exact_mut(width)) {
                read(source, &row, data, |view| view.decode_row(0, out))?;
            }
        }
        Ok(())
    }

    /// Writes all rows of the program's input number `index`.
    pub fn fill(
        &self,
        program: &Program,
        index: usize,
        sequences: &[Tokens],
        out: &mut [f32],
    ) -> Result<(), Error> {
        let width = program.width(program.inputs[index].0);
        let each = (out.len() / width).div_ceil(self.threads).max(ROWS_FOR_A_THREAD);
        let (first, rest) = out.split_at_mut(out.len().min(each * width));
        thread::scope(|scope| {
            let others = rest.chunks_mut(each * width).enumerate().map(|(part, out)| {
                let fill = move || self.fill_from(program, index, sequences, (part + 1) * each, out);
                thread::Builder::new().spawn_scoped(scope, fill).map_err(forebay_device::Error::Thread)
            });
            let others: Vec<_> = others.collect::<Result<_, _>>()?;
            self.fill_from(program, index, sequences, 0, first)?;
            others.into_iter().try_for_each(|other| other.join().expect("filling rows does not panic"))
        })
    }

    fn fill_from(
        &self,
        program: &Program,
        index: usize,
        sequences: &[Tokens],
        first_row: usize,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let (value, input) = &program.inputs[index];
        let rows = sequences.iter().flat_map(|tokens| (0..tokens.new.len()).map(move |at| (tokens, at)));
        let (rows, width) = (rows.skip(first_row), program.width(*value));
        match input {
            Input::Embedding(table) => {
                self.table_rows(table, rows.map(|(tokens, at)| tokens.new[at] as usize), out)?;
            }
            Input::Ngrams(table, _) => {
                let hasher = self.hashers[index].as_ref().expect("loaded with the inputs");
                self.table_rows(table, rows.flat_map(|(tokens, at)| hasher.rows(tokens.backwards(at))), out)?;
            }
            Input::Routes(table, bank) => {
                let experts = program.banks[bank.0].experts.len();
                for ((tokens, at), out) in rows.zip(out.chunks_exact_mut(width)) {
                    let token = tokens.new[at] as usize;
                    for (out, id) in out.iter_mut().zip(read_integers(&*self.source, &table.row(token))?) {
                        if !(0..experts as i64).contains(&id) {
                            return Err(damaged(
                                &table.name,
                                format!("token {token} names expert {id} of {experts}"),
                            ));
                        }
                        *out = f32::from_bits(id as u32);
                    }
                }
            }
            Input::Angles { frequencies, lag } => {
                for ((tokens, at), out) in rows.zip(out.chunks_exact_mut(width)) {
                    let position = (tokens.before.len() + at).saturating_sub(*lag) as f32;
                    let (cosines, sines) = out.split_at_mut(frequencies.len());
                    for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                        let (exact_sin, exact_cos) = f64::from(position * frequency).sin_cos();
                        (*cos, *sin) = (exact_cos as f32, exact_sin as f32);
                    }
                }
            }
            Input::Carried(_) => unreachable!("the stage copies these"),
        }
        Ok(())
    }
}
