//! macOS.

use sysinfo::System;

use crate::Memory;

pub(crate) fn memory() -> Memory {
    match System::new() {
        Ok(mut system) => {
            system.refresh_memory();
            // `available_memory` would count the pages that other programs are using.
            let total = system.total_memory();
            Memory { total, available: total.saturating_sub(system.used_memory()) }
        }
        Err(error) => {
            log::warn!("cannot tell how much memory is free: {error}");
            Memory { total: 0, available: 0 }
        }
    }
}

pub(crate) fn physical_cores() -> Option<usize> {
    System::physical_core_count().ok()
}

pub(crate) fn peak_resident() -> Option<u64> {
    let mut usage = std::mem::MaybeUninit::uninit();
    // SAFETY: a call that succeeds has filled the structure.
    let usage =
        unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) };
    // It is in bytes here, unlike on Linux.
    usage?.ru_maxrss.try_into().ok()
}
