//! The shaders, and the constants that specialise them.

use forebay_format::{
    Format, IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID, IQ4_LEVELS,
};

macro_rules! shaders {
    ($($name:ident = $file:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Shader {
            $($name),*
        }

        impl Shader {
            pub fn code(self) -> Vec<u32> {
                let bytes: &[u8] = match self {
                    $(Self::$name => include_bytes!(concat!("../spirv/", $file, ".spv"))),*
                };
                bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
            }
        }
    };
}

shaders! {
    Rows = "rows",
    Known = "known",
    Few = "few",
    Many = "many",
    Cooperative = "cooperative",
    Activate = "activate",
    Group = "group",
    Attend = "attend",
    Merge = "merge",
    Score = "score",
    Choose = "choose",
    Delta = "delta",
    Inspect = "inspect",
}

/// The threads in a workgroup, for all shaders but those of light ops and of cooperative matrices.
pub const THREADS: usize = 256;

/// What a pipeline is made from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub shader: Shader,
    pub threads: u32,
    /// The shader's own specialisation constants, from id 3 on.
    pub constants: Vec<u32>,
}

impl Shader {
    pub fn with(self, constants: &[usize]) -> Kernel {
        Kernel {
            shader: self,
            threads: THREADS as u32,
            constants: constants.iter().map(|&it| it as u32).collect(),
        }
    }
}

/// What `shaders/formats.glsl` calls a format.
fn format_number(format: Format) -> usize {
    use Format::*;
    match format {
        F32 => 0,
        F16 => 1,
        Bf16 => 2,
        Fp8(_) | Fp8Whole(_) => 3,
        Fp4 => 4,
        Nvfp4 => 5,
        Mxfp4 => 6,
        Q8_0 => 7,
        Q5_0 => 8,
        Q4K => 9,
        Q5K => 10,
        Q6K => 11,
        Q4_0 => 12,
        Q4_1 => 13,
        Q5_1 => 14,
        Iq4Nl => 15,
        Q2K => 16,
        Q3K => 17,
        Iq4Xs => 18,
        Iq1S => 19,
        Iq1M => 20,
        Iq2Xxs => 21,
        Iq2Xs => 22,
        Iq2S => 23,
        Iq3Xxs => 24,
        Iq3S => 25,
        I32 | I64 => unreachable!("the builder checks that weights are numbers"),
    }
}

/// The first constants of a product: those that describe its format.
pub fn format_constants(format: Format) -> [usize; 5] {
    let ((weights, bytes), grouping) = (format.unit(), format.grouping());
    let [halves, minimum] = grouping.map_or([false; 2], |it| [it.width == 16, it.minimum]);
    [format_number(format), weights, bytes, halves.into(), minimum.into()]
}

/// The tables that codes index, in the order of `shaders/formats.glsl`.
pub fn codebooks() -> Vec<u8> {
    let eights = [&IQ1_GRID[..], &IQ2_XXS_GRID, &IQ2_XS_GRID, &IQ2_S_GRID].concat();
    let fours = [&IQ3_XXS_GRID[..], &IQ3_S_GRID].concat();
    [bytemuck::cast_slice::<_, u8>(&IQ4_LEVELS), bytemuck::cast_slice(&eights), bytemuck::cast_slice(&fours)]
        .concat()
}
