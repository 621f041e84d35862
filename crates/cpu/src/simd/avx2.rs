//! AVX2 with FMA and F16C.
//!
//! Every `unsafe` block here is sound for the same two reasons: a value of [`Avx2`] proves that the
//! instructions exist, and the trait makes callers vouch for their pointers.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use forebay_device::reference::matmul::scale_and_inverse;
use forebay_format::BLOCK;

use super::{Coding, Features, Floats, Lanes, Simd, Summed, Table};

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (found && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }

    /// The same 16 bytes in both halves.
    #[inline(always)]
    fn twice(self, bytes: [u8; 16]) -> __m256i {
        unsafe { _mm256_broadcastsi128_si256(bytemuck::cast(bytes)) }
    }

    /// `a`'s 16 bytes below `b`'s.
    #[inline(always)]
    unsafe fn load_pair(self, a: *const u8, b: *const u8) -> __m256i {
        unsafe { _mm256_loadu2_m128i(b.cast(), a.cast()) }
    }

    /// The products of four rows of codes with `x`. Each half of the result has, for each row, the two
    /// 16-bit sums of that half.
    #[inline(always)]
    fn fold_rows(self, rows: &[__m256i], x: __m256i) -> __m256i {
        unsafe {
            let (a, b) = (_mm256_maddubs_epi16(rows[0], x), _mm256_maddubs_epi16(rows[1], x));
            let ab = _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (c, d) = (_mm256_maddubs_epi16(rows[2], x), _mm256_maddubs_epi16(rows[3], x));
            let cd = _mm256_add_epi16(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            _mm256_add_epi16(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd))
        }
    }

    /// Four activations in every lane.
    #[inline(always)]
    fn quad(self, x: &[i8], index: usize) -> __m256i {
        self.splat_bits(bytemuck::cast(x.as_chunks::<4>().0[index]))
    }
}

/// The vectors of codes in half a block, which is the narrowest group.
const HALF: usize = BLOCK / 2 / 4;

/// How many pairs of products with codes of this magnitude a 16-bit sum can take.
#[inline(always)]
fn fitting(largest: u8) -> usize {
    i16::MAX as usize / (2 * 127 * usize::from(largest))
}

/// The same value, computed here. Left alone, the compiler regroups integer sums into trees and
/// hoists loads, and then needs more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut value: __m256i) -> __m256i {
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Picks a byte that is zero, in a shuffle.
const Z: u8 = 0x80;

impl Features for Avx2 {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    methods! {
        fn prefetch(at: *const u8) = _mm_prefetch::<_MM_HINT_T0>(at.cast());
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type I = __m256i;
    type F = __m256;
    type Floats = Self;

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    methods! {
        fn splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn splat_bits(x: u32) -> __m256i = _mm256_set1_epi32(x as i32);
        fn and(a: __m256i, mask: u32) -> __m256i = _mm256_and_si256(a, _mm256_set1_epi32(mask as i32));
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn add_bits(a: __m256i, b: u32) -> __m256i = _mm256_add_epi32(a, _mm256_set1_epi32(b as i32));
        fn max(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
        fn shl(a: __m256i, bits: usize) -> __m256i = _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32));
        fn shr(a: __m256i, bits: usize) -> __m256i = _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32));
        fn sar(a: __m256i, bits: usize) -> __m256i = _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32));
        fn convert(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn reinterpret(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn widen_f16(a: __m256i) -> __m256 =
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a)));
    }

    methods! {
        unsafe fn load(at: *const f32) -> __m256 = _mm256_loadu_ps(at);
        unsafe fn store(at: *mut f32, x: __m256) = _mm256_storeu_ps(at, x);
    }

    #[inline(always)]
    fn lookup(self, table: [u8; 16], a: __m256i) -> __m256i {
        unsafe { _mm256_shuffle_epi8(self.twice(table), a) }
    }

    #[inline(always)]
    fn spread(self, a: __m256i, index: usize) -> __m256i {
        let firsts = self.twice([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
        unsafe { _mm256_shuffle_epi8(a, _mm256_add_epi8(firsts, _mm256_set1_epi8(index as i8))) }
    }

    /// The instruction negates where the bit is a byte's sign, so there `value` goes in negated.
    #[inline(always)]
    fn where_set(self, a: __m256i, bits: u32, value: u8) -> __m256i {
        let values = bits.to_le_bytes().map(|bit| if bit == 0x80 { value.wrapping_neg() } else { value });
        unsafe { _mm256_sign_epi8(self.splat_bits(u32::from_le_bytes(values)), self.and(a, bits)) }
    }

    /// With scalar loads, which are quicker than AMD's gather instruction.
    #[inline(always)]
    unsafe fn entries<const N: usize, const LEN: usize>(
        self,
        table: &Table<LEN>,
        words: &__m256i,
    ) -> [__m256i; N] {
        let mut all = [self.splat_bits(0); N];
        macro_rules! lanes {
            ($($lane:literal)*) => {$(unsafe {
                let word = std::ptr::from_ref(words).cast::<u32>().add($lane).read_volatile();
                for (field, all) in all.iter_mut().enumerate() {
                    let index = word >> (field * 32 / N) & ((1 << (32 / N)) - 1);
                    let entry = pinned(self.splat_bits(*table.entries.get_unchecked(index as usize)));
                    *all = if $lane == 0 { entry } else { pinned(_mm256_blend_epi32::<{ 1 << $lane }>(*all, entry)) };
                }
            })*};
        }
        lanes!(0 1 2 3 4 5 6 7);
        all
    }

    #[inline(always)]
    unsafe fn gather16(self, rows: &Lanes, at: usize) -> [__m256i; 4] {
        unsafe {
            let a = self.load_pair(rows.at(0, at), rows.at(4, at));
            let b = self.load_pair(rows.at(1, at), rows.at(5, at));
            let c = self.load_pair(rows.at(2, at), rows.at(6, at));
            let d = self.load_pair(rows.at(3, at), rows.at(7, at));
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn gather4(self, rows: &Lanes, at: usize) -> __m256i {
        unsafe {
            let word = |lane: usize| rows.at(lane, at).cast::<i32>().read_unaligned();
            _mm256_setr_epi32(word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7))
        }
    }

    #[inline(always)]
    unsafe fn gather_f16(self, rows: &Lanes, at: usize) -> __m256 {
        unsafe {
            let half = |lane: usize| rows.at(lane, at).cast::<i16>().read_unaligned();
            _mm256_cvtph_ps(_mm_setr_epi16(
                half(0),
                half(1),
                half(2),
                half(3),
                half(4),
                half(5),
                half(6),
                half(7),
            ))
        }
    }

    #[inline(always)]
    unsafe fn gather1(self, rows: &Lanes, at: usize) -> __m256i {
        unsafe {
            let byte = |lane: usize| i32::from(*rows.at(lane, at));
            _mm256_setr_epi32(byte(0), byte(1), byte(2), byte(3), byte(4), byte(5), byte(6), byte(7))
        }
    }

    #[inline(always)]
    fn round(self, x: &[f32; BLOCK], evens_first: bool) -> Summed {
        unsafe {
            let x: [__m256; 4] = bytemuck::cast(*x);
            let mut top = _mm256_setzero_si256();
            for x in x {
                top = self.max(top, self.and(_mm256_castps_si256(x), 0x7fff_ffff));
            }
            let top = _mm_max_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256::<1>(top));
            let top = _mm_max_epi32(top, _mm_shuffle_epi32::<0x4e>(top));
            let top = _mm_max_epi32(top, _mm_shuffle_epi32::<0xb1>(top));
            let (scale, inverse) = scale_and_inverse(_mm_cvtss_f32(_mm_castsi128_ps(top)));

            let mut words = [_mm256_setzero_si256(); 4];
            for (word, x) in words.iter_mut().zip(x) {
                *word = _mm256_cvtps_epi32(self.mul(x, self.splat(inverse)));
            }
            let [a, b, c, d] = words;
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let mut codes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            if evens_first {
                let sorted = self.twice([0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15]);
                codes = _mm256_shuffle_epi8(codes, sorted);
            }

            let sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
            let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0x4e>(sums));
            let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0xb1>(sums));
            let sums = [_mm256_extract_epi32::<0>(sums), _mm256_extract_epi32::<4>(sums)];
            Summed { codes: bytemuck::cast(codes), scale, sums: bytemuck::cast(sums) }
        }
    }

    #[inline(always)]
    fn correction(self, coding: Coding, sums: [i16; 2]) -> u32 {
        match coding {
            Coding::Signed { .. } => 0,
            Coding::Unsigned { largest, .. } if fitting(largest) < HALF => coding.wide_correction(0, sums),
            Coding::Unsigned { offset, .. } => {
                bytemuck::cast(sums.map(|sum| sum.wrapping_mul(-i16::from(offset))))
            }
        }
    }

    /// Products are summed in 16-bit halves of a lane for as long as the true sums fit. Sums of the
    /// offset bytes may wrap on the way, since the correction wraps them back. If no group's
    /// sum fits, the offset bytes' own sums must, and the correction is made in 32 bits.
    #[inline(always)]
    fn dots<const R: usize, const T: usize>(
        self,
        coding: Coding,
        codes: [&[__m256i]; R],
        x: [&[i8]; T],
        corrections: [u32; T],
    ) -> [[__m256i; R]; T] {
        let (signed, offset, largest) = match coding {
            Coding::Signed { largest } => (true, 0, largest),
            Coding::Unsigned { offset, largest } => (false, offset, largest),
        };
        let wide = fitting(largest) < HALF;
        let (quads, fitting) = (codes[0].len(), fitting(if wide { offset + largest } else { largest }));
        assert!(fitting >= if offset == 0 || wide { 1 } else { quads });
        let zero = self.splat_bits(0);
        let (mut totals, mut pairs) = ([[zero; R]; T], [[zero; R]; T]);
        if offset > 0 {
            for t in 0..T {
                let start = if wide { &mut totals[t] } else { &mut pairs[t] };
                *start = [self.splat_bits(corrections[t]); R];
            }
        }
        unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            for t in 0..if quad < quads { T } else { 0 } {
                let x = self.quad(x[t], quad);
                for r in 0..R {
                    let (codes, pairs, total) = (codes[r][quad], &mut pairs[t][r], &mut totals[t][r]);
                    unsafe {
                        let products = match signed {
                            true => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                            false => _mm256_maddubs_epi16(codes, x),
                        };
                        *pairs = _mm256_add_epi16(*pairs, products);
                        if (quad + 1).is_multiple_of(fitting) || quad + 1 == quads {
                            *total = pinned(_mm256_add_epi32(
                                *total,
                                _mm256_madd_epi16(*pairs, _mm256_set1_epi16(1)),
                            ));
                            *pairs = zero;
                        } else {
                            *pairs = pinned(*pairs);
                        }
                    }
                }
            }
        });
        totals
    }

    /// A vector for each row. One token's products then fold in fewer shuffles than its codes would need.
    #[inline(always)]
    unsafe fn loose32(self, rows: &Lanes, at: usize) -> [__m256i; 8] {
        let mut all = [self.splat_bits(0); 8];
        for (lane, row) in all.iter_mut().enumerate() {
            *row = unsafe { _mm256_loadu_si256(rows.at(lane, at).cast()) };
        }
        all
    }

    #[inline(always)]
    fn loose_dots(
        self,
        coding: Coding,
        width: usize,
        codes: &[__m256i; 8],
        x: &[i8; BLOCK],
        corrections: [u32; 2],
    ) -> [__m256i; 2] {
        let Coding::Unsigned { offset, largest } = coding else { unreachable!("loose codes are unsigned") };
        assert!(fitting(largest) >= 4 && (offset == 0 || width < BLOCK));
        unsafe {
            let (x, ones) = (bytemuck::cast(*x), _mm256_set1_epi16(1));
            let (upper, lower) = (self.fold_rows(&codes[..4], x), self.fold_rows(&codes[4..], x));
            let mut first = _mm256_permute2x128_si256::<0x20>(upper, lower);
            let mut second = _mm256_permute2x128_si256::<0x31>(upper, lower);
            if width == BLOCK && fitting(largest) >= 8 {
                return [_mm256_madd_epi16(_mm256_add_epi16(first, second), ones); 2];
            }
            if offset > 0 {
                first = _mm256_add_epi16(first, self.splat_bits(corrections[0]));
                second = _mm256_add_epi16(second, self.splat_bits(corrections[1]));
            }
            let (first, second) = (_mm256_madd_epi16(first, ones), _mm256_madd_epi16(second, ones));
            if width == BLOCK { [_mm256_add_epi32(first, second); 2] } else { [first, second] }
        }
    }
}

impl Floats for Avx2 {
    type Eight = __m256;

    methods! {
        fn settle8(x: __m256) -> __m256 = _mm256_castsi256_ps(pinned(_mm256_castps_si256(x)));
        fn splat8(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn mul8(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn fma8(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
    }

    methods! {
        unsafe fn store8(at: *mut f32, x: __m256) = _mm256_storeu_ps(at, x);
        unsafe fn load8_f32(at: *const u8) -> __m256 = _mm256_loadu_ps(at.cast());
        unsafe fn load8_f16(at: *const u8) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(at.cast()));
        unsafe fn load8_i8(at: *const u8) -> __m256 =
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast())));
        unsafe fn splat8_f16(at: *const u8) -> __m256 =
            _mm256_cvtph_ps(_mm_set1_epi16(at.cast::<i16>().read_unaligned()));
    }

    #[inline(always)]
    fn totals8(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }

    #[inline(always)]
    unsafe fn load8_bf16(self, at: *const u8) -> __m256 {
        // Read from memory each time, since a tile leaves no register for it.
        static UPPER_HALVES: __m256i = bytemuck::must_cast::<[[u8; 16]; 2], _>([
            [Z, Z, 0, 1, Z, Z, 2, 3, Z, Z, 4, 5, Z, Z, 6, 7],
            [Z, Z, 8, 9, Z, Z, 10, 11, Z, Z, 12, 13, Z, Z, 14, 15],
        ]);
        unsafe {
            let both = _mm256_broadcastsi128_si256(_mm_loadu_si128(at.cast()));
            self.reinterpret(_mm256_shuffle_epi8(both, std::ptr::read_volatile(&UPPER_HALVES)))
        }
    }

    /// E4M3's exponent and mantissa fit an f16, whose bias is larger by 8. The shift leaves the sign in
    /// the f16's highest exponent bit too, which must be set only if NaN's seven ones carry into it.
    #[inline(always)]
    unsafe fn load16_e4m3(self, at: *const u8) -> [u16; 16] {
        unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast())));
            let wrong = self.and(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), 0x4000_4000);
            bytemuck::cast(self.xor(shifted, wrong))
        }
    }
}
