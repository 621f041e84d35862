//! Launches of light ops that keep each column in one thread's registers. See `kernels/strands.cu`.

use super::{Step, launch};
use crate::driver::Launch;
use crate::params::{CHUNK, FETCHES, Fetch, Kind, RowOp, Strands};
use crate::schedule::common_multiple;

const MOST_THREADS: usize = 1024;

/// `NormKind` in `kernels/rows/plain.cuh`.
const LAYER_NORM: u32 = 2;

/// Ops on their way into one launch.
#[derive(Default)]
struct Draft {
    fetches: Vec<Fetch>,
    ops: Vec<RowOp>,
    /// The addresses of the results so far.
    made: Vec<u64>,
    /// The columns that threads must cover.
    width: usize,
    /// A slice is a multiple of this.
    grain: usize,
    /// Whether some op or operand cannot take four columns at a time.
    single: bool,
}

fn plain(address: u64, row_stride: u32, width: u32) -> Fetch {
    Fetch { address, row_stride, width, len: width, ..Fetch::default() }
}

/// A narrower operand repeats.
fn repeated(op: &RowOp, len: u32) -> Fetch {
    Fetch { len, scalar: (len == 1).into(), ..plain(op.b, op.b_width, op.width) }
}

impl Draft {
    /// Names an operand, unless another thread makes it or the fetches have run out.
    fn operand(&mut self, value: u64, fetch: Fetch) -> Option<u32> {
        if self.made.contains(&value) {
            let own = self.made.last() == Some(&fetch.address) && fetch.len >= fetch.width;
            return own.then_some(0);
        }
        let strides = fetch.row_stride | fetch.len | fetch.stride;
        self.single |= fetch.scalar == 0 && !(strides.is_multiple_of(4) && fetch.address.is_multiple_of(16));
        let index =
            self.fetches.iter().position(|known| bytemuck::bytes_of(known) == bytemuck::bytes_of(&fetch));
        let index = index.unwrap_or_else(|| {
            self.fetches.push(fetch);
            self.fetches.len() - 1
        });
        (index < FETCHES).then_some(1 << index)
    }

    fn push(&mut self, mut op: RowOp) -> Option<()> {
        let is = |kind: Kind| op.kind == kind as u32;
        let (mut a, mut b, mut width, mut grain) =
            (Some(plain(op.a, op.a_width, op.width)), None, op.width, 1);
        let (mut value, mut makes) = (op.a, true);
        if is(Kind::Copy) && op.b == 0 {
            let first = plain(op.a + 4 * u64::from(op.n[0]), op.a_width, op.width);
            a = Some(Fetch { len: op.n[1], stride: op.n[2], ..first });
        } else if is(Kind::Entries) {
            b = (op.b != 0).then(|| repeated(&op, op.n[1]));
        } else if is(Kind::Mix) && !self.made.contains(&op.a) && !self.made.contains(&op.b) {
            (value, a) = (op.c, (op.c != 0).then(|| plain(op.c, op.width, op.width)));
            self.single |= !op.n[1].is_multiple_of(4);
        } else if is(Kind::Norm) && op.n[0] != LAYER_NORM && op.n[1].is_multiple_of(32) {
            b = (op.b != 0).then(|| repeated(&op, op.n[2]));
            // Each block of a long row sums all of it.
            if op.n[1] == op.width && op.width as usize > MOST_THREADS && !self.made.contains(&op.a) {
                op.c = op.a;
            } else {
                grain = op.n[1];
            }
        } else if is(Kind::Rope) && !self.made.contains(&op.b) {
            grain = op.n[0];
            self.single |= op.vector == 0;
        } else if is(Kind::Conv) && self.ops.is_empty() {
            let last_taps = plain(op.c + 4 * u64::from(op.n[2] - 1), 0, op.width);
            (b, self.single) = (Some(Fetch { len: 1, stride: op.n[2], ..last_taps }), true);
        } else if is(Kind::RoundToRecords) && (op.n[0] == op.width || op.n[0].is_multiple_of(CHUNK as u32)) {
            (width, makes) = (op.n[1] * CHUNK as u32, false);
        } else if is(Kind::TopK) {
            (a, width, grain) =
                (Some(plain(op.a, op.a_width, op.a_width)), op.a_width, op.a_width.next_multiple_of(32));
            (self.single, makes) = (true, false);
        } else if is(Kind::Keep) || is(Kind::Store) {
            makes = false;
            self.single |= is(Kind::Keep) && op.vector == 0;
        } else {
            return None;
        }
        let first = a.map_or(Some(0), |a| self.operand(value, a))?;
        let second = b.map_or(Some(0), |b| self.operand(b.address, b))?;
        self.ops.push(RowOp { vector: first | second << 8, ..op });
        self.made.extend(makes.then_some(op.out));
        self.single |= !op.width.is_multiple_of(4);
        (self.width, self.grain) =
            (self.width.max(width as usize), common_multiple(self.grain, grain as usize));
        Some(())
    }
}

impl Step<'_> {
    /// For a step with one row from each sequence, if the ops allow it.
    pub(super) fn strands(&self, ops: &[RowOp], rows: usize) -> Option<Launch> {
        let mut draft = Draft { grain: 1, ..Draft::default() };
        ops.iter().try_for_each(|&op| draft.push(op))?;
        let Draft { fetches, mut ops, width, grain, single, .. } = draft;
        // Functions are quicker one at a time, while there are threads to spare.
        let crowded = rows * width > self.schedule.multiprocessors * 512;
        let four = !single && (crowded || common_multiple(grain, 32) > MOST_THREADS);
        let columns = if four { 4 } else { 1 };
        let longest_sum =
            ops.iter().filter(|op| op.kind == Kind::Norm as u32).map(|op| op.n[1] as usize).max();
        let pieces = longest_sum.unwrap_or(0).div_ceil(256);
        // A team of eight sums each piece.
        let least = (8 * pieces).clamp(128, MOST_THREADS / 2).min(width.div_ceil(columns));
        let threads = least.next_multiple_of(common_multiple(grain, 32 * columns) / columns);
        let slice = threads * columns;
        for op in ops.iter_mut().filter(|op| op.kind == Kind::Norm as u32) {
            op.n[3] = if op.c == 0 { slice as u32 / op.n[1] } else { 1 };
        }
        // The slice, and then a norm's terms or what is left of a top-k.
        let words = slice
            + if ops.iter().any(|op| op.kind == Kind::TopK as u32) {
                2 + 2 * slice
            } else {
                pieces + slice / 32
            };
        let mut params = Strands { places: self.frame.start, count: ops.len() as u32, ..Strands::default() };
        params.fetches[..fetches.len()].copy_from_slice(&fetches);
        params.ops[..ops.len()].copy_from_slice(&ops);
        let (function, grid) = (self.kernels.strands[usize::from(four)], [rows, width.div_ceil(slice), 1]);
        (threads <= MOST_THREADS).then(|| launch(function, grid, threads, words * size_of::<f32>(), &params))
    }
}
