//! Memory near a device.

use std::io;
use std::marker::PhantomData;
use std::ptr::null;

use libc::{c_int, c_ulong};

use super::Root;

/// The most that a kernel can be built for.
const NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

impl Root {
    pub(super) fn numa_node(&self, pci_address: &str) -> Option<usize> {
        // A list such as `0-1` or `0,2`.
        self.read("/sys/devices/system/node/online").filter(|nodes| nodes.contains(['-', ',']))?;
        // It holds -1 where the firmware does not say.
        self.of_device(pci_address, "numa_node")
    }
}

pub(crate) fn numa_node(pci_address: &str) -> Option<usize> {
    Root::real().numa_node(pci_address)
}

/// This thread's.
pub(super) fn policy() -> io::Result<c_int> {
    let mut mode: c_int = 0;
    // SAFETY: it writes the mode alone.
    let status = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &mut mode, null::<u8>(), 0_usize, null::<u8>(), 0_usize)
    };
    if status == 0 { Ok(mode) } else { Err(io::Error::last_os_error()) }
}

fn set_policy(node: Option<usize>) -> io::Result<()> {
    let mut mask: [c_ulong; _] = [0; NODES / WORD];
    if let Some(node) = node {
        *mask.get_mut(node / WORD).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % WORD);
    }
    let mode = if node.is_some() { libc::MPOL_PREFERRED } else { libc::MPOL_DEFAULT };
    // SAFETY: the kernel reads one bit fewer than it is told to, and the mask has those.
    let status = unsafe { libc::syscall(libc::SYS_set_mempolicy, mode as c_ulong, mask.as_ptr(), NODES + 1) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// It belongs to the thread whose policy it has changed.
pub(crate) struct Preference(PhantomData<*const ()>);

impl Preference {
    /// A policy that the user has set, as with `numactl`, stays.
    pub(crate) fn new(node: usize) -> Option<Self> {
        let set = |mode| (mode == libc::MPOL_DEFAULT).then(|| set_policy(Some(node))).transpose();
        let outcome = policy().and_then(set).inspect_err(|error| {
            log::warn!("cannot keep a GPU's RAM on NUMA node {node}, so its uploads may be slower: {error}");
        });
        outcome.ok().flatten().map(|()| Self(PhantomData))
    }
}

impl Drop for Preference {
    fn drop(&mut self) {
        // The kernel has allowed this call before.
        let _ = set_policy(None);
    }
}
