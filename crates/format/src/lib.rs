//! Internal to Forebay: weight formats and their scalar decoders.
//!
//! A [`Format`] gives the geometry of a matrix's bytes, a [`Matrix`] says where they lie in a
//! checkpoint, and a [`View`] reads them once they are in memory.

mod blocks;
mod floats;
mod matrix;
mod view;

pub use blocks::codebooks::{
    FP4_DOUBLED, IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID, IQ4_LEVELS,
};
pub use blocks::{BLOCK, Block};
pub use floats::{e4m3, e8m0};
pub use matrix::{Extent, GeometryError, Matrix};
pub use view::View;

/// How the values of a matrix are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// Integers, for tables of ids.
    I32,
    /// Integers, for tables of ids and hash constants.
    I64,
    /// E4M3 bytes, times one scale for each 128 x 128 tile from a separate plane.
    Fp8(Scale),
    /// E4M3 bytes, times one factor for the whole tensor.
    Fp8Whole(Scale),
    /// E2M1 nibbles in sequence, times one E8M0 scale for each 32 from a separate plane.
    Fp4,
    /// E2M1 nibbles in sequence, times one E4M3 scale for each 16 from a separate plane, times one F32
    /// factor for the whole tensor.
    Nvfp4,
    /// GGUF: E2M1 nibbles with an E8M0 scale, in blocks of 32.
    Mxfp4,
    /// GGUF: 8-bit codes in blocks of 32.
    Q8_0,
    /// GGUF: 5-bit codes in blocks of 32.
    Q5_0,
    /// GGUF: 4-bit codes in blocks of 256, with a scale and a minimum for each 32.
    Q4K,
    /// GGUF: 5-bit codes in blocks of 256, with a scale and a minimum for each 32.
    Q5K,
    /// GGUF: 6-bit codes in blocks of 256, with a scale for each 16.
    Q6K,
    /// GGUF: 4-bit codes in blocks of 32.
    Q4_0,
    /// GGUF: 4-bit codes in blocks of 32, with a minimum.
    Q4_1,
    /// GGUF: 5-bit codes in blocks of 32, with a minimum.
    Q5_1,
    /// GGUF: 16 uneven levels, in blocks of 32.
    Iq4Nl,
    /// GGUF: 2-bit codes in blocks of 256, with a scale and a minimum for each 16.
    Q2K,
    /// GGUF: 3-bit codes in blocks of 256, with a scale for each 16.
    Q3K,
    /// GGUF: 16 uneven levels in blocks of 256, with a scale for each 32.
    Iq4Xs,
    /// GGUF: runs of 8 from a grid of 2,048, with a scale and a shift for each 32.
    Iq1S,
    /// GGUF: runs of 8 from a grid of 2,048, each with a shift, and a scale for each 16.
    Iq1M,
    /// GGUF: signed runs of 8 from a grid of 256, with a scale for each 32.
    Iq2Xxs,
    /// GGUF: signed runs of 8 from a grid of 512, with a scale for each 16.
    Iq2Xs,
    /// GGUF: signed runs of 8 from a grid of 1,024, with a scale for each 16.
    Iq2S,
    /// GGUF: signed runs of 4 from a grid of 256, with a scale for each 32.
    Iq3Xxs,
    /// GGUF: signed runs of 4 from a grid of 512, with a scale for each 32.
    Iq3S,
}

/// The type of the entries in a scale plane, or of a whole tensor's factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scale {
    /// IEEE single precision.
    F32,
    /// The upper half of an f32.
    Bf16,
    /// A power of two in one byte.
    E8m0,
    /// An 8-bit float.
    E4m3,
}

/// The grid of a scale plane. Tiles at the lower and right edges may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScalePlane {
    /// The type of an entry.
    pub scale: Scale,
    /// Matrix rows that share a scale.
    pub tile_rows: usize,
    /// Matrix columns that share a scale.
    pub tile_cols: usize,
}

/// How an integer format's terms are formed: a weight is `code * scale - minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// Weights that share a scale: 16 or 32.
    pub width: usize,
    /// Whether groups have a minimum.
    pub minimum: bool,
}

impl Scale {
    /// The size of one entry.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::E8m0 | Self::E4m3 => 1,
        }
    }
}

impl ScalePlane {
    /// The size of the scales that one row of `cols` weights uses.
    #[inline(always)]
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.tile_cols) * self.scale.bytes()
    }
}

impl Format {
    /// Every format of weights: all but the tables of integers.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Fp8(Scale::F32),
        Self::Fp8(Scale::Bf16),
        Self::Fp8(Scale::E8m0),
        Self::Fp8Whole(Scale::F32),
        Self::Fp8Whole(Scale::Bf16),
        Self::Fp8Whole(Scale::E8m0),
        Self::Fp4,
        Self::Nvfp4,
        Self::Mxfp4,
        Self::Q8_0,
        Self::Q5_0,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_1,
        Self::Iq4Nl,
        Self::Q2K,
        Self::Q3K,
        Self::Iq4Xs,
        Self::Iq1S,
        Self::Iq1M,
        Self::Iq2Xxs,
        Self::Iq2Xs,
        Self::Iq2S,
        Self::Iq3Xxs,
        Self::Iq3S,
    ];

    /// The name that users know.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::I32 => "I32",
            Self::I64 => "I64",
            Self::Fp8(_) | Self::Fp8Whole(_) => "FP8",
            Self::Fp4 => "FP4",
            Self::Nvfp4 => "NVFP4",
            Self::Mxfp4 => "MXFP4",
            Self::Q8_0 => "Q8_0",
            Self::Q5_0 => "Q5_0",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
            Self::Q4_0 => "Q4_0",
            Self::Q4_1 => "Q4_1",
            Self::Q5_1 => "Q5_1",
            Self::Iq4Nl => "IQ4_NL",
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Iq4Xs => "IQ4_XS",
            Self::Iq1S => "IQ1_S",
            Self::Iq1M => "IQ1_M",
            Self::Iq2Xxs => "IQ2_XXS",
            Self::Iq2Xs => "IQ2_XS",
            Self::Iq2S => "IQ2_S",
            Self::Iq3Xxs => "IQ3_XXS",
            Self::Iq3S => "IQ3_S",
        }
    }

    /// The weights and the bytes in the smallest whole unit of a row.
    #[inline(always)]
    pub const fn unit(self) -> (usize, usize) {
        match self {
            Self::F32 | Self::I32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::I64 => (1, 8),
            Self::Fp8(_) | Self::Fp8Whole(_) => (1, 1),
            Self::Fp4 | Self::Nvfp4 => (32, 16),
            Self::Mxfp4 => (32, 17),
            Self::Q8_0 => (32, 34),
            Self::Q5_0 => (32, 22),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_1 => (32, 24),
            Self::Iq4Nl => (32, 18),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Xs => (256, 136),
            Self::Iq1S => (256, 50),
            Self::Iq1M => (256, 56),
            Self::Iq2Xxs => (256, 66),
            Self::Iq2Xs => (256, 74),
            Self::Iq2S => (256, 82),
            Self::Iq3Xxs => (256, 98),
            Self::Iq3S => (256, 110),
        }
    }

    /// The size of a row of `cols` weights, less any scale plane.
    #[inline(always)]
    pub const fn row_bytes(self, cols: usize) -> usize {
        let (weights, bytes) = self.unit();
        cols / weights * bytes
    }

    /// The grid of the scales, if they lie apart from the data.
    #[inline(always)]
    pub const fn scale_plane(self) -> Option<ScalePlane> {
        let (scale, tile_rows, tile_cols) = match self {
            Self::Fp8(scale) => (scale, 128, 128),
            Self::Fp4 => (Scale::E8m0, 1, 32),
            Self::Nvfp4 => (Scale::E4m3, 1, 16),
            _ => return None,
        };
        Some(ScalePlane { scale, tile_rows, tile_cols })
    }

    /// The type of the factor that multiplies the whole tensor, if there is one. It lies apart too.
    pub const fn factor(self) -> Option<Scale> {
        match self {
            Self::Fp8Whole(scale) => Some(scale),
            Self::Nvfp4 => Some(Scale::F32),
            _ => None,
        }
    }

    /// The grouping, if weights are small integers times a scale and so allow integer dot products.
    #[inline(always)]
    pub const fn grouping(self) -> Option<Grouping> {
        let (width, minimum) = match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::I32 | Self::I64 => return None,
            Self::Fp8(_) | Self::Fp8Whole(_) => return None,
            Self::Fp4 | Self::Mxfp4 | Self::Q8_0 | Self::Q5_0 | Self::Q4_0 | Self::Iq4Nl => (32, false),
            Self::Iq4Xs | Self::Iq1S | Self::Iq2Xxs | Self::Iq3Xxs | Self::Iq3S => (32, false),
            Self::Q4K | Self::Q5K | Self::Q4_1 | Self::Q5_1 => (32, true),
            Self::Nvfp4 | Self::Q6K | Self::Q3K | Self::Iq1M | Self::Iq2Xs | Self::Iq2S => (16, false),
            Self::Q2K => (16, true),
        };
        Some(Grouping { width, minimum })
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
