//! A running `mcptrace live` or `diagnose`, and the evidence that it leaves.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, Run, binary, cmd, read_records};

/// A tracer whose probes are attached.
pub struct Tracer {
    pub process: Process,
    /// The evidence file, which is still growing.
    pub path: PathBuf,
    folder: Folder,
}

/// What a tracer left. The evidence file lasts as long as this does.
pub struct Trace {
    pub run: Run,
    pub records: Vec<Value>,
    pub path: PathBuf,
    _folder: Folder,
}

/// Holds the evidence, and prints its end when a test fails, since a race may not come again.
struct Folder(TempDir);

impl Folder {
    fn evidence(&self) -> PathBuf {
        self.0.path().join("live.jsonl")
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if thread::panicking() {
            let text = fs::read_to_string(self.evidence()).unwrap_or_default();
            let last: Vec<_> = text.lines().rev().take(20).collect();
            eprintln!("the evidence ends with:");
            last.iter().rev().for_each(|line| eprintln!("{line:.600}"));
        }
    }
}

impl Tracer {
    /// `mcptrace live --pid PIDS OPTIONS`
    #[track_caller]
    pub fn attach(pids: &[u32], options: &[&str]) -> Self {
        let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
        Self::start("live", |live| live.args(options).arg("--pid").args(pids))
    }

    /// `mcptrace live OPTIONS -- TARGET`, in the target's environment.
    #[track_caller]
    pub fn launch(target: &Command, options: &[&str]) -> Self {
        let environment = target.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Self::start("live", |live| {
            live.envs(environment).args(options).arg("--");
            live.arg(target.get_program()).args(target.get_args())
        })
    }

    /// Starts `mcptrace SUBCOMMAND -o FILE`, with what `complete` adds, and waits for the header.
    #[track_caller]
    pub fn start(subcommand: &str, complete: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = Folder(TempDir::new().expect("a temporary folder"));
        let path = folder.evidence();
        let mut process = Process::spawn(complete(&mut cmd!(binary(), subcommand, "-o", path)));
        process.wait_for("the evidence header", |_| {
            fs::read(&path).ok().filter(|bytes| bytes.contains(&b'\n'))
        });
        Self { process, path, folder }
    }

    /// Waits until the evidence holds a record for which `wanted` is true.
    #[track_caller]
    pub fn wait_record(&mut self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        self.process.wait_for(what, |_| {
            let bytes = fs::read(&self.path).ok()?;
            let lines = bytes.split(|&byte| byte == b'\n');
            lines.filter_map(|line| serde_json::from_slice(line).ok()).find(&wanted)
        })
    }

    /// Ends the trace as Ctrl-C does.
    #[track_caller]
    pub fn stop(self) -> Trace {
        self.process.signal(libc::SIGINT);
        self.wait()
    }

    /// Closes the tracer's input and waits for it to end.
    #[track_caller]
    pub fn wait(self) -> Trace {
        let run = self.process.wait();
        Trace { run, records: read_records(&self.path), path: self.path, _folder: self.folder }
    }
}
