//! Internal to Forebay: the memory and processors that this process may use.

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::num::NonZero;

/// The memory that this process may use, in bytes. Swap is not counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// The machine's memory, or the tightest limit of a cgroup or job above this process if that is less.
    pub total: u64,
    /// How much more it can take now, counting the page cache that the kernel would give up.
    pub available: u64,
}

impl Memory {
    /// Reads the present figures. If the system hides them, both are 0 and a warning says why.
    pub fn detect() -> Self {
        system::memory()
    }
}

/// One thread for each physical core that this process may run on, within its CPU quota. At least 1.
pub fn threads() -> usize {
    // This counts the affinity mask, and caps it by the quota of each cgroup level, rounded down.
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    threads_within(allowed, system::physical_cores())
}

fn threads_within(allowed: usize, cores: Option<usize>) -> usize {
    cores.map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// The most memory that this process has had resident, in bytes.
pub fn peak_resident() -> Option<u64> {
    system::peak_resident()
}

/// The NUMA node nearest to a device, whose address is like `0000:3b:00.0`. Known only on Linux, and only
/// if the machine has several nodes.
pub fn numa_node(pci_address: &str) -> Option<usize> {
    cfg_select! {
        target_os = "linux" => system::numa_node(pci_address),
        _ => { _ = pci_address; None }
    }
}

/// Until the result is dropped, pages that this thread touches first come from this node while it has room. Threads
/// that it starts meanwhile keep to that for good. Linux alone can do this.
pub fn prefer_node(node: usize) -> impl Sized {
    cfg_select! {
        target_os = "linux" => system::Preference::new(node),
        _ => node,
    }
}

/// What is free of the RAM that firmware has set aside for an integrated GPU, whose address is as above. Known only
/// on Linux, and only from AMD's driver.
pub fn free_set_aside(pci_address: &str) -> Option<u64> {
    cfg_select! {
        target_os = "linux" => system::free_set_aside(pci_address),
        _ => { _ = pci_address; None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quota_and_the_cores_both_limit_threads() {
        assert_eq!(threads_within(4, Some(64)), 4);
        assert_eq!(threads_within(16, Some(8)), 8);
        assert_eq!(threads_within(16, None), 16);
    }

    #[test]
    fn this_machine_has_some_memory_in_use() {
        let memory = Memory::detect();
        assert!(0 < memory.available && memory.available < memory.total, "{memory:?}");
    }

    #[test]
    fn the_peak_outlasts_the_allocation() {
        drop(std::hint::black_box(vec![1_u8; 64 << 20]));
        assert!((60 << 20..1 << 30).contains(&peak_resident().unwrap()));
    }
}
