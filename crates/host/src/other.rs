//! Systems other than Linux.

use sysinfo::System;

use crate::Memory;

pub(crate) fn memory() -> Memory {
    let mut system = System::new();
    system.refresh_memory();
    if system.total_memory() == 0 {
        log::warn!("this system does not report how much memory it has");
    }
    Memory { total: system.total_memory(), available: system.available_memory() }
}

pub(crate) fn physical_cores() -> Option<usize> {
    System::physical_core_count()
}

pub(crate) fn peak_resident() -> Option<u64> {
    None
}
