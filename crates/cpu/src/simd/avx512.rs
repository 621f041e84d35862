//! AVX-512 with VNNI. Float dot products have eight partial sums, so a lone one stays with AVX2.
//!
//! Every `unsafe` block here is sound for the same two reasons: a value of [`Avx512`] proves that
//! the instructions exist, and the trait makes callers vouch for their pointers.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use forebay_format::BLOCK;

use super::avx2::Avx2;
use super::{Coding, Features, Lanes, Simd, Summed, Table};

/// Tables of up to this many entries are looked up by permuting. That costs more the longer they are, but AMD's gather
/// instruction is slow.
const MOST_PERMUTED: usize = 512;

/// Proof that the processor has AVX-512 F, BW, VL and VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| found).map(Self)
    }

    #[inline(always)]
    fn join(self, low: __m256i, high: __m256i) -> __m512i {
        unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
    }

    /// The entry that the low bits of each 16 name.
    #[inline(always)]
    fn permuted<const LEN: usize>(self, table: &[u16; LEN], indices: __m512i) -> __m512i {
        let mut parts = [indices; MOST_PERMUTED / 64];
        for (part, entries) in parts.iter_mut().zip(table.as_chunks::<64>().0) {
            let [low, high] = unsafe { entries.as_ptr().cast::<[__m512i; 2]>().read_unaligned() };
            *part = unsafe { _mm512_permutex2var_epi16(low, indices, high) };
        }
        for bit in 6..LEN.ilog2() {
            let set = unsafe { _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit)) };
            for part in 0..LEN >> (bit + 1) {
                parts[part] = unsafe { _mm512_mask_blend_epi16(set, parts[2 * part], parts[2 * part + 1]) };
            }
        }
        parts[0]
    }

    /// 16 bytes of every fourth row from `lane`.
    #[inline(always)]
    unsafe fn load_quarters(self, rows: &Lanes, lane: usize, at: usize) -> __m512i {
        unsafe {
            let all = _mm512_castsi128_si512(_mm_loadu_si128(rows.at(lane, at).cast()));
            let all = _mm512_inserti32x4::<1>(all, _mm_loadu_si128(rows.at(lane + 4, at).cast()));
            let all = _mm512_inserti32x4::<2>(all, _mm_loadu_si128(rows.at(lane + 8, at).cast()));
            _mm512_inserti32x4::<3>(all, _mm_loadu_si128(rows.at(lane + 12, at).cast()))
        }
    }
}

/// Each byte of `bytes` names the byte of its own lane that it takes.
#[inline(always)]
unsafe fn within_lanes(a: __m512i, bytes: u32) -> __m512i {
    unsafe {
        let firsts = _mm512_set4_epi32(0x0c0c_0c0c, 0x0808_0808, 0x0404_0404, 0);
        _mm512_shuffle_epi8(a, _mm512_add_epi8(firsts, _mm512_set1_epi32(bytes as i32)))
    }
}

#[inline(always)]
fn upper(rows: &Lanes) -> Lanes {
    Lanes { first: rows.at(Avx2::LANES, 0), ..*rows }
}

impl Features for Avx512 {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, at: *const u8) {
        self.0.prefetch(at);
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    type I = __m512i;
    type F = __m512;
    type Floats = Avx2;

    #[inline(always)]
    fn floats(self) -> Avx2 {
        self.0
    }

    methods! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn splat_bits(x: u32) -> __m512i = _mm512_set1_epi32(x as i32);
        fn and(a: __m512i, mask: u32) -> __m512i = _mm512_and_si512(a, _mm512_set1_epi32(mask as i32));
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn add_bits(a: __m512i, b: u32) -> __m512i = _mm512_add_epi32(a, _mm512_set1_epi32(b as i32));
        fn max(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        fn shl(a: __m512i, bits: usize) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn shr(a: __m512i, bits: usize) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn sar(a: __m512i, bits: usize) -> __m512i = _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32));
        fn lookup(table: [u8; 16], a: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), a);
        fn spread(a: __m512i, index: usize) -> __m512i = within_lanes(a, index as u32 * 0x0101_0101);
        fn where_set(a: __m512i, bits: u32, value: u8) -> __m512i =
            _mm512_maskz_set1_epi8(_mm512_test_epi8_mask(a, _mm512_set1_epi32(bits as i32)), value as i8);
        fn convert(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn reinterpret(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn widen_f16(a: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a));
    }

    methods! {
        unsafe fn load(at: *const f32) -> __m512 = _mm512_loadu_ps(at);
        unsafe fn store(at: *mut f32, x: __m512) = _mm512_storeu_ps(at, x);
        unsafe fn load_halves(low: *const f32, high: *const f32) -> __m512 = {
            let low = _mm512_castpd256_pd512(_mm256_loadu_pd(low.cast()));
            _mm512_castpd_ps(_mm512_insertf64x4::<1>(low, _mm256_loadu_pd(high.cast())))
        };
        unsafe fn load_twice(at: *const f32) -> __m512 =
            _mm512_castpd_ps(_mm512_broadcast_f64x4(_mm256_loadu_pd(at.cast())));
    }

    #[inline(always)]
    unsafe fn entries<const N: usize, const LEN: usize>(
        self,
        table: &Table<LEN>,
        words: &__m512i,
    ) -> [__m512i; N] {
        let mut all = [*words; N];
        if LEN > MOST_PERMUTED {
            for (field, all) in all.iter_mut().enumerate() {
                let indices = self.and(self.shr(*words, field * 32 / N), (1 << (32 / N)) - 1);
                *all = unsafe { _mm512_i32gather_epi32::<4>(indices, table.entries.as_ptr().cast()) };
            }
            return all;
        }
        for field in 0..N / 2 {
            let folded = self.permuted(&table.folded, self.shr(*words, field * 32 / N));
            for (half, bytes) in [0x0100_0100, 0x0302_0302].into_iter().enumerate() {
                let twice = unsafe { within_lanes(folded, bytes) };
                let unfolded = unsafe { _mm512_srlv_epi16(twice, self.splat_bits(table.shift << 16)) };
                all[half * N / 2 + field] = self.and(unfolded, table.bits);
            }
        }
        all
    }

    #[inline(always)]
    unsafe fn gather16(self, rows: &Lanes, at: usize) -> [__m512i; 4] {
        unsafe {
            let (a, b) = (self.load_quarters(rows, 0, at), self.load_quarters(rows, 1, at));
            let (c, d) = (self.load_quarters(rows, 2, at), self.load_quarters(rows, 3, at));
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn gather4(self, rows: &Lanes, at: usize) -> __m512i {
        unsafe { self.join(self.0.gather4(rows, at), self.0.gather4(&upper(rows), at)) }
    }

    #[inline(always)]
    unsafe fn gather1(self, rows: &Lanes, at: usize) -> __m512i {
        unsafe { self.join(self.0.gather1(rows, at), self.0.gather1(&upper(rows), at)) }
    }

    #[inline(always)]
    fn round(self, x: &[f32; BLOCK], evens_first: bool) -> Summed {
        self.0.round(x, evens_first)
    }

    #[inline(always)]
    fn correction(self, coding: Coding, sums: [i16; 2]) -> u32 {
        coding.wide_correction(128, sums)
    }

    /// The instruction takes unsigned codes, so signed ones are offset by 128.
    #[inline(always)]
    fn dots<const R: usize, const T: usize>(
        self,
        coding: Coding,
        codes: [&[__m512i]; R],
        x: [&[i8]; T],
        corrections: [u32; T],
    ) -> [[__m512i; R]; T] {
        let mut totals = [[self.splat_bits(0); R]; T];
        if !matches!(coding, Coding::Unsigned { offset: 0, .. }) {
            for t in 0..T {
                totals[t] = [self.splat_bits(corrections[t]); R];
            }
        }
        let flip = self.splat_bits(if let Coding::Signed { .. } = coding { 0x8080_8080 } else { 0 });
        #[expect(clippy::needless_range_loop, reason = "the index is into each tile and token")]
        for quad in 0..codes[0].len() {
            for t in 0..T {
                let x = self.splat_bits(bytemuck::cast(x[t].as_chunks::<4>().0[quad]));
                for r in 0..R {
                    totals[t][r] =
                        unsafe { _mm512_dpbusd_epi32(totals[t][r], self.xor(codes[r][quad], flip), x) };
                }
            }
        }
        totals
    }
}
