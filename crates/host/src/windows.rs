//! Windows.

use std::ptr::null_mut;

use windows_sys::Win32::System::JobObjects::{
    JOB_OBJECT_LIMIT_JOB_MEMORY, JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOB_OBJECT_LIMIT_WORKINGSET,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION as Job, JobObjectExtendedLimitInformation,
    QueryInformationJobObject,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS as Usage};
use windows_sys::Win32::System::SystemInformation::{
    GetLogicalProcessorInformationEx, GlobalMemoryStatusEx, MEMORYSTATUSEX as Status, RelationProcessorCore,
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX as Core,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask};

use crate::Memory;

pub(crate) fn memory() -> Memory {
    let mut status = Status { dwLength: size_of::<Status>() as u32, ..Default::default() };
    // SAFETY: the structure states its size.
    if unsafe { GlobalMemoryStatusEx(&mut status) } == 0 {
        log::warn!("cannot tell how much memory is free: {}", std::io::Error::last_os_error());
        return Memory { total: 0, available: 0 };
    }
    tightest(&status, &job().unwrap_or_default(), &usage().unwrap_or_default())
}

/// Windows does not overcommit: past the commit limit, an allocation fails though RAM is free.
fn tightest(status: &Status, job: &Job, usage: &Usage) -> Memory {
    let mut memory = Memory {
        total: status.ullTotalPhys.min(status.ullTotalPageFile),
        available: status.ullAvailPhys.min(status.ullAvailPageFile),
    };
    let basic = &job.BasicLimitInformation;
    for (flag, limit, held) in [
        (JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit, usage.PagefileUsage),
        (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit, usage.PagefileUsage),
        (JOB_OBJECT_LIMIT_WORKINGSET, basic.MaximumWorkingSetSize, usage.WorkingSetSize),
    ] {
        if basic.LimitFlags & flag != 0 {
            memory.total = memory.total.min(limit as u64);
            memory.available = memory.available.min(limit.saturating_sub(held) as u64);
        }
    }
    memory
}

/// The limits of the innermost job that holds this process.
fn job() -> Option<Job> {
    let (mut job, class, size) = (Job::default(), JobObjectExtendedLimitInformation, size_of::<Job>() as u32);
    // SAFETY: this is the class's structure, with its size.
    let found =
        unsafe { QueryInformationJobObject(null_mut(), class, (&raw mut job).cast(), size, null_mut()) };
    (found != 0).then_some(job)
}

fn usage() -> Option<Usage> {
    let mut usage = Usage::default();
    // SAFETY: the structure has this size.
    let found =
        unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut usage, size_of::<Usage>() as u32) };
    (found != 0).then_some(usage)
}

pub(crate) fn peak_resident() -> Option<u64> {
    Some(usage()?.PeakWorkingSetSize as u64)
}

pub(crate) fn physical_cores() -> Option<usize> {
    let (mut allowed, mut all) = (0, 0);
    // SAFETY: it writes two masks.
    let known = unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) } != 0;
    let narrowed = known && allowed != all;
    // A narrowed mask is for one group of up to 64 processors, and the first stands for it.
    let usable = |&&(group, mask): &&(u16, usize)| !narrowed || (group == 0 && mask & allowed != 0);
    Some(cores()?.iter().filter(usable).count()).filter(|&count| count > 0)
}

/// Each core's group, and its hardware threads in that group.
fn cores() -> Option<Vec<(u16, usize)>> {
    let mut len = 0;
    // SAFETY: without a buffer, it only reports the length needed.
    unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, null_mut(), &mut len) };
    // Records vary in size and are shorter than `Core`, so the last needs room after it.
    let mut records = vec![Core::default(); len as usize / size_of::<Core>() + 2];
    // SAFETY: the buffer has `len` bytes.
    if unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, records.as_mut_ptr(), &mut len) } == 0
    {
        return None;
    }
    let (mut cores, mut at) = (Vec::new(), 0);
    while at < len as usize {
        // SAFETY: a `Core` fits from any byte below `len`, and these records describe processors.
        let (size, threads) = unsafe {
            let record = records.as_ptr().byte_add(at).read_unaligned();
            (record.Size, record.Anonymous.Processor.GroupMask[0])
        };
        cores.push((threads.Group, threads.Mask));
        at += size as usize;
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wine keeps no limits for a job, so these are given.
    #[test]
    fn the_commit_limit_and_each_limit_of_a_job_count() {
        let mut status = Status { ullTotalPhys: 64, ullAvailPhys: 50, ..Default::default() };
        (status.ullTotalPageFile, status.ullAvailPageFile) = (80, 60);
        let usage = Usage { PagefileUsage: 3, WorkingSetSize: 2, ..Default::default() };
        let within = |status: &Status, flags| {
            let mut job = Job { ProcessMemoryLimit: 30, JobMemoryLimit: 20, ..Default::default() };
            job.BasicLimitInformation.MaximumWorkingSetSize = 10;
            job.BasicLimitInformation.LimitFlags = flags;
            let memory = tightest(status, &job, &usage);
            (memory.total, memory.available)
        };
        assert_eq!(within(&status, 0), (64, 50));
        assert_eq!(within(&status, JOB_OBJECT_LIMIT_PROCESS_MEMORY), (30, 27));
        assert_eq!(within(&status, JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_JOB_MEMORY), (20, 17));
        assert_eq!(within(&status, JOB_OBJECT_LIMIT_WORKINGSET), (10, 8));
        status.ullAvailPageFile = 5;
        assert_eq!(within(&status, 0), (64, 5));
    }

    #[test]
    fn every_processor_belongs_to_a_core() {
        let threads: u32 = cores().unwrap().iter().map(|(_, mask)| mask.count_ones()).sum();
        assert!(threads as usize >= std::thread::available_parallelism().unwrap().get());
        assert!((1..=threads as usize).contains(&physical_cores().unwrap()));
    }
}
