//! The record of a running process, which both sources write.

use super::Process;
use crate::procfs;

impl Process {
    /// A process of this host that has not ended.
    pub fn running(pid: u32) -> Option<Self> {
        let (status, stat) = (procfs::living(pid)?, procfs::thread_stat(pid, pid)?);
        let inner_pids = status.nspid.unwrap_or_default().into_iter().skip(1);
        Some(Self {
            pid,
            ppid: stat.ppid.try_into().ok().filter(|parent| *parent != 0),
            comm: stat.comm,
            cmdline: procfs::cmdline(pid),
            uid: Some(status.ruid),
            start_ticks: Some(stat.starttime),
            container_pid: inner_pids.last().and_then(|inner| inner.try_into().ok()),
            ..Self::default()
        })
    }
}
