//! The memory limits of control groups, versions 1 and 2.

use std::path::{Component, Path, PathBuf};

use super::{Root, field};
use crate::Memory;

struct Version {
    filesystem: &'static str,
    /// As `/proc/self/cgroup` lists it. Version 2 has one hierarchy, with an empty list.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// Counters in `memory.stat`, descendants included. Shared memory and tmpfs are on the anonymous
    /// lists and locked pages on their own, so neither is among them.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        filesystem: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Version {
        filesystem: "cgroup2",
        controller: "",
        // Above `memory.high` the kernel throttles the process almost to a halt.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

/// The limit, and the room below it, of each group that holds this process and has one.
pub(super) fn limits(root: &Root) -> Vec<Memory> {
    let groups = root.read("/proc/self/cgroup").unwrap_or_default();
    let mounts = root.read("/proc/self/mountinfo").unwrap_or_default();
    let mut limits = Vec::new();
    for version in &VERSIONS {
        let Some(group) = version.own_group(&groups) else { continue };
        for (top, mount_point) in mounts.lines().filter_map(|line| version.mount(line)) {
            // A container's mount shows only a subtree, and a namespace shows outer groups as `/..`.
            let Ok(below) = group.strip_prefix(top) else { continue };
            if below.components().all(|part| part != Component::ParentDir) {
                limits.extend(below.ancestors().filter_map(|up| version.level(root, &mount_point.join(up))));
            }
        }
    }
    limits
}

impl Version {
    fn own_group<'a>(&self, groups: &'a str) -> Option<&'a Path> {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == self.controller).then_some(Path::new(path))
        })
    }

    /// The group at the top of a mount, and where it is mounted.
    fn mount(&self, line: &str) -> Option<(PathBuf, PathBuf)> {
        let (place, kind) = line.split_once(" - ")?;
        let mut kind = kind.split(' ');
        let (filesystem, mut options) = (kind.next()?, kind.nth(1)?.split(','));
        let has_controller = self.controller.is_empty() || options.any(|name| name == self.controller);
        let mut paths = place.split(' ').skip(3).map(unescape);
        (filesystem == self.filesystem && has_controller).then_some((paths.next()?, paths.next()?))
    }

    fn level(&self, root: &Root, folder: &Path) -> Option<Memory> {
        let number = |name: &str| root.read(folder.join(name))?.trim().parse::<u64>().ok();
        let stat = root.read(folder.join("memory.stat")).unwrap_or_default();
        let counter = |name: &str| field(&stat, name)?.parse::<u64>().ok();
        // Version 1 also reports the limits of ancestors that the mount hides.
        let inherited = counter("hierarchical_memory_limit");
        let total = self.limits.iter().filter_map(|name| number(name)).chain(inherited).min()?;
        let usage = number(self.usage).unwrap_or(0);
        let held = self.reclaimable.iter().filter_map(|name| counter(name)).fold(usage, u64::saturating_sub);
        Some(Memory { total, available: total.saturating_sub(held) })
    }
}

/// mountinfo writes these four characters in octal.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\").into()
}
