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
        2 => decoded(Format::Q4_0),
        3 => decoded(Format::Q4_1),
        6 => decoded(Format::Q5_0),
        7 => decoded(Format::Q5_1),
        8 => decoded(Format::Q8_0),
        9 => named("Q8_1", 32, 36),
        10 => decoded(Format::Q2K),
        11 => decoded(Format::Q3K),
        12 => decoded(Format::Q4K),
        13 => decoded(Format::Q5K),
        14 => decoded(Format::Q6K),
        15 => named("Q8_K", 256, 292),
        16 => decoded(Format::Iq2Xxs),
        17 => decoded(Format::Iq2Xs),
        18 => decoded(Format::Iq3Xxs),
        19 => decoded(Format::Iq1S),
        20 => decoded(Format::Iq4Nl),
        21 => decoded(Format::Iq3S),
        22 => decoded(Format::Iq2S),
        23 => decoded(Format::Iq4Xs),
        24 => named("I8", 1, 1),
        25 => named("I16", 1, 2),
        26 => decoded(Format::I32),
        27 => decoded(Format::I64),
        28 => named("F64", 1, 8),
        29 => decoded(Format::Iq1M),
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
