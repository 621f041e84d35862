//! Large allocations.

use std::ops::{Deref, DerefMut};

use memmap2::{MmapOptions, MmapRaw};

use crate::Error;

/// Zeroed, page-aligned memory that becomes resident when touched and is returned when dropped.
///
/// The allocator would promise none of this, and both direct reads and the plan need it.
pub struct Pages(MmapRaw);

impl Pages {
    /// Reserves `bytes` without touching them.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        let map =
            MmapOptions::new().len(bytes).map_anon().map_err(|cause| Error::Allocation { bytes, cause })?;
        // Only a hint: a kernel without huge pages refuses it, and small pages work too.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    /// The first byte and the length, without borrowing the contents.
    pub(crate) fn raw(&self) -> (*mut u8, usize) {
        (self.0.as_mut_ptr(), self.0.len())
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is private and initialised. `Part`, the one writer through `raw`,
        // exists only while no one else can reach these pages.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }
}
