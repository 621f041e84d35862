//! What this machine can do at best, for benchmarks to compare with.

use std::hint::black_box;
use std::time::Instant;

use forebay_device::{Error, Pages};

use crate::Threads;
use crate::simd::{Coding, Isa, Simd, compiled_for, with_simd};

/// Far more than any cache holds.
const MEMORY: usize = 1 << 30;
const ROUNDS: usize = 2_000_000;
/// Independent sums: enough to fill the pipelines.
const CHAINS: usize = 12;

/// Rates for each second, over all threads.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes read from RAM.
    pub ram_bytes: f64,
    /// Multiply-adds in f32.
    pub float_products: f64,
    /// Multiply-adds of 4-bit codes and 8-bit activations, without decoding or scales.
    pub integer_products: f64,
}

impl Limits {
    /// The best of several tries, or nothing if the processor has no vector kernels.
    pub fn measure(threads: usize) -> Result<Option<Self>, Error> {
        let (mut pool, mut memory) = (Threads::new(threads).map_err(Error::Thread)?, Pages::new(MEMORY)?);
        memory.fill(1);
        let parts: Vec<&[f32]> = bytemuck::cast_slice(&memory).chunks(MEMORY / 4 / threads).collect();
        let mut rate = |work: &(dyn Fn(usize) -> usize + Sync)| {
            let done = std::sync::atomic::AtomicUsize::new(0);
            let tries = (0..7).map(|_| {
                let started = Instant::now();
                pool.run(threads, &|thread, _| {
                    done.store(work(thread), std::sync::atomic::Ordering::Relaxed)
                });
                started.elapsed()
            });
            let best = tries.min().unwrap_or_default();
            (done.into_inner() * threads) as f64 / best.as_secs_f64()
        };
        Ok(with_simd!(
            Isa::best(),
            |s| Some(Self {
                ram_bytes: rate(&|thread| compiled_for!(s, read(s, parts[thread]))),
                float_products: rate(&|_| compiled_for!(s, float_products(s))),
                integer_products: rate(&|_| compiled_for!(s, integer_products(s))),
            }),
            None
        ))
    }
}

/// Several streams at once, which a core needs to reach its full rate.
#[inline(always)]
fn read<S: Simd>(s: S, memory: &[f32]) -> usize {
    let (mut sums, len) = ([s.splat(0.0); 4], memory.len() / 4 / 16 * 16);
    for line in (0..len).step_by(16) {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let at = memory[stream * len + line..][..16].as_ptr();
            s.prefetch(at.wrapping_add(256).cast());
            // SAFETY: no vector is longer than the 16 entries.
            *sum = s.add(*sum, unsafe { s.load(at) });
        }
    }
    black_box(sums);
    4 * len * size_of::<f32>()
}

#[inline(always)]
fn float_products<S: Simd>(s: S) -> usize {
    let (mut sums, factor) = (black_box([s.splat(0.0); CHAINS]), black_box(s.splat(0.5)));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = s.fma(*sum, factor, factor);
        }
    }
    black_box(sums);
    ROUNDS * CHAINS * S::LANES
}

#[inline(always)]
fn integer_products<S: Simd>(s: S) -> usize {
    let (codes, x) = (black_box([[s.splat_bits(1); 8]; 2]), [[[1; 32]; 4]; 100]);
    let mut all = s.splat_bits(0);
    for _ in 0..ROUNDS / 8 / x.len() {
        for [a, b, c, d] in black_box(&x) {
            let coding = Coding::Unsigned { offset: 0, largest: 15 };
            for &dot in s.dots(coding, [&codes[0], &codes[1]], [a, b, c, d], [0; 4]).as_flattened() {
                all = s.xor(all, dot);
            }
        }
    }
    black_box(all);
    ROUNDS * 32 * S::LANES
}
