//! Integer weights times rounded activations, for every format.
//!
//! A lone token meets each block while it is still in registers. Several tokens share a decoded chunk.

use std::marker::PhantomData;
use std::ops::Range;

use forebay_device::reference::matmul::CHUNK;
use forebay_format::{BLOCK, Format, Grouping, View};

use super::decoders::{self, Blocks, Decoder, Sink, Tile};
use super::{AHEAD, Rows, Scratch, Task, scalar_integer, spaced};
use crate::simd::{Coding, Floats, Lanes, MOST_LANES, Simd, compiled_for};

/// Tiles of rows, and tokens, that the kernel for several tokens holds sums for.
pub const TILES: usize = 2;
pub const TOKENS: usize = 4;

/// Tokens that meet a decoded chunk. More would amortise decoding no further.
pub const MOST_TOKENS: usize = 128;

/// A task's rounded inputs. They are read in order and slowly, so the third-level cache keeps up.
pub const PREPARED_BYTES: usize = 768 << 10;

/// A block of rounded activations, as the kernel reads it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Prepared {
    codes: [i8; BLOCK],
    scale: f32,
    /// For each group: what undoes the coding, or the bits of what multiplies the minimum.
    extra: [u32; 2],
}

/// Evaluates an expression with `$decoder` naming the decoder of a format.
macro_rules! with_decoder {
    ($format:expr, |$decoder:ident| $body:expr) => {
        with_decoder!(
            @ $format, $decoder, $body,
            Fp4 Nvfp4 Mxfp4 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K
            Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S Iq4Nl Iq4Xs
        )
    };
    (@ $format:expr, $decoder:ident, $body:expr, $($name:ident)*) => {
        match $format {
            $(Format::$name => {
                type $decoder = decoders::$name;
                $body
            })*
            other => unreachable!("{other} has no vector decoder"),
        }
    };
}

pub fn multiply<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    if task.weight.rows() < TILES * S::LANES {
        return compiled_for!(s, scalar_integer(task, scratch));
    }
    with_decoder!(task.weight.format(), |D| run::<S, D>(s, task, scratch))
}

fn run<S: Simd, D: Decoder>(s: S, task: &Task, scratch: &mut Scratch) {
    if scratch.needs(task) {
        compiled_for!(s, prepare::<S, D>(s, task, &mut scratch.prepared));
    }
    assert_eq!(task.weight.format(), D::FORMAT);
    match task.tokens.len() {
        1 => compiled_for!(s, lone::<S, D>(s, task, &scratch.prepared)),
        _ => several::<S, D>(s, task, &scratch.prepared),
    }
}

#[inline(always)]
fn grouping<D: Decoder>() -> Grouping {
    const { D::FORMAT.grouping().unwrap() }
}

/// Rounds the task's inputs, in the order of use: by chunk, group of tokens, block and token.
#[inline(always)]
fn prepare<S: Simd, D: Decoder>(s: S, task: &Task, prepared: &mut Vec<Prepared>) {
    let tokens = task.tokens.len();
    let blocks = task.weight.cols() / BLOCK;
    prepared.resize(prepared.len().max(blocks * tokens), Prepared::default());
    for token in 0..tokens {
        let group = if token < tokens - tokens % TOKENS { TOKENS } else { 1 };
        let lead = token - token % group;
        for (block, x) in task.input(token).as_chunks().0.iter().enumerate() {
            let x = s.round(x, D::EVENS_FIRST);
            let [first, second] = x.sums;
            let whole = [first[0] + second[0], first[1] + second[1]];
            let mut extra = [0; 2];
            for (extra, sums) in
                extra.iter_mut().zip(if grouping::<D>().width == BLOCK { [whole; 2] } else { x.sums })
            {
                *extra = match grouping::<D>().minimum {
                    true => (-(f32::from(sums[0] + sums[1]) * x.scale)).to_bits(),
                    false => s.correction(D::CODING, sums),
                };
            }
            let chunk = block - block % CHUNK;
            let index =
                chunk * tokens + lead * CHUNK.min(blocks - chunk) + block % CHUNK * group + token - lead;
            prepared[index] = Prepared { codes: x.codes, scale: x.scale, extra };
        }
    }
}

/// Adds one block's terms to the sums of `R` tiles for `T` tokens.
#[inline(always)]
fn add_terms<S: Simd, D: Decoder, const R: usize, const T: usize>(
    s: S,
    blocks: [&Blocks<S>; R],
    x: [&Prepared; T],
    sums: &mut [[S::F; R]; T],
) {
    add_group::<S, D, R, T>(s, blocks, x, 0, sums);
    if grouping::<D>().width < BLOCK {
        add_group::<S, D, R, T>(s, blocks, x, 1, sums);
    }
}

#[inline(always)]
fn add_group<S: Simd, D: Decoder, const R: usize, const T: usize>(
    s: S,
    blocks: [&Blocks<S>; R],
    x: [&Prepared; T],
    group: usize,
    sums: &mut [[S::F; R]; T],
) {
    let width = grouping::<D>().width;
    let (mut codes, mut inputs, mut extras) = ([&[][..]; R], [&[][..]; T], [0; T]);
    for r in 0..R {
        codes[r] = &blocks[r].codes[group * width / 4..][..width / 4];
    }
    for t in 0..T {
        (inputs[t], extras[t]) = (&x[t].codes[group * width..][..width], x[t].extra[group]);
    }
    let dots = s.dots(D::CODING, codes, inputs, extras);
    for t in 0..T {
        for r in 0..R {
            add_dot::<S, D>(s, blocks[r], x[t], group, dots[t][r], &mut sums[t][r]);
        }
    }
}

#[inline(always)]
fn add_dot<S: Simd, D: Decoder>(
    s: S,
    blocks: &Blocks<S>,
    x: &Prepared,
    group: usize,
    dot: S::I,
    sum: &mut S::F,
) {
    *sum = s.fma(s.convert(dot), s.mul(blocks.scales[group], s.splat(x.scale)), *sum);
    if grouping::<D>().minimum {
        *sum = s.fma(blocks.minimums[group], s.splat(f32::from_bits(x.extra[group])), *sum);
    }
}

#[inline(always)]
fn tile<S: Simd, D: Decoder>(weight: &View, rows: Rows) -> Tile {
    let data = rows.lanes(weight.data(), D::FORMAT.row_bytes(weight.cols()), S::LANES);
    let scales = match const { D::FORMAT.scale_plane() } {
        Some(plane) => rows.lanes(weight.scales(), plane.row_bytes(weight.cols()), S::LANES),
        None => data,
    };
    Tile { data, scales, factor: weight.factor() }
}

#[inline(always)]
fn lanes<S: Simd>(s: S, vector: S::F) -> [f32; MOST_LANES] {
    let mut lanes = [0.0; MOST_LANES];
    // SAFETY: the array holds a vector.
    unsafe { s.store(lanes.as_mut_ptr(), vector) };
    lanes
}

/// One token's sum for a chunk.
struct Sum<'a, S: Simd, D> {
    s: S,
    x: &'a [Prepared],
    sum: [[S::F; 1]; 1],
    /// Each block prefetches a chunk's worth for its share of the lanes.
    ahead: Lanes,
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Sink<S> for Sum<'_, S, D> {
    const LOOSE: bool = true;

    #[inline(always)]
    fn take(&mut self, index: usize, blocks: &Blocks<S>) {
        for lane in index * S::LANES / CHUNK..(index + 1) * S::LANES / CHUNK {
            for line in 0..const { D::FORMAT.row_bytes(CHUNK * BLOCK).div_ceil(64) } {
                self.s.prefetch(self.ahead.at(lane, line * 64));
            }
        }
        let (s, x, width) = (self.s, &self.x[index], grouping::<D>().width);
        if !D::BYTEWISE {
            return add_terms::<S, D, 1, 1>(s, [blocks], [x], &mut self.sum);
        }
        let dots = s.loose_dots(D::CODING, width, &blocks.codes, &x.codes, x.extra);
        for (group, &dot) in dots[..BLOCK / width].iter().enumerate() {
            add_dot::<S, D>(s, blocks, x, group, dot, &mut self.sum[0][0]);
        }
    }
}

/// The blocks in the chunk that begins at block `start`. The compiler sees when it is a constant.
#[inline(always)]
fn chunk_len<D: Decoder>(start: usize, blocks: usize) -> usize {
    if D::FORMAT.unit().0 == CHUNK * BLOCK { CHUNK } else { CHUNK.min(blocks - start) }
}

#[inline(always)]
fn lone<S: Simd, D: Decoder>(s: S, task: &Task, x: &[Prepared]) {
    let blocks = task.weight.cols() / BLOCK;
    // SAFETY: all results are written through it.
    let results = unsafe { task.results() };
    for rows in spaced(task.rows.clone(), S::LANES) {
        let tile = tile::<S, D>(&task.weight, rows);
        let mut total = s.splat(0.0);
        for start in (0..blocks).step_by(CHUNK) {
            let ahead =
                Lanes { first: tile.data.at(0, D::FORMAT.row_bytes(start * BLOCK) + AHEAD), ..tile.data };
            if let Some(plane) = D::FORMAT.scale_plane()
                && let at = plane.row_bytes(start * BLOCK)
                && at % 64 == 0
            {
                (0..S::LANES).for_each(|lane| s.prefetch(tile.scales.at(lane, at + 128)));
            }
            let x = &x[start..][..chunk_len::<D>(start, blocks)];
            let mut sum = Sum::<S, D> { s, x, ahead, sum: [[s.splat(0.0)]], decoder: PhantomData };
            // SAFETY: `run` checked the format, a view has whole units, and `tile` checked its rows.
            unsafe { D::chunk(s, &tile, start..start + x.len(), &mut sum) };
            total = s.add(total, sum.sum[0][0]);
        }
        for (lane, &total) in lanes(s, total)[..S::LANES].iter().enumerate() {
            results[rows.row(lane) - task.rows.start] = total;
        }
    }
}

/// A decoded chunk of some tiles.
type Panel<S> = [[Blocks<S>; TILES]; CHUNK];

/// One tile's place in a decoded chunk.
struct Column<'a, S: Simd, D> {
    panel: &'a mut Panel<S>,
    tile: usize,
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Sink<S> for Column<'_, S, D> {
    const LOOSE: bool = false;

    #[inline(always)]
    fn take(&mut self, index: usize, blocks: &Blocks<S>) {
        let stored = &mut self.panel[index][self.tile];
        stored.codes = blocks.codes;
        for group in 0..BLOCK / grouping::<D>().width {
            stored.scales[group] = blocks.scales[group];
            if grouping::<D>().minimum {
                stored.minimums[group] = blocks.minimums[group];
            }
        }
    }
}

/// Its minimums are zero, and stay so in a format without them.
#[inline(always)]
fn empty_panel<S: Simd>(s: S) -> Panel<S> {
    [[Blocks::scaled([s.splat_bits(0); 8], s.splat(0.0)); TILES]; CHUNK]
}

/// Decodes the chunk that begins at block `start` into tile `index` of a panel.
#[inline(always)]
fn decode_chunk<S: Simd, D: Decoder>(
    s: S,
    weight: &View,
    rows: Rows,
    start: usize,
    panel: &mut Panel<S>,
    index: usize,
) {
    let (tile, blocks) = (tile::<S, D>(weight, rows), weight.cols() / BLOCK);
    assert!(weight.format() == D::FORMAT && start.is_multiple_of(CHUNK) && start < blocks);
    compiled_for!(s, {
        let column = &mut Column::<S, D> { panel, tile: index, decoder: PhantomData };
        // SAFETY: this is a chunk of the decoder's format, and `tile` checked its rows.
        unsafe { D::chunk(s, &{ tile }, start..start + chunk_len::<D>(start, blocks), column) }
    });
}

/// Writes the weights of some rows, `stride` apart. The columns are whole chunks, or end the row.
pub fn decode<S: Simd>(
    s: S,
    weight: &View,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &mut [f32],
    stride: usize,
) {
    type DecodeChunk<S> = fn(S, &View, Rows, usize, &mut Panel<S>, usize);
    let (decode_chunk, coding, evens_first, grouping) = with_decoder!(weight.format(), |D| {
        (decode_chunk::<S, D> as DecodeChunk<S>, D::CODING, D::EVENS_FIRST, grouping::<D>())
    });
    let offset = if let Coding::Unsigned { offset, .. } = coding { offset } else { 0 };
    // A matrix with fewer rows than lanes gives each row all of them.
    let (height, spacing) = if weight.rows() < S::LANES { (1, 0) } else { (S::LANES, 1) };
    compiled_for!(s, {
        let (mut panel, mut codes) = (empty_panel(s), [[[0u32; 8]; CHUNK]; MOST_LANES]);
        for wanted in rows.clone().step_by(height) {
            let first = wanted.min(weight.rows() - height);
            let kept = wanted - first..height.min(rows.end - first);
            for col in cols.clone().step_by(CHUNK * BLOCK) {
                decode_chunk(s, weight, Rows { first, spacing }, col / BLOCK, &mut panel, 0);
                let panel = &panel[..CHUNK.min((cols.end - col) / BLOCK)];
                for (index, [blocks, _]) in panel.iter().enumerate() {
                    for (quad, &vector) in blocks.codes.iter().enumerate() {
                        for (codes, word) in
                            codes.iter_mut().zip(&lanes(s, s.reinterpret(vector))[..S::LANES])
                        {
                            codes[index][quad] = word.to_bits();
                        }
                    }
                }
                for codes in &mut codes[kept.clone()] {
                    let codes: &mut [[u8; 16]; 2 * CHUNK] = bytemuck::cast_mut(codes);
                    codes.as_flattened_mut().iter_mut().for_each(|code| *code = code.wrapping_sub(offset));
                    for half in codes.iter_mut().filter(|_| evens_first) {
                        *half = std::array::from_fn(|i| half[i / 2 + i % 2 * 8]);
                    }
                }
                for (index, [blocks, _]) in panel.iter().enumerate() {
                    for half in 0..2 {
                        let group = if grouping.width == BLOCK { 0 } else { half };
                        let scales = lanes(s, blocks.scales[group]);
                        let minimums = lanes(s, blocks.minimums[group]);
                        for lane in kept.clone() {
                            let at = (first + lane - rows.start) * stride + col - cols.start
                                + index * BLOCK
                                + half * 16;
                            let (codes, out) = (&codes[lane][index][half * 4..][..4], &mut out[at..at + 16]);
                            let f = s.floats();
                            for eight in 0..2 {
                                // SAFETY: both have 16 entries.
                                unsafe {
                                    let codes = f.load8_i8(codes[eight * 2..].as_ptr().cast());
                                    let scaled = f.mul8(codes, f.splat8(scales[lane]));
                                    let weights = f.fma8(f.splat8(minimums[lane]), f.splat8(-1.0), scaled);
                                    f.store8(out[eight * 8..].as_mut_ptr(), weights);
                                }
                            }
                        }
                    }
                }
            }
        }
    });
}

/// Each of its parts is compiled as a function of its own, so that each has all the registers.
fn several<S: Simd, D: Decoder>(s: S, task: &Task, x: &[Prepared]) {
    compiled_for!(s, {
        let (weight, tokens, zero) = (&task.weight, task.tokens.len(), s.splat(0.0));
        let (blocks, height) = (weight.cols() / BLOCK, TILES * S::LANES);
        let mut panel = empty_panel(s);
        let totals = &mut [[zero; TILES]; MOST_TOKENS][..tokens];
        // The next rows follow these, and are fetched at the pace at which these are used.
        let lines =
            (height * D::FORMAT.row_bytes(CHUNK * BLOCK)).div_ceil(64 * (tokens / TOKENS + tokens % TOKENS));
        for wanted in task.rows.clone().step_by(height) {
            // The last rows of the matrix are computed with some that came before.
            let first = wanted.min(weight.rows() - height);
            let next =
                weight.data().as_ptr().wrapping_add((first + height) * D::FORMAT.row_bytes(weight.cols()));
            (0..tokens).for_each(|token| s.prefetch(task.destination(token, wanted)));
            for start in (0..blocks).step_by(CHUNK) {
                for index in 0..TILES {
                    let rows = Rows { first: first + index * S::LANES, spacing: 1 };
                    decode_chunk::<S, D>(s, weight, rows, start, &mut panel, index);
                }
                let panel = &panel[..chunk_len::<D>(start, blocks)];
                let mut ahead = next.wrapping_add(height * D::FORMAT.row_bytes(start * BLOCK));
                let mut prefetch = || {
                    (0..lines).for_each(|line| s.prefetch(ahead.wrapping_add(line * 64)));
                    ahead = ahead.wrapping_add(lines * 64);
                };
                let (grouped, rest) = totals.as_chunks_mut::<TOKENS>();
                let mut x = &x[start * tokens..];
                for totals in grouped {
                    prefetch();
                    x = add_chunk::<S, D, TOKENS>(s, panel, x, totals);
                }
                for totals in rest {
                    prefetch();
                    x = add_chunk::<S, D, 1>(s, panel, x, std::array::from_mut(totals));
                }
            }
            let kept = wanted - first..height.min(task.rows.end - first);
            for (token, totals) in totals.iter_mut().enumerate() {
                let mut results = [0.0; TILES * MOST_LANES];
                for (total, results) in totals.iter_mut().zip(results.chunks_exact_mut(S::LANES)) {
                    results.copy_from_slice(&lanes(s, std::mem::replace(total, zero))[..S::LANES]);
                }
                match kept.len() == height {
                    true => task.write(token, wanted, &results[..height]),
                    false => task.write(token, wanted, &results[kept.clone()]),
                }
            }
        }
    });
}

/// Returns the inputs after those that it used.
#[inline(always)]
fn add_chunk<'a, S: Simd, D: Decoder, const T: usize>(
    s: S,
    panel: &[[Blocks<S>; TILES]],
    x: &'a [Prepared],
    totals: &mut [[S::F; TILES]; T],
) -> &'a [Prepared] {
    let (x, rest) = x.split_at(T * panel.len());
    compiled_for!(s, {
        let mut sums = [[s.splat(0.0); TILES]; T];
        for (blocks, x) in panel.iter().zip(x.as_chunks::<T>().0) {
            add_terms::<S, D, TILES, T>(s, blocks.each_ref(), x.each_ref(), &mut sums);
        }
        for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *total = s.add(*total, sum);
        }
    });
    rest
}
