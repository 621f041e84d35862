//! Matrix products: cut into tasks of some rows by some tokens, each of which computes whole sums.

mod decoders;
mod float;
mod fp8;
mod integer;
mod paired;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_device::reference::math::dot;
use forebay_device::reference::matmul::{Rounded, integer_dot, round};
use forebay_format::{BLOCK, Format, View};

pub use self::float::decode;
use crate::pool::Parted;
use crate::simd::{Isa, Lanes, MOST_LANES, Simd, with_simd};
use crate::{Threads, float_room};

/// Tokens that meet weights decoded to f32. More would amortise decoding no further.
const MOST_TOKENS: usize = 48;

/// A task's f32 inputs should stay in the second-level cache.
const INPUT_BYTES: usize = 224 << 10;

/// Weights in a task of several tokens: enough to hide its fixed costs, and few enough to balance threads.
const TASK_BYTES: usize = 32 << 10;

/// Weights in a task of a lone token, which are read as [`spaced`] streams that should be long.
const STREAMED_BYTES: usize = 256 << 10;

/// How far each stream is prefetched. The processor's own prefetcher runs ahead of this; further
/// distances, and bursts, fill the first-level cache's miss buffers and stall the core.
const AHEAD: usize = 512;

/// The same for the few streams of float kernels. Zen 5 needs as much in flight as its 16 lanes have, and Zen 3 does not.
const fn float_ahead<S: Simd>() -> usize {
    if S::LANES == MOST_LANES { AHEAD * MOST_LANES / float::ROWS } else { AHEAD }
}

/// A row for each lane.
#[derive(Clone, Copy)]
struct Rows {
    first: usize,
    spacing: usize,
}

impl Rows {
    #[inline(always)]
    fn row(self, lane: usize) -> usize {
        self.first + lane * self.spacing
    }

    /// Checks that `count` of them lie in a plane whose rows are `len` bytes.
    #[inline(always)]
    fn lanes(self, plane: &[u8], len: usize, count: usize) -> Lanes {
        Lanes {
            first: plane[self.first * len..(self.row(count - 1) + 1) * len].as_ptr(),
            stride: self.spacing * len,
        }
    }
}

/// Deals rows to lanes in runs, so that each lane reads one long stream. Each row that is left over
/// gets all lanes.
///
/// A lone token is bound by memory, and a core reads several distant streams about a third faster
/// than it reads one. The runs are of odd length, or the streams would often share one set of the cache.
#[inline(always)]
fn spaced(rows: Range<usize>, lanes: usize) -> impl Iterator<Item = Rows> {
    let tiles = rows.len() / lanes;
    let spacing = if tiles.is_multiple_of(2) { tiles.saturating_sub(1) } else { tiles };
    (0..tiles + rows.len() % lanes).map(move |step| match step {
        _ if step < spacing => Rows { first: rows.start + step, spacing },
        _ if step < tiles => Rows { first: rows.start + step * lanes, spacing: 1 },
        _ => Rows { first: rows.start + step + (lanes - 1) * tiles, spacing: 0 },
    })
}

/// Where each token's row begins in a buffer.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    /// The offset of line 0.
    pub start: usize,
    /// From one line to the next.
    pub stride: usize,
    /// The line of each token. Without it, token `t` has line `t`.
    pub lines: Option<&'a [u32]>,
}

impl Lines<'_> {
    #[inline(always)]
    fn offset(&self, token: usize) -> usize {
        self.start + self.lines.map_or(token, |lines| lines[token] as usize) * self.stride
    }
}

/// Some rows of a matrix times some tokens.
pub struct Product<'a> {
    pub weight: View<'a>,
    pub rows: Range<usize>,
    pub tokens: usize,
    /// Each is as long as the matrix is wide.
    pub inputs: Lines<'a>,
    /// Each gets one entry for each of `rows`.
    pub outputs: Lines<'a>,
}

/// One thread's share of a [`Product`].
struct Task<'a> {
    weight: View<'a>,
    rows: Range<usize>,
    tokens: Range<usize>,
    product: &'a Product<'a>,
    x: &'a [f32],
    out: &'a Parted<'a>,
    /// Equal in tasks whose rounded inputs are.
    key: Key,
}

#[derive(Clone, Copy, PartialEq)]
struct Key {
    call: u64,
    product: usize,
    token: usize,
    format: Format,
}

impl<'a> Task<'a> {
    #[inline(always)]
    fn input(&self, token: usize) -> &'a [f32] {
        &self.x[self.product.inputs.offset(self.tokens.start + token)..][..self.weight.cols()]
    }

    #[inline(always)]
    fn offset(&self, token: usize, row: usize) -> usize {
        self.product.outputs.offset(self.tokens.start + token) + row - self.product.rows.start
    }

    /// Where a result will go, for prefetching.
    #[inline(always)]
    fn destination(&self, token: usize, row: usize) -> *const u8 {
        self.out.address(self.offset(token, row))
    }

    /// The results of a lone token, for all the task's rows.
    ///
    /// # Safety
    /// The task writes nothing else while the slice is alive.
    #[inline(always)]
    unsafe fn results(&self) -> &'a mut [f32] {
        let start = self.offset(0, self.rows.start);
        // SAFETY: as in `write`.
        unsafe { self.out.part(start..start + self.rows.len()) }
    }

    #[inline(always)]
    fn write(&self, token: usize, row: usize, values: &[f32]) {
        debug_assert!(
            token < self.tokens.len() && self.rows.start <= row && row + values.len() <= self.rows.end
        );
        let start = self.offset(token, row);
        // SAFETY: tasks of a product differ in rows or tokens, and `multiply`'s caller keeps
        // products and tokens apart.
        unsafe { self.out.part(start..start + values.len()) }.copy_from_slice(values);
    }
}

/// A thread's buffers. Each thread rounds inputs for itself, which spares a parallel region.
#[derive(Default)]
pub struct Scratch {
    holds: Option<Key>,
    prepared: Vec<integer::Prepared>,
    rounded: Vec<Rounded>,
    decoded: Vec<f32>,
    carried: Vec<f32>,
}

impl Scratch {
    /// An upper bound, for matrices up to `cols` wide.
    pub fn bytes(cols: usize) -> usize {
        let prepared = integer::MOST_TOKENS * cols / BLOCK * size_of::<integer::Prepared>();
        prepared.clamp(INPUT_BYTES, integer::PREPARED_BYTES)
            + float::SCRATCH_BYTES
            + 2 * cols * size_of::<f32>()
    }

    /// Whether the task's inputs have yet to be rounded. The caller then does so.
    fn needs(&mut self, task: &Task) -> bool {
        self.holds.replace(task.key) != Some(task.key)
    }
}

/// How a product is cut.
struct Cut {
    first_task: usize,
    integer: bool,
    tokens: usize,
    rows: usize,
    /// Tasks for each group of tokens.
    strips: usize,
    /// The first of the neighbouring products that have the same inputs and format.
    same_inputs: usize,
}

/// Computes products of lines of `x` into lines of `out`. With `round`, integer formats round `x`.
///
/// # Safety
/// No entry of `out` may belong to two products, or to two tokens of one.
pub unsafe fn multiply(
    isa: Isa,
    threads: &mut Threads,
    products: &[Product],
    round: bool,
    x: &[f32],
    out: &mut [f32],
) {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let call = CALLS.fetch_add(1, Ordering::Relaxed);
    let mut tasks = 0;
    let mut cuts: Vec<Cut> = Vec::with_capacity(products.len());
    for (index, product) in products.iter().enumerate() {
        let (format, cols) = (product.weight.format(), product.weight.cols());
        let integer = round && format.grouping().is_some();
        let tokens = if integer {
            let most = (integer::PREPARED_BYTES / (cols / BLOCK * size_of::<integer::Prepared>()))
                .clamp(1, integer::MOST_TOKENS);
            product
                .tokens
                .div_ceil(product.tokens.div_ceil(most).max(1))
                .max(1)
                .next_multiple_of(integer::TOKENS)
        } else {
            MOST_TOKENS
        };
        let bytes = format.row_bytes(cols) * product.rows.len();
        let strips = match product.tokens {
            // A product on its own is shared out evenly, since one of these tasks is long.
            1 if products.len() < threads.threads() => {
                bytes.div_ceil(STREAMED_BYTES).next_multiple_of(threads.threads())
            }
            1 => bytes.div_ceil(STREAMED_BYTES),
            // Inputs that do not stay in the cache are read again by each task.
            several if !integer && several.min(tokens) * cols * size_of::<f32>() > INPUT_BYTES => {
                product.rows.len().div_ceil(float::CARRIED_ROWS)
            }
            _ => bytes.div_ceil(TASK_BYTES),
        };
        let tile = match format.grouping() {
            Some(_) if integer => integer::TILES * MOST_LANES,
            Some(_) => MOST_LANES,
            None => paired::ROWS,
        };
        let rows = product.rows.len().div_ceil(strips).next_multiple_of(tile);
        let strips = product.rows.len().div_ceil(rows);
        let same_inputs = match index.checked_sub(1) {
            Some(before) if products[before].has_inputs_of(product) => cuts[before].same_inputs,
            _ => index,
        };
        cuts.push(Cut { first_task: tasks, integer, tokens, rows, strips, same_inputs });
        tasks += strips * product.tokens.div_ceil(tokens);
    }

    let out = Parted::new(out);
    threads.run(tasks, &|task, local| {
        let index = cuts.partition_point(|cut| cut.first_task <= task) - 1;
        let (product, cut) = (&products[index], &cuts[index]);
        let token = (task - cut.first_task) / cut.strips * cut.tokens;
        let row = product.rows.start + (task - cut.first_task) % cut.strips * cut.rows;
        let task = Task {
            weight: product.weight,
            rows: row..product.rows.end.min(row + cut.rows),
            tokens: token..product.tokens.min(token + cut.tokens),
            product,
            x,
            out: &out,
            key: Key { call, product: cut.same_inputs, token, format: product.weight.format() },
        };
        let scratch = &mut local.matmul;
        match cut.integer {
            true => with_simd!(isa, |s| integer::multiply(s, &task, scratch), scalar_integer(&task, scratch)),
            false if !float::takes(&task.weight) => scalar_float(&task, scratch),
            false => {
                with_simd!(isa, |s| float::multiply(s, &task, scratch), scalar_float(&task, scratch))
            }
        }
    });
}

impl Product<'_> {
    fn has_inputs_of(&self, other: &Self) -> bool {
        let identity = |product: &Self| {
            let Lines { start, stride, lines } = product.inputs;
            (
                start,
                stride,
                lines.map(<[u32]>::as_ptr),
                product.tokens,
                product.weight.cols(),
                product.weight.rows(),
            )
        };
        identity(self) == identity(other)
    }
}

#[inline(always)]
fn scalar_integer(task: &Task, scratch: &mut Scratch) {
    if scratch.needs(task) {
        scratch.rounded.clear();
        scratch
            .rounded
            .extend((0..task.tokens.len()).flat_map(|token| task.input(token).as_chunks().0).map(round));
    }
    for row in task.rows.clone() {
        for (token, x) in scratch.rounded.chunks_exact(task.weight.cols() / BLOCK).enumerate() {
            task.write(token, row, &[integer_dot(&task.weight, row, x)]);
        }
    }
}

fn scalar_float(task: &Task, scratch: &mut Scratch) {
    let decoded = float_room(&mut scratch.decoded, task.weight.cols());
    for row in task.rows.clone() {
        task.weight.decode_row(row, decoded);
        for token in 0..task.tokens.len() {
            task.write(token, row, &[dot(decoded, task.input(token))]);
        }
    }
}

#[cfg(test)]
mod tests;
