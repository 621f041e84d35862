//! What the vector kernels need of an instruction set. Kernels and block decoders are written once
//! against [`Simd`].

/// Implements methods that are one intrinsic expression.
macro_rules! methods {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($arg: $type),*) $(-> $result)? {
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod table;

use forebay_format::BLOCK;
pub use table::Table;

/// No instruction set has more lanes.
pub const MOST_LANES: usize = 16;

/// The kernels that a [`Cpu`](crate::Cpu) uses. All give the same bits.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// The scalar reference itself.
    Scalar,
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    /// AVX-512 with VNNI.
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    /// NEON with dot products.
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// All that this processor supports, slowest first.
    pub fn supported() -> Vec<Self> {
        let mut all = vec![Self::Scalar];
        #[cfg(target_arch = "x86_64")]
        all.extend(avx2::Avx2::detect().map(Self::Avx2));
        #[cfg(target_arch = "x86_64")]
        all.extend(avx512::Avx512::detect().map(Self::Avx512));
        #[cfg(target_arch = "aarch64")]
        all.extend(neon::Neon::detect().map(Self::Neon));
        all
    }

    /// The fastest that this processor supports.
    pub fn best() -> Self {
        Self::supported().pop().unwrap_or(Self::Scalar)
    }

    /// The name that users know.
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "NEON",
        }
    }
}

/// Evaluates `vector` with `simd` bound to the instruction set, or else `scalar`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $vector:expr, $scalar:expr) => {
        match $isa {
            $crate::simd::Isa::Scalar => $scalar,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $vector,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $vector,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $vector,
        }
    };
}
pub(crate) use with_simd;

/// Evaluates an expression in a function of its own, compiled for the instruction set of `simd`.
macro_rules! compiled_for {
    ($simd:expr, $body:expr) => {
        $crate::simd::Features::enable(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use compiled_for;

/// `len` entries of a buffer that only grows, from the start of a cache line. A load that crosses two
/// lines counts twice.
#[inline(always)]
pub fn aligned_room(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    let room = crate::float_room(buffer, len + MOST_LANES);
    let skip = room.as_ptr().align_offset(MOST_LANES * size_of::<f32>()).min(MOST_LANES);
    &mut room[skip..][..len]
}

/// A row of bytes for each lane.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub first: *const u8,
    pub stride: usize,
}

impl Lanes {
    #[inline(always)]
    pub fn at(&self, lane: usize, byte: usize) -> *const u8 {
        self.first.wrapping_add(byte).wrapping_add(lane * self.stride)
    }
}

/// How the bytes that a decoder hands to [`Simd::dots`] stand for a format's codes.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX2 sums in 16 bits"))]
pub enum Coding {
    /// Two's complement, and no code's magnitude is over `largest`.
    Signed { largest: u8 },
    /// A byte is the code plus `offset`, and no code's magnitude is over `largest`.
    Unsigned { offset: u8, largest: u8 },
}

impl Coding {
    /// A [`Simd::correction`] for dot products in 32 bits, given the offset of two's complement.
    #[inline(always)]
    fn wide_correction(self, signed_offset: i32, sums: [i16; 2]) -> u32 {
        let offset = if let Self::Unsigned { offset, .. } = self { offset.into() } else { signed_offset };
        (-offset * i32::from(sums[0] + sums[1])) as u32
    }
}

/// A block of rounded activations, with the sums that corrections are made from.
pub struct Summed {
    pub codes: [i8; BLOCK],
    pub scale: f32,
    /// For each half, two parts of the sum of its codes, as this instruction set's corrections need.
    pub sums: [[i16; 2]; 2],
}

/// An instruction set. Holding a value proves that the processor supports it.
///
/// The methods of [`Simd`] and [`Floats`] are fast only when inlined into [`Features::enable`]. Those
/// that take pointers need the bytes that they name to be readable or writable, at any alignment.
pub trait Features: Copy + Sync {
    /// Runs `body`, compiled with these instructions where it is inlined.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    /// Asks for a cache line. Any address will do.
    fn prefetch(self, at: *const u8);
}

/// Vectors whose lanes hold different results.
#[allow(clippy::missing_safety_doc)]
pub trait Simd: Features {
    /// The 32-bit lanes of a vector.
    const LANES: usize;
    /// A vector of integers, or of four bytes in each lane.
    type I: Copy;
    /// A vector of f32.
    type F: Copy;
    type Floats: Floats;

    fn floats(self) -> Self::Floats;

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    unsafe fn load(self, at: *const f32) -> Self::F;
    unsafe fn store(self, at: *mut f32, x: Self::F);

    /// Eight floats from each place. Only vectors of 16 have it.
    unsafe fn load_halves(self, _low: *const f32, _high: *const f32) -> Self::F {
        unreachable!("{} lanes are not two eights", Self::LANES)
    }
    /// The same eight in both halves.
    unsafe fn load_twice(self, at: *const f32) -> Self::F {
        // SAFETY: the caller vouches for the floats.
        unsafe { self.load_halves(at, at) }
    }

    fn splat_bits(self, x: u32) -> Self::I;
    fn and(self, a: Self::I, mask: u32) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    /// A wrapping sum.
    fn add_bits(self, a: Self::I, b: u32) -> Self::I;
    fn max(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    /// A shift right that keeps the sign.
    fn sar(self, a: Self::I, bits: usize) -> Self::I;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn lookup(self, table: [u8; 16], a: Self::I) -> Self::I;
    /// Spreads byte `index` of each lane to all four of its bytes.
    fn spread(self, a: Self::I, index: usize) -> Self::I;
    /// Makes each byte `value` if it has the one bit that is set in that byte of `bits`, or else 0.
    fn where_set(self, a: Self::I, bits: u32, value: u8) -> Self::I;
    /// The entries of a table that the `N` equal fields of each lane name. They must lie in the table.
    unsafe fn entries<const N: usize, const LEN: usize>(
        self,
        table: &Table<LEN>,
        words: &Self::I,
    ) -> [Self::I; N];
    /// The value of each signed lane.
    fn convert(self, a: Self::I) -> Self::F;
    /// The same bits.
    fn reinterpret(self, a: Self::I) -> Self::F;
    /// The f16 in each lane, whose upper half is zero.
    fn widen_f16(self, a: Self::I) -> Self::F;

    /// 16 bytes of each lane's row: vector `i` holds bytes `4 * i..4 * i + 4`.
    unsafe fn gather16(self, rows: &Lanes, at: usize) -> [Self::I; 4];
    /// Four bytes of each lane's row.
    unsafe fn gather4(self, rows: &Lanes, at: usize) -> Self::I;
    /// One byte of each lane's row.
    unsafe fn gather1(self, rows: &Lanes, at: usize) -> Self::I;

    /// Rounds activations as the reference does. `evens_first` puts each half's even codes first.
    fn round(self, x: &[f32; BLOCK], evens_first: bool) -> Summed;
    /// What [`Simd::dots`] needs to undo a coding, from a group's two [`Summed::sums`].
    fn correction(self, coding: Coding, sums: [i16; 2]) -> u32;
    /// For each lane of `R` tiles and each of `T` tokens, the exact dot product of a group's codes
    /// with its activations: four of them for each vector of codes.
    fn dots<const R: usize, const T: usize>(
        self,
        coding: Coding,
        codes: [&[Self::I]; R],
        x: [&[i8]; T],
        corrections: [u32; T],
    ) -> [[Self::I; R]; T];

    /// 32 bytes of each lane's row: vector `i` holds bytes `4 * i..4 * i + 4`.
    #[inline(always)]
    unsafe fn gather32(self, rows: &Lanes, at: usize) -> [Self::I; 8] {
        // SAFETY: the caller vouches for the bytes.
        let ([a, b, c, d], [e, f, g, h]) = unsafe { (self.gather16(rows, at), self.gather16(rows, at + 16)) };
        [a, b, c, d, e, f, g, h]
    }

    /// One f16 of each lane's row. Four bytes are readable there.
    #[inline(always)]
    unsafe fn gather_f16(self, rows: &Lanes, at: usize) -> Self::F {
        // SAFETY: the caller vouches for the bytes.
        self.widen_f16(self.and(unsafe { self.gather4(rows, at) }, 0xffff))
    }

    /// The same bytes in whichever order [`Simd::loose_dots`] takes them, for a decoder that treats
    /// all bytes alike.
    #[inline(always)]
    unsafe fn loose32(self, rows: &Lanes, at: usize) -> [Self::I; 8] {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.gather32(rows, at) }
    }

    /// [`Simd::dots`] of one tile and token, for each group of `width` in a block of unsigned codes.
    #[inline(always)]
    fn loose_dots(
        self,
        coding: Coding,
        width: usize,
        codes: &[Self::I; 8],
        x: &[i8; BLOCK],
        corrections: [u32; 2],
    ) -> [Self::I; 2] {
        let [[first]] = self.dots(coding, [&codes[..width / 4]], [x], [corrections[0]]);
        match width {
            BLOCK => [first; 2],
            _ => [first, self.dots(coding, [&codes[4..]], [&x[16..]], [corrections[1]])[0][0]],
        }
    }
}

/// Vectors that hold the eight partial sums of one float dot product.
#[allow(clippy::missing_safety_doc)]
pub trait Floats: Features {
    type Eight: Copy;

    fn splat8(self, x: f32) -> Self::Eight;
    fn mul8(self, a: Self::Eight, b: Self::Eight) -> Self::Eight;
    fn fma8(self, a: Self::Eight, b: Self::Eight, c: Self::Eight) -> Self::Eight;
    /// The same value. The compiler moves no load above this, so a tile that fills the registers is not spilled.
    fn settle8(self, x: Self::Eight) -> Self::Eight;
    /// The totals of four sets of partial sums, in the reference's order.
    fn totals8(self, sums: [Self::Eight; 4]) -> [f32; 4];
    unsafe fn store8(self, at: *mut f32, x: Self::Eight);
    unsafe fn load8_f32(self, at: *const u8) -> Self::Eight;
    unsafe fn load8_f16(self, at: *const u8) -> Self::Eight;
    unsafe fn load8_bf16(self, at: *const u8) -> Self::Eight;
    unsafe fn load8_i8(self, at: *const u8) -> Self::Eight;
    /// One f16, eight times.
    unsafe fn splat8_f16(self, at: *const u8) -> Self::Eight;
    /// 16 E4M3 values, divided by 256, as f16.
    unsafe fn load16_e4m3(self, at: *const u8) -> [u16; 16];
}

#[cfg(test)]
mod tests {
    /// Without this, the comparisons of kernels would pass on the scalar path alone.
    #[test]
    fn a_processor_with_vectors_gets_their_kernels() {
        #[cfg(target_arch = "x86_64")]
        let vectors = is_x86_feature_detected!("avx2");
        #[cfg(target_arch = "aarch64")]
        let vectors = std::arch::is_aarch64_feature_detected!("dotprod");
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vectors = false;
        assert_eq!(super::Isa::best().name() != "scalar", vectors);
    }
}
