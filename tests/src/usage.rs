//! What a process holds of the machine, as `/proc` shows it.

use std::collections::BTreeSet;
use std::fs;

pub struct Usage {
    /// Anonymous memory, in MiB. A mapped image is left out: it costs no memory.
    pub heap: f64,
    /// The kernel's memory for its BPF maps, in MiB.
    pub maps: f64,
    pub descriptors: usize,
    /// The ids of the BPF programs that it has loaded.
    pub programs: BTreeSet<u32>,
}

impl Usage {
    /// `None` once the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let files = fs::read_dir(format!("/proc/{pid}/fdinfo")).ok()?.flatten();
        let open: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
        let map = |text: &String| field::<u32>(text, "map_id:").zip(field(text, "memlock:"));
        let maps: BTreeSet<(_, u64)> = open.iter().filter_map(map).collect();
        Some(Self {
            heap: heap(pid)?,
            maps: maps.iter().map(|(_, bytes)| *bytes as f64).sum::<f64>() / f64::from(1 << 20),
            descriptors: open.len(),
            programs: open.iter().filter_map(|text| field(text, "prog_id:")).collect(),
        })
    }

    /// Whether the kernel still has one of its programs.
    pub fn left_a_program(&self) -> bool {
        const BPF_PROG_GET_FD_BY_ID: i32 = 13;
        self.programs.iter().any(|id| {
            // SAFETY: the command reads the four bytes of the id, and the descriptor that it gives is ours to close.
            unsafe {
                let fd = libc::syscall(libc::SYS_bpf, BPF_PROG_GET_FD_BY_ID, id, size_of::<u32>());
                let error = std::io::Error::last_os_error().raw_os_error();
                assert!(fd >= 0 || error == Some(libc::ENOENT), "cannot look for a program");
                fd >= 0 && libc::close(fd as i32) == 0
            }
        })
    }
}

/// A process's anonymous memory, in MiB.
pub fn heap(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(field::<f64>(&status, "RssAnon:")? / 1024.0)
}

fn field<T: std::str::FromStr>(text: &str, name: &str) -> Option<T> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
