//! What the vector kernels need of an instruction set. Kernels and block decoders are written once
//! against [`Simd`].

#[cfg(target_arch = "x86_64")]
mod avx2;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
use forebay_format::BLOCK;

/// No instruction set has more lanes.
pub const MOST_LANES: usize = 16;

/// The kernels that a [`Cpu`](crate::Cpu) uses. All give the same bits.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// The scalar reference itself.
    Scalar,
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
}

impl Isa {
    /// All that this processor supports, slowest first.
    pub fn supported() -> Vec<Self> {
        let mut all = vec![Self::Scalar];
        #[cfg(target_arch = "x86_64")]
        all.extend(Avx2::detect().map(Self::Avx2));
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
        }
    };
}
pub(crate) use with_simd;

/// Evaluates an expression in a function of its own, compiled for the instruction set of `simd`.
macro_rules! compiled_for {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enable(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use compiled_for;

/// The first byte of a row for each lane.
pub type Lanes = [*const u8; MOST_LANES];

/// How the bytes that a decoder hands to [`Simd::dot`] stand for a format's codes.
#[derive(Clone, Copy)]
pub enum Coding {
    /// Two's complement, and no code's magnitude is over `largest`.
    Signed { largest: u8 },
    /// A byte is the code plus `offset`, and no code's magnitude is over `largest`.
    Unsigned { offset: u8, largest: u8 },
}

/// A block of rounded activations, with the sums that corrections are made from.
pub struct Summed {
    pub codes: [i8; BLOCK],
    pub scale: f32,
    /// For each half: the sum of codes 0 and 1 of every four, and that of codes 2 and 3.
    pub sums: [[i16; 2]; 2],
}

/// An instruction set. Holding a value proves that the processor supports it.
///
/// Methods are fast only when inlined into [`Simd::enable`]. Those that take pointers need the bytes
/// that they name to be readable or writable, at any alignment.
#[allow(clippy::missing_safety_doc)]
pub trait Simd: Copy + Sync {
    /// The 32-bit lanes of a vector.
    const LANES: usize;
    /// A vector of integers, or of four bytes in each lane.
    type I: Copy;
    /// A vector of f32.
    type F: Copy;
    /// The eight partial sums of a float dot product, whatever the vector's width.
    type Eight: Copy;

    /// Runs `body`, compiled with these instructions where it is inlined.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    /// Asks for a cache line. Any address will do.
    fn prefetch(self, at: *const u8);

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    unsafe fn load(self, at: *const f32) -> Self::F;
    unsafe fn store(self, at: *mut f32, x: Self::F);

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
    /// Each lane's entry of a table, with its index taken modulo `N`, a power of two.
    fn entries<const N: usize>(self, table: &[u32; N], indices: Self::I) -> Self::I;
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
    /// What [`Simd::dot`] needs to undo a coding, from a group's two [`Summed::sums`].
    fn correction(self, coding: Coding, sums: [i16; 2]) -> u32;
    /// For each lane, the exact dot product of its codes with the same activations: four of them
    /// for each vector.
    fn dot(self, coding: Coding, codes: &[Self::I], x: &[i8], correction: u32) -> Self::I;

    fn splat8(self, x: f32) -> Self::Eight;
    fn mul8(self, a: Self::Eight, b: Self::Eight) -> Self::Eight;
    fn fma8(self, a: Self::Eight, b: Self::Eight, c: Self::Eight) -> Self::Eight;
    /// The totals of four sets of partial sums, in the reference's order.
    fn totals8(self, sums: [Self::Eight; 4]) -> [f32; 4];
    unsafe fn store8(self, at: *mut f32, x: Self::Eight);
    unsafe fn load8_f32(self, at: *const u8) -> Self::Eight;
    unsafe fn load8_f16(self, at: *const u8) -> Self::Eight;
    unsafe fn load8_bf16(self, at: *const u8) -> Self::Eight;
    /// Eight E4M3 values, divided by 256.
    unsafe fn load8_e4m3(self, at: *const u8) -> Self::Eight;
}
