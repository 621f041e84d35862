//! Memory near a device.

use std::io;

use libc::c_ulong;

use super::Root;

/// The most that a kernel can be built for.
const NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

impl Root {
    pub(super) fn numa_node(&self, pci_address: &str) -> Option<usize> {
        // A list such as `0-1` or `0,2`.
        self.read("/sys/devices/system/node/online").filter(|nodes| nodes.contains(['-', ',']))?;
        let device = pci_address.to_ascii_lowercase();
        // It holds -1 where the firmware does not say.
        self.read(format!("/sys/bus/pci/devices/{device}/numa_node"))?.trim().parse().ok()
    }
}

pub(crate) fn numa_node(pci_address: &str) -> Option<usize> {
    Root::real().numa_node(pci_address)
}

pub(crate) fn prefer_node(memory: *mut u8, len: usize, node: usize) -> io::Result<()> {
    let mut mask: [c_ulong; _] = [0; NODES / WORD];
    *mask.get_mut(node / WORD).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % WORD);
    // The kernel reads one bit fewer than it is told to.
    let (mode, bits, flags) = (libc::MPOL_PREFERRED as c_ulong, NODES + 1, 0 as c_ulong);
    // SAFETY: the mask has those bits. The kernel checks the range, and a policy changes no contents.
    let status = unsafe { libc::syscall(libc::SYS_mbind, memory, len, mode, mask.as_ptr(), bits, flags) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
