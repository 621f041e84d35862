use std::fs;

use tempfile::TempDir;

use super::Root;

const MIB: u64 = 1 << 20;
const V2_MOUNT: &str = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

/// A machine with 64,000 MiB, of which 50,000 are available.
struct Machine(TempDir);

impl Machine {
    fn new(groups: &str, mounts: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let info = "MemTotal:       65536000 kB\nMemFree:  1024 kB\nMemAvailable:   51200000 kB\n";
        machine.write("proc/meminfo", info);
        machine.write("proc/self/cgroup", groups);
        machine.write(
            "proc/self/mountinfo",
            [b"22 1 8:1 / /\xff rw - ext4 /dev/a rw\n", mounts.as_bytes()].concat(),
        );
        machine
    }

    fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Writes a group's files and counters, given in MiB.
    fn group(&self, folder: &str, files: &[(&str, u64)], stat: &[(&str, u64)]) {
        for (name, size) in files {
            self.write(&format!("sys/fs/{folder}/memory.{name}"), format!("{}\n", size * MIB));
        }
        let stat: Vec<_> = stat.iter().map(|(name, size)| format!("{name} {}\n", size * MIB)).collect();
        self.write(&format!("sys/fs/{folder}/memory.stat"), stat.concat());
    }

    fn root(&self) -> Root {
        Root(self.0.path().into())
    }

    /// The total and the available MiB.
    fn memory(&self) -> (u64, u64) {
        let memory = self.root().memory().unwrap();
        (memory.total / MIB, memory.available / MIB)
    }
}

#[test]
fn without_a_tighter_limit_the_machine_counts() {
    assert_eq!(Machine::new("", "").memory(), (64_000, 50_000));
    let machine = Machine::new("0::/a\n", V2_MOUNT);
    machine.write("sys/fs/cgroup/a/memory.max", "max\n");
    assert_eq!(machine.memory(), (64_000, 50_000));
    machine.group("cgroup/a", &[("max", 60_000), ("current", 10)], &[]);
    assert_eq!(machine.memory(), (60_000, 50_000));
    fs::remove_file(machine.0.path().join("proc/meminfo")).unwrap();
    assert_eq!(machine.root().memory(), None);
}

#[test]
fn page_cache_is_free_but_shared_memory_is_not() {
    let machine = Machine::new("0::/\n", V2_MOUNT);
    let stat = [("file", 7000), ("shmem", 2000), ("inactive_file", 4000), ("active_file", 1000)];
    machine.group("cgroup", &[("max", 8000), ("current", 8000)], &stat);
    assert_eq!(machine.memory(), (8000, 5000));
}

#[test]
fn every_ancestor_limits_and_its_other_members_count() {
    let machine = Machine::new("0::/a/b:c/d\n", V2_MOUNT);
    machine.group("cgroup/a", &[("max", 10_000), ("current", 9000)], &[("inactive_file", 500)]);
    machine.group("cgroup/a/b:c", &[("max", 6000), ("high", 4000), ("current", 100)], &[]);
    machine.group("cgroup/a/b:c/d", &[("current", 100)], &[]);
    assert_eq!(machine.memory(), (4000, 1500));
    machine.group("cgroup/a/b:c", &[("current", 4100)], &[]);
    assert_eq!(machine.memory(), (4000, 0));
}

#[test]
fn version_1_is_found_beside_other_hierarchies() {
    let mounts = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                  40 36 0:36 / /sys/fs/my\\040groups rw - cgroup cgroup rw,blkio,memory\n\
                  46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
    let machine = Machine::new("5:cpu:/other\n4:blkio,memory:/a/b\n0::/\n", mounts);
    machine.write("sys/fs/my groups/a/b/memory.limit_in_bytes", "9223372036854771712\n");
    machine.group("cgroup/cpu/a", &[("limit_in_bytes", 1)], &[]);
    let stat = [
        ("inactive_file", 1),
        ("total_cache", 3000),
        ("total_inactive_file", 900),
        ("total_active_file", 100),
    ];
    machine.group("my groups/a", &[("limit_in_bytes", 5000), ("usage_in_bytes", 4000)], &stat);
    assert_eq!(machine.memory(), (5000, 2000));
}

#[test]
fn a_container_mounts_its_own_group_at_the_top() {
    let mount = "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
    let machine = Machine::new("4:memory:/docker/abc\n", mount);
    machine.group("cgroup/memory", &[("limit_in_bytes", 3000), ("usage_in_bytes", 100)], &[]);
    assert_eq!(machine.memory(), (3000, 2900));
    machine.group("cgroup/memory", &[], &[("hierarchical_memory_limit", 2000)]);
    assert_eq!(machine.memory(), (2000, 1900));
}

#[test]
fn a_mount_of_some_other_group_is_ignored() {
    let other = "30 25 0:26 /other /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
    for (groups, mount) in [("0::/mine\n", other), ("0::/../mine\n", V2_MOUNT)] {
        let machine = Machine::new(groups, mount);
        machine.group("cgroup", &[("max", 100)], &[]);
        assert_eq!(machine.memory(), (64_000, 50_000));
    }
}

#[test]
fn hardware_threads_of_one_core_count_once() {
    let machine = Machine::new("", "");
    let cores = |allowed: &str| {
        machine.write("proc/self/status", format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\n"));
        machine.root().physical_cores()
    };
    assert_eq!(cores("0-7"), None);
    // Three cores with two threads each, and two with one.
    for (cpu, siblings) in ["0,3", "1,4", "2,5", "0,3", "1,4", "2,5", "6", "7"].iter().enumerate() {
        machine.write(&format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), siblings);
    }
    assert_eq!(cores("0-7"), Some(5));
    assert_eq!(cores("0-127"), Some(5));
    assert_eq!(cores("0-2"), Some(3));
    assert_eq!(cores("0,3,6-7"), Some(3));
}

#[test]
fn a_device_has_a_node_only_among_several() {
    let machine = Machine::new("", "");
    machine.write("sys/bus/pci/devices/0000:3b:00.0/numa_node", "1\n");
    machine.write("sys/bus/pci/devices/0000:5e:00.0/numa_node", "-1\n");
    let nodes = || ["0000:3B:00.0", "0000:5e:00.0", "0000:00:00.0"].map(|it| machine.root().numa_node(it));
    assert_eq!(nodes(), [None; 3]);
    for (online, want) in [("0\n", None), ("0-1\n", Some(1)), ("1,3\n", Some(1))] {
        machine.write("sys/devices/system/node/online", online);
        assert_eq!(nodes(), [want, None, None]);
    }
}

#[test]
fn a_preferred_node_is_the_policy_of_new_threads_until_it_is_dropped() {
    use super::numa::policy;
    let before = policy().ok();
    assert!(super::Preference::new(1 << 20).is_none());
    let preference = super::Preference::new(0);
    // Containers often forbid the calls, and a kernel may lack them.
    assert_eq!(preference.is_some(), before == Some(libc::MPOL_DEFAULT));
    let inherited = std::thread::spawn(policy).join().unwrap().ok();
    assert_eq!(inherited, preference.as_ref().map(|_| libc::MPOL_PREFERRED).or(before));
    drop(preference);
    assert_eq!(policy().ok(), before);
}

#[test]
fn what_is_set_aside_is_what_amdgpu_has_free() {
    let machine = Machine::new("", "");
    assert_eq!(machine.root().free_set_aside("0000:c5:00.0"), None);
    machine.write("sys/bus/pci/devices/0000:c5:00.0/mem_info_vram_total", "103079215104\n");
    machine.write("sys/bus/pci/devices/0000:c5:00.0/mem_info_vram_used", "1073741824\n");
    assert_eq!(machine.root().free_set_aside("0000:C5:00.0"), Some(95 << 30));
}
