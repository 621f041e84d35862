//! The tables that codes index.
//!
//! All but [`FP4_DOUBLED`] are constants of the GGUF formats, which ggml defines in `ggml-common.h`
//! (MIT licence, copyright 2023-2026 The ggml authors). `scripts/format_vectors.py` packs the grids from
//! the `gguf` Python package: an entry is a little-endian u16 that holds a level's number for each weight,
//! the first in the lowest bits. In an expanded entry, little-endian byte `i` is weight `i` as an `i8`.

/// Twice the value of each E2M1 code, which makes them all integers.
pub const FP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The value of each nibble in IQ4_NL and IQ4_XS.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

const IQ2_LEVELS: [i8; 3] = [8, 25, 43];

/// Eight weights of IQ1_S or IQ1_M, times 8 so that their shift of an eighth is an integer: -8, 0 or 8.
pub static IQ1_GRID: [u64; 2048] = eights(include_bytes!("codebooks/IQ1_S.bin"), [-8, 0, 8]);
/// Eight magnitudes: 8, 25 or 43.
pub static IQ2_XXS_GRID: [u64; 256] = eights(include_bytes!("codebooks/IQ2_XXS.bin"), IQ2_LEVELS);
/// Eight magnitudes: 8, 25 or 43.
pub static IQ2_XS_GRID: [u64; 512] = eights(include_bytes!("codebooks/IQ2_XS.bin"), IQ2_LEVELS);
/// Eight magnitudes: 8, 25 or 43.
pub static IQ2_S_GRID: [u64; 1024] = eights(include_bytes!("codebooks/IQ2_S.bin"), IQ2_LEVELS);
/// Four magnitudes, from 4 to 62.
pub static IQ3_XXS_GRID: [u32; 256] =
    fours(include_bytes!("codebooks/IQ3_XXS.bin"), [4, 12, 20, 28, 36, 44, 52, 62]);
/// Four magnitudes, from 1 to 15.
pub static IQ3_S_GRID: [u32; 512] = fours(include_bytes!("codebooks/IQ3_S.bin"), [1, 3, 5, 7, 9, 11, 13, 15]);

const fn eights<const N: usize>(packed: &[u8], levels: [i8; 3]) -> [u64; N] {
    let (mut grid, mut index) = ([0; N], 0);
    while index < N {
        grid[index] = u64::from_le_bytes(entry(packed, index, &levels));
        index += 1;
    }
    grid
}

const fn fours<const N: usize>(packed: &[u8], levels: [i8; 8]) -> [u32; N] {
    let (mut grid, mut index) = ([0; N], 0);
    while index < N {
        grid[index] = u32::from_le_bytes(entry(packed, index, &levels));
        index += 1;
    }
    grid
}

const fn entry<const WEIGHTS: usize>(packed: &[u8], index: usize, levels: &[i8]) -> [u8; WEIGHTS] {
    let (word, bits) =
        (u16::from_le_bytes([packed[index * 2], packed[index * 2 + 1]]) as usize, 16 / WEIGHTS);
    let (mut weights, mut i) = ([0; WEIGHTS], 0);
    while i < WEIGHTS {
        weights[i] = levels[(word >> (i * bits)) % (1 << bits)] as u8;
        i += 1;
    }
    weights
}
