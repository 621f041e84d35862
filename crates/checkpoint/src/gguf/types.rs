//! The ids, names and block sizes of tensor types, as ggml (MIT licence) defines them in `ggml.h` and
//! `ggml-common.h`.

use forebay_format::Format;

pub(super) struct Type {
    pub name: &'static str,
    /// The weights and the bytes in a block.
    pub unit: (usize, usize),
    pub format: Option<Format>,
}

pub(super) fn lookup(id: u32) -> Option<Type> {
    let decoded = |format: Format| Type { name: format.name(), unit: format.unit(), format: Some(format) };
    let named = |name, weights, bytes| Type { name, unit: (weights, bytes), format: None };
    Some(match id {
        0 => decoded(Format::F32),
        1 => decoded(Format::F16),
        2 => named("Q4_0", 32, 18),
        3 => named("Q4_1", 32, 20),
        6 => decoded(Format::Q5_0),
        7 => named("Q5_1", 32, 24),
        8 => decoded(Format::Q8_0),
        9 => named("Q8_1", 32, 36),
        10 => named("Q2_K", 256, 84),
        11 => named("Q3_K", 256, 110),
        12 => decoded(Format::Q4K),
        13 => decoded(Format::Q5K),
        14 => decoded(Format::Q6K),
        15 => named("Q8_K", 256, 292),
        16 => named("IQ2_XXS", 256, 66),
        17 => named("IQ2_XS", 256, 74),
        18 => named("IQ3_XXS", 256, 98),
        19 => named("IQ1_S", 256, 50),
        20 => named("IQ4_NL", 32, 18),
        21 => named("IQ3_S", 256, 110),
        22 => named("IQ2_S", 256, 82),
        23 => named("IQ4_XS", 256, 136),
        24 => named("I8", 1, 1),
        25 => named("I16", 1, 2),
        26 => decoded(Format::I32),
        27 => decoded(Format::I64),
        28 => named("F64", 1, 8),
        29 => named("IQ1_M", 256, 56),
        30 => decoded(Format::Bf16),
        31 => named("Q4_0_4_4", 32, 18),
        32 => named("Q4_0_4_8", 32, 18),
        33 => named("Q4_0_8_8", 32, 18),
        34 => named("TQ1_0", 256, 54),
        35 => named("TQ2_0", 256, 66),
        36 => named("IQ4_NL_4_4", 32, 18),
        37 => named("IQ4_NL_4_8", 32, 18),
        38 => named("IQ4_NL_8_8", 32, 18),
        39 => decoded(Format::Mxfp4),
        40 => named("NVFP4", 64, 36),
        41 => named("Q1_0", 128, 18),
        42 => named("Q2_0", 64, 18),
        43 => named("F8_E4M3", 1, 1),
        _ => return None,
    })
}
