//! One head of DeltaNet. The columns of a cell never meet, so a strip of them stays in the first-level
//! cache for all positions, and its sums stay in registers.

use forebay_device::reference::recurrent::{self, Delta};

use crate::float_room;
use crate::simd::{Isa, Simd, aligned_room, compiled_for, with_simd};

/// Vectors in a row of a strip.
const VECTORS: usize = 4;

/// How many positions ahead inputs are fetched.
const AHEAD: usize = 2;

/// The inputs of a position, and where its result goes.
type Positions<'a> = &'a dyn Fn(usize) -> (Delta<'a>, &'a mut [f32]);

/// Takes a cell of this width through `count` positions.
pub fn advance(
    isa: Isa,
    cell: &mut [f32],
    width: usize,
    count: usize,
    at: Positions,
    scratch: &mut Vec<f32>,
) {
    with_simd!(
        isa,
        |s| compiled_for!(s, vector(s, cell, width, count, at, scratch)),
        reference(cell, width, count, at, scratch)
    );
}

#[inline(always)]
fn reference(cell: &mut [f32], width: usize, count: usize, at: Positions, scratch: &mut Vec<f32>) {
    for position in 0..count {
        let (delta, out) = at(position);
        recurrent::delta_rule(delta, cell, float_room(scratch, width), out);
    }
}

#[inline(always)]
fn vector<S: Simd>(
    s: S,
    cell: &mut [f32],
    width: usize,
    count: usize,
    at: Positions,
    scratch: &mut Vec<f32>,
) {
    let len = VECTORS * S::LANES;
    if !width.is_multiple_of(len) {
        return reference(cell, width, count, at, scratch);
    }
    // A copy, since rows that lie a power of two apart would share few of the cache's sets.
    let strip = aligned_room(scratch, cell.len() / width * len);
    for col in (0..width).step_by(len) {
        for (copy, row) in strip.chunks_exact_mut(len).zip(cell.chunks_exact(width)) {
            copy.copy_from_slice(&row[col..col + len]);
        }
        for position in 0..count {
            // Positions lie many pages apart, where the processor does not look ahead.
            if position + AHEAD < count {
                let (delta, out) = at(position + AHEAD);
                for part in [delta.key, delta.query, &delta.value[col..col + len], &out[col..col + len]] {
                    part.chunks(16).for_each(|line| s.prefetch(line.as_ptr().cast()));
                }
            }
            let (delta, out) = at(position);
            step(s, Delta { value: &delta.value[col..], ..delta }, strip, &mut out[col..]);
        }
        for (copy, row) in strip.chunks_exact(len).zip(cell.chunks_exact_mut(width)) {
            row[col..col + len].copy_from_slice(copy);
        }
    }
}

#[inline(always)]
fn step<S: Simd>(s: S, delta: Delta, strip: &mut [f32], out: &mut [f32]) {
    let (len, decay) = (VECTORS * S::LANES, s.splat(delta.decay));
    let mut corrections = [s.splat(0.0); VECTORS];
    for (row, &key) in strip.chunks_exact_mut(len).zip(delta.key) {
        for (index, correction) in corrections.iter_mut().enumerate() {
            let entries = s.mul(load(s, row, index), decay);
            store(s, row, index, entries);
            *correction = s.fma(entries, s.splat(key), *correction);
        }
    }
    for (index, correction) in corrections.iter_mut().enumerate() {
        *correction =
            s.mul(s.fma(*correction, s.splat(-1.0), load(s, delta.value, index)), s.splat(delta.beta));
    }
    let mut sums = [s.splat(0.0); VECTORS];
    for ((row, &key), &query) in strip.chunks_exact_mut(len).zip(delta.key).zip(delta.query) {
        for (index, sum) in sums.iter_mut().enumerate() {
            let entries = s.fma(corrections[index], s.splat(key), load(s, row, index));
            store(s, row, index, entries);
            *sum = s.fma(entries, s.splat(query), *sum);
        }
    }
    for (index, &sum) in sums.iter().enumerate() {
        store(s, out, index, sum);
    }
}

#[inline(always)]
fn load<S: Simd>(s: S, row: &[f32], index: usize) -> S::F {
    // SAFETY: the slice holds a vector.
    unsafe { s.load(row[index * S::LANES..][..S::LANES].as_ptr()) }
}

#[inline(always)]
fn store<S: Simd>(s: S, row: &mut [f32], index: usize, vector: S::F) {
    // SAFETY: the slice holds a vector.
    unsafe { s.store(row[index * S::LANES..][..S::LANES].as_mut_ptr(), vector) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Parted;

    #[test]
    fn every_instruction_set_gives_the_bits_of_the_reference() {
        let (mut rng, count) = (fastrand::Rng::with_seed(1), 5);
        for (height, width) in [(7, 20), (16, 32), (19, 128)] {
            let mut random = |len: usize| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>();
            let (start, inputs) = (random(height * width), random(count + 2 * height + width));
            let bits = |isa: Isa| {
                let (mut cell, mut results) = (start.clone(), vec![f32::NAN; count * width]);
                let out = Parted::new(&mut results);
                let at = |position: usize| {
                    let (query, rest) = inputs[position..].split_at(height);
                    let (key, rest) = rest.split_at(height);
                    let delta =
                        Delta { query, key, value: &rest[..width], decay: query[0] + 0.5, beta: key[0] };
                    // SAFETY: `advance` holds one position at a time.
                    (delta, unsafe { out.part(position * width..(position + 1) * width) })
                };
                advance(isa, &mut cell, width, count, &at, &mut Vec::new());
                cell.iter().chain(&results).map(|x| x.to_bits()).collect::<Vec<_>>()
            };
            for isa in Isa::supported() {
                assert!(bits(isa) == bits(Isa::Scalar), "{height}x{width}, {isa:?}");
            }
        }
    }
}
