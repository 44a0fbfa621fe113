//! A long capture of many short sessions, whose pids and inodes come round again.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, Usage, binary, cmd, mcptrace, paths};

pub struct Soak {
    /// Each has two processes of its own.
    pub sessions: usize,
    /// In each session.
    pub calls: usize,
    /// The size of an evidence file.
    pub rotate: &'static str,
}

/// What the evidence files hold together.
#[derive(Default)]
struct Found {
    messages: usize,
    /// Those of the messages with their newlines, and those that gaps count.
    bytes: u64,
    /// The tracer's name for a session, with the workload's.
    names: BTreeSet<(String, u64)>,
    senders: HashSet<u64>,
    gaps: Vec<Value>,
}

impl Soak {
    /// Asserts that nothing was lost or mixed. Gives the tracer's usage over time, and the count of files.
    pub fn run(&self) -> (Vec<Usage>, usize) {
        let folder = TempDir::new().unwrap();
        let mut live = cmd!("unshare", "--pid", "--fork", "--mount-proc", binary(), "live", "-q");
        live.args(["--rotate", self.rotate, "-o"]).arg(folder.path().join("live.jsonl"));
        live.args(["--", "/usr/bin/python3"]).arg(paths::workload("live/churn.py"));
        live.args([self.sessions.to_string(), self.calls.to_string(), "reuse".into()]);
        let mut process = Process::spawn(&mut live);
        process.wait_line("ready");
        let children = format!("/proc/{0}/task/{0}/children", process.pid());
        let tracer = fs::read_to_string(children).unwrap().trim().parse().unwrap();
        process.send("\n");
        let mut usage = Vec::new();
        while process.is_running() && !process.stdout().contains("sent") {
            usage.extend(Usage::of(tracer));
            thread::sleep(Duration::from_millis(200));
        }
        // The capture ends by itself only when the kernel's table of targets is empty again.
        let run = process.wait().ok();
        let sent: u64 = run.stdout.split_whitespace().next_back().unwrap().parse().unwrap();

        let mut found = Found::default();
        let files = fs::read_dir(&folder).unwrap().map(|file| found.read(&file.unwrap().path()));
        let files = files.count();
        assert_eq!(found.gaps, Vec::<Value>::new());
        assert_eq!((found.messages, found.bytes), (2 * self.sessions * self.calls, sent));
        let ours: HashSet<_> = found.names.iter().map(|(ours, _)| ours).collect();
        assert_eq!([ours.len(), found.names.len()], [self.sessions; 2], "{:?}", found.names);
        assert!(found.senders.len() < self.sessions, "pids were not reused");
        (usage, files)
    }
}

impl Found {
    fn read(&mut self, file: &Path) {
        let alone = mcptrace!("stats", "--json", file).ok().json();
        assert_eq!(alone["coverage"]["status"], "complete", "{}: {alone}", file.display());
        assert_eq!(alone["scope"]["inputs"][0]["integrity"], "verified", "{}", file.display());
        for line in BufReader::new(File::open(file).unwrap()).lines() {
            let record: Value = serde_json::from_str(&line.unwrap()).unwrap();
            match record["type"].as_str().unwrap() {
                "message" => {
                    let raw = record["raw"].as_str().unwrap();
                    let number = raw.trim_end_matches('}').rsplit(':').next().unwrap();
                    let session = record["session"].as_str().unwrap().to_owned();
                    self.names.insert((session, number.parse().unwrap()));
                    self.senders.insert(record["sender"].as_u64().unwrap());
                    self.messages += 1;
                    self.bytes += raw.len() as u64 + 1;
                }
                "gap" => {
                    self.bytes += record["bytes"].as_u64().unwrap_or(0);
                    self.gaps.push(record);
                }
                _ => {}
            }
        }
    }
}
