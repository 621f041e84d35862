//! Tables that [`Simd::entries`](super::Simd::entries) looks up.

/// Words whose two halves have room for each other's bits, so that they can also be held in 16.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX-512 reads folded entries"))]
pub struct Table<const LEN: usize> {
    pub entries: [u32; LEN],
    /// Each entry's lower half, with its upper half shifted left by `shift`.
    pub folded: [u16; LEN],
    pub shift: u32,
    /// The bits that any entry has.
    pub bits: u32,
}

impl<const LEN: usize> Table<LEN> {
    /// Fails to compile, in a constant, if the entries do not fold.
    pub const fn new(entries: [u32; LEN]) -> Self {
        let (mut bits, mut index) = (0, 0);
        while index < LEN {
            bits |= entries[index];
            index += 1;
        }
        let mut shift = 0;
        while (bits >> 16 << shift) & bits != 0 {
            shift += 1;
        }
        assert!(bits >> 16 << shift <= 0xffff);
        let mut folded = [0; LEN];
        while index > 0 {
            index -= 1;
            folded[index] = (entries[index] | entries[index] >> 16 << shift) as u16;
        }
        Self { entries, folded, shift, bits }
    }
}
