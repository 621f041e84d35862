//! Linux, through `/proc` and `/sys`.

mod cgroup;
mod numa;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub(crate) use numa::{Preference, numa_node};

use crate::Memory;

pub(crate) fn memory() -> Memory {
    Root::real().memory().unwrap_or_else(|| {
        log::warn!("cannot tell how much memory is free, because /proc/meminfo is not readable");
        Memory { total: 0, available: 0 }
    })
}

pub(crate) fn physical_cores() -> Option<usize> {
    Root::real().physical_cores()
}

pub(crate) fn peak_resident() -> Option<u64> {
    kibibytes(&Root::real().read("/proc/self/status")?, "VmHWM:")
}

pub(crate) fn free_set_aside(pci_address: &str) -> Option<u64> {
    Root::real().free_set_aside(pci_address)
}

/// The folder that holds `proc` and `sys`.
struct Root(PathBuf);

impl Root {
    fn real() -> Self {
        Self("/".into())
    }

    /// Lossy, since an unrelated mount or the process's own name need not be UTF-8.
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = std::fs::read(self.0.join(path.as_ref().strip_prefix("/").ok()?)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn memory(&self) -> Option<Memory> {
        let info = self.read("/proc/meminfo")?;
        let machine =
            Memory { total: kibibytes(&info, "MemTotal:")?, available: kibibytes(&info, "MemAvailable:")? };
        Some(cgroup::limits(self).into_iter().fold(machine, |tightest, level| Memory {
            total: tightest.total.min(level.total),
            available: tightest.available.min(level.available),
        }))
    }

    fn of_device<T: std::str::FromStr>(&self, pci_address: &str, name: &str) -> Option<T> {
        self.read(format!("/sys/bus/pci/devices/{}/{name}", pci_address.to_ascii_lowercase()))?
            .trim()
            .parse()
            .ok()
    }

    /// To amdgpu, that is an integrated GPU's VRAM.
    fn free_set_aside(&self, pci_address: &str) -> Option<u64> {
        let bytes = |name| self.of_device::<u64>(pci_address, name);
        Some(bytes("mem_info_vram_total")?.saturating_sub(bytes("mem_info_vram_used")?))
    }

    /// Hardware threads of one core have the same list of siblings.
    fn physical_cores(&self) -> Option<usize> {
        let status = self.read("/proc/self/status")?;
        let mut cores = HashSet::new();
        for range in field(&status, "Cpus_allowed_list:")?.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            // The mask may include processors that are offline, and those have no topology.
            cores.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).filter_map(|cpu| {
                self.read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            }));
        }
        Some(cores.len()).filter(|&count| count > 0)
    }
}

/// The second word of the line whose first word is `key`.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| *first == key).and(words.next())
    })
}

fn kibibytes(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.parse::<u64>().ok()?.checked_mul(1024)
}
