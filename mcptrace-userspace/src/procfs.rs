//! What `/proc` says of one process, for both sources.

use std::fs;
use std::path::Path;

use crate::evidence::Process;

pub fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

pub fn text(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

/// The entries of a folder whose names are numbers.
pub fn numbered(folder: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The fields of `/proc/PID/status`.
pub struct Status(String);

impl Status {
    pub fn of(pid: u32) -> Option<Self> {
        text(pid, "status").map(Self)
    }

    pub fn words(&self, name: &str) -> impl Iterator<Item = &str> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace()
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.words(name).next()?.parse().ok()
    }

    /// A process whose first thread has ended is a zombie too, while its other threads run.
    pub fn has_ended(&self) -> bool {
        matches!(self.words("State").next(), Some("Z" | "X")) && self.number("Threads") <= Some(1)
    }
}

pub fn comm(pid: u32) -> Option<String> {
    Some(text(pid, "comm")?.trim_end_matches('\n').into())
}

/// A process that has not ended.
pub fn process(pid: u32) -> Option<Process> {
    let status = Status::of(pid).filter(|status| !status.has_ended())?;
    // The name may hold spaces and brackets, so the fields are counted from its end.
    let ticks = text(pid, "stat")?.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    Some(Process {
        pid,
        ppid: status.number("PPid").filter(|parent| *parent != 0),
        comm: comm(pid)?,
        cmdline: strings(text(pid, "cmdline").unwrap_or_default().as_bytes()),
        uid: status.number("Uid"),
        start_ticks: Some(ticks),
        container_pid: status.words("NSpid").skip(1).last().and_then(|inner| inner.parse().ok()),
        ..Process::default()
    })
}

/// Splits strings that each end with a NUL. A process that has given itself a title pads it with more.
pub fn strings(bytes: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(bytes);
    text.trim_end_matches('\0').split_terminator('\0').map(String::from).collect()
}
