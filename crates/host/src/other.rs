//! Systems other than Linux.

use sysinfo::System;

use crate::Memory;

pub(crate) fn memory() -> Memory {
    match System::new() {
        Ok(mut system) => {
            system.refresh_memory();
            Memory { total: system.total_memory(), available: system.available_memory() }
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
    None
}
