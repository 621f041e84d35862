//! NEON with dot products.
//!
//! Every `unsafe` block here is sound for the same two reasons: a value of [`Neon`] proves that the
//! instructions exist, and the trait makes callers vouch for their pointers.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::aarch64::*;
use std::arch::asm;
use std::array::from_fn;

use forebay_device::reference::matmul::round;
use forebay_format::BLOCK;

use super::{Coding, Features, Floats, Lanes, Simd, Summed, Table};

type Words = uint32x4_t;
type Four = float32x4_t;

/// Proof that the processor has NEON's dot products.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Adds to each lane the products of its four codes with quad `QUAD` of `x`. The intrinsic is unstable.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot<const QUAD: usize>(mut sum: Words, codes: Words, x: int8x16_t) -> Words {
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) codes, in(vreg) x, const QUAD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline(always)]
fn widen_four(halves: uint16x4_t) -> Four {
    let wide;
    unsafe {
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack, preserves_flags));
    }
    wide
}

#[inline(always)]
fn widen_eight(halves: uint16x8_t) -> [Four; 2] {
    unsafe { [widen_four(vget_low_u16(halves)), widen_four(vget_high_u16(halves))] }
}

/// As on AVX2: by way of f16, with NaN's carry in its highest exponent bit.
#[inline(always)]
fn e4m3_as_f16(bytes: int8x8_t) -> uint16x8_t {
    unsafe {
        let shifted = vreinterpretq_u16_s16(vshll_n_s8::<7>(bytes));
        veorq_u16(shifted, vandq_u16(vaddq_u16(shifted, vdupq_n_u16(0x80)), vdupq_n_u16(0x4000)))
    }
}

#[inline(always)]
fn bytes(words: Words) -> uint8x16_t {
    unsafe { vreinterpretq_u8_u32(words) }
}

#[inline(always)]
fn words(bytes: uint8x16_t) -> Words {
    unsafe { vreinterpretq_u32_u8(bytes) }
}

#[inline(always)]
fn vector(lanes: [u32; 4]) -> Words {
    unsafe { vld1q_u32(lanes.as_ptr()) }
}

impl Features for Neon {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    methods! {
        fn prefetch(at: *const u8) = asm!("prfm pldl1keep, [{0}]", in(reg) at, options(readonly, nostack, preserves_flags));
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    type I = Words;
    type F = Four;
    type Floats = Self;

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    methods! {
        fn splat(x: f32) -> Four = vdupq_n_f32(x);
        fn add(a: Four, b: Four) -> Four = vaddq_f32(a, b);
        fn mul(a: Four, b: Four) -> Four = vmulq_f32(a, b);
        fn fma(a: Four, b: Four, c: Four) -> Four = vfmaq_f32(c, a, b);
        fn splat_bits(x: u32) -> Words = vdupq_n_u32(x);
        fn and(a: Words, mask: u32) -> Words = vandq_u32(a, vdupq_n_u32(mask));
        fn or(a: Words, b: Words) -> Words = vorrq_u32(a, b);
        fn xor(a: Words, b: Words) -> Words = veorq_u32(a, b);
        fn add_bits(a: Words, b: u32) -> Words = vaddq_u32(a, vdupq_n_u32(b));
        fn max(a: Words, b: Words) -> Words =
            vreinterpretq_u32_s32(vmaxq_s32(vreinterpretq_s32_u32(a), vreinterpretq_s32_u32(b)));
        fn shl(a: Words, bits: usize) -> Words = vshlq_u32(a, vdupq_n_s32(bits as i32));
        fn shr(a: Words, bits: usize) -> Words = vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        fn sar(a: Words, bits: usize) -> Words =
            vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(a), vdupq_n_s32(-(bits as i32))));
        fn lookup(table: [u8; 16], a: Words) -> Words = words(vqtbl1q_u8(vld1q_u8(table.as_ptr()), bytes(a)));
        fn spread(a: Words, index: usize) -> Words =
            words(vqtbl1q_u8(bytes(a), bytes(vector(from_fn(|lane| (lane * 4 + index) as u32 * 0x0101_0101)))));
        fn where_set(a: Words, bits: u32, value: u8) -> Words =
            words(vandq_u8(vtstq_u8(bytes(a), bytes(vdupq_n_u32(bits))), vdupq_n_u8(value)));
        fn convert(a: Words) -> Four = vcvtq_f32_s32(vreinterpretq_s32_u32(a));
        fn reinterpret(a: Words) -> Four = vreinterpretq_f32_u32(a);
        fn widen_f16(a: Words) -> Four = widen_four(vmovn_u32(a));
    }

    methods! {
        unsafe fn load(at: *const f32) -> Four = vld1q_f32(at);
        unsafe fn store(at: *mut f32, x: Four) = vst1q_f32(at, x);
        unsafe fn gather4(rows: &Lanes, at: usize) -> Words =
            vector(from_fn(|lane| rows.at(lane, at).cast::<u32>().read_unaligned()));
        unsafe fn gather1(rows: &Lanes, at: usize) -> Words = vector(from_fn(|lane| (*rows.at(lane, at)).into()));
        unsafe fn gather16(rows: &Lanes, at: usize) -> [Words; 4] = {
            let [a, b, c, d] = from_fn(|lane| words(vld1q_u8(rows.at(lane, at))));
            let (ac, bd) = (vzipq_u32(a, c), vzipq_u32(b, d));
            let (low, high) = (vzipq_u32(ac.0, bd.0), vzipq_u32(ac.1, bd.1));
            [low.0, low.1, high.0, high.1]
        };
    }

    #[inline(always)]
    unsafe fn entries<const N: usize, const LEN: usize>(
        self,
        table: &Table<LEN>,
        words: &Words,
    ) -> [Words; N] {
        let lanes = unsafe { &*std::ptr::from_ref(words).cast::<[u32; 4]>() };
        let index = |word: u32, field: usize| (word >> (field * 32 / N) & ((1 << (32 / N)) - 1)) as usize;
        from_fn(|field| vector(lanes.map(|word| unsafe { *table.entries.get_unchecked(index(word, field)) })))
    }

    /// NEON is always there, so the compiler has vectorised the reference already.
    #[inline(always)]
    fn round(self, x: &[f32; BLOCK], evens_first: bool) -> Summed {
        let rounded = round(x);
        let source = |i: usize| if evens_first { i / 16 * 16 + i % 8 * 2 + i % 16 / 8 } else { i };
        let codes: [i8; BLOCK] = from_fn(|i| rounded.codes[source(i)]);
        // A wide correction needs only the total of each half.
        let sums = from_fn(|half| [unsafe { vaddlvq_s8(vld1q_s8(codes[half * 16..].as_ptr())) }, 0]);
        Summed { codes, scale: rounded.scale, sums }
    }

    #[inline(always)]
    fn correction(self, coding: Coding, sums: [i16; 2]) -> u32 {
        coding.wide_correction(0, sums)
    }

    /// The instruction takes signed codes. No unsigned coding goes past 127.
    #[inline(always)]
    fn dots<const R: usize, const T: usize>(
        self,
        coding: Coding,
        codes: [&[Words]; R],
        x: [&[i8]; T],
        corrections: [u32; T],
    ) -> [[Words; R]; T] {
        let corrected = matches!(coding, Coding::Unsigned { offset: 1.., .. });
        let mut totals =
            corrections.map(|correction| [self.splat_bits(if corrected { correction } else { 0 }); R]);
        for half in 0..codes[0].len() / 4 {
            for t in 0..T {
                let x = unsafe { vld1q_s8(x[t].as_chunks::<16>().0[half].as_ptr()) };
                for r in 0..R {
                    let ([a, b, c, d], sum) = (codes[r].as_chunks().0[half], totals[t][r]);
                    totals[t][r] =
                        unsafe { dot::<3>(dot::<2>(dot::<1>(dot::<0>(sum, a, x), b, x), c, x), d, x) };
                }
            }
        }
        totals
    }
}

impl Floats for Neon {
    type Eight = [Four; 2];

    methods! {
        fn splat8(x: f32) -> [Four; 2] = [vdupq_n_f32(x); 2];
        fn mul8(a: [Four; 2], b: [Four; 2]) -> [Four; 2] = [vmulq_f32(a[0], b[0]), vmulq_f32(a[1], b[1])];
        fn fma8(a: [Four; 2], b: [Four; 2], c: [Four; 2]) -> [Four; 2] =
            [vfmaq_f32(c[0], a[0], b[0]), vfmaq_f32(c[1], a[1], b[1])];
        fn totals8(sums: [[Four; 2]; 4]) -> [f32; 4] = {
            let [a, b, c, d] = sums.map(|[low, high]| vpaddq_f32(low, high));
            let mut totals = [0.0; 4];
            vst1q_f32(totals.as_mut_ptr(), vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
            totals
        };
    }

    methods! {
        unsafe fn store8(at: *mut f32, x: [Four; 2]) = vst1q_f32_x2(at, float32x4x2_t(x[0], x[1]));
        unsafe fn load8_f32(at: *const u8) -> [Four; 2] =
            [vreinterpretq_f32_u8(vld1q_u8(at)), vreinterpretq_f32_u8(vld1q_u8(at.add(16)))];
        unsafe fn load8_f16(at: *const u8) -> [Four; 2] = widen_eight(vreinterpretq_u16_u8(vld1q_u8(at)));
        unsafe fn load8_bf16(at: *const u8) -> [Four; 2] = {
            let both = vzipq_u16(vdupq_n_u16(0), vreinterpretq_u16_u8(vld1q_u8(at)));
            [vreinterpretq_f32_u16(both.0), vreinterpretq_f32_u16(both.1)]
        };
        unsafe fn load8_i8(at: *const u8) -> [Four; 2] = {
            let wide = vmovl_s8(vld1_s8(at.cast()));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))]
        };
        unsafe fn splat8_f16(at: *const u8) -> [Four; 2] =
            [widen_four(vdup_n_u16(at.cast::<u16>().read_unaligned())); 2];
        unsafe fn load16_e4m3(at: *const u8) -> [u16; 16] = {
            let mut halves = [0; 16];
            vst1q_u16(halves.as_mut_ptr(), e4m3_as_f16(vld1_s8(at.cast())));
            vst1q_u16(halves[8..].as_mut_ptr(), e4m3_as_f16(vld1_s8(at.add(8).cast())));
            halves
        };
    }

    #[inline(always)]
    fn settle8(self, x: [Four; 2]) -> [Four; 2] {
        x
    }
}
