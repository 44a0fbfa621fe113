//! Child processes: a clean environment, captured output, and no survivors.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{cmd, parse_records, paths, wait_for};

/// A command that inherits no environment, so that none of it can reach evidence or an image.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .env("LANG", "C.UTF-8")
        .env("TZ", "UTC")
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("NODE_PATH", paths::cache().join("node/node_modules"));
    command
}

/// What a finished process left.
#[derive(Debug)]
pub struct Run {
    /// The exit status, or 128 plus the signal that ended it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Runs a command to its end with empty input.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        Process::spawn(command).wait()
    }

    /// Runs a command to its end with `input` on a pipe.
    #[track_caller]
    pub fn with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut process = Process::spawn(command);
        let mut pipe = process.child.stdin.take().expect("a pipe");
        thread::scope(|scope| {
            // The command is free to exit without reading it all.
            scope.spawn(move || pipe.write_all(input).ok());
            process.wait()
        })
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let start: String = self.stdout.chars().take(4000).collect();
        assert_eq!(self.status, status, "\nstderr:\n{}\nstdout:\n{start}", self.stderr);
        self
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Standard output as one JSON value, such as the result envelope.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Standard output as evidence records.
    #[track_caller]
    pub fn records(&self) -> Vec<Value> {
        parse_records(&self.stdout)
    }
}

/// A running child in a process group of its own, which is killed when this is dropped.
///
/// Its input is a pipe. Its output goes to files, so it never blocks on a full pipe.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let capture = || NamedTempFile::new().expect("a temporary file");
        let append = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let (stdout, stderr) = (capture(), capture());
        command.stdin(Stdio::piped()).stdout(append(&stdout)).stderr(append(&stderr));
        let child = command.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, such as `libc::SIGINT`, to the process alone.
    pub fn signal(&self, signal: i32) {
        kill(self.pid().cast_signed(), signal);
    }

    /// Writes to its standard input.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        let sent = self.child.stdin.as_mut().expect("open input").write_all(bytes.as_ref());
        sent.unwrap_or_else(|error| panic!("{error}; stderr:\n{}", self.stderr()));
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        text(self.stdout.path())
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        text(self.stderr.path())
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("a child's status").is_none()
    }

    /// Polls until `probe` gives a value, and fails at once if the process ends first.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> T {
        wait_for(what, || {
            let running = self.is_running();
            let found = probe(self);
            assert!(running || found.is_some(), "ended before {what}; stderr:\n{}", self.stderr());
            found
        })
    }

    /// Waits for a whole line of standard output that starts with `prefix`, and gives the rest.
    #[track_caller]
    pub fn wait_line(&mut self, prefix: &str) -> String {
        self.wait_for(&format!("a line {prefix:?}"), |process| {
            let output = process.stdout();
            let mut lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
            lines.find_map(|line| line.strip_prefix(prefix)).map(str::to_owned)
        })
    }

    /// Closes its input and waits for it to end.
    #[track_caller]
    pub fn wait(mut self) -> Run {
        self.child.stdin = None;
        let status = wait_for("a process to end", || self.child.try_wait().unwrap());
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Run { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        kill(-self.pid().cast_signed(), libc::SIGKILL);
        self.child.wait().ok();
    }
}

fn kill(target: i32, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(target, signal) };
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).expect("captured output")).into_owned()
}

/// Writes a core of a process that the test started, as `folder/core.PID`.
#[track_caller]
pub fn gcore(pid: u32, folder: &Path) -> PathBuf {
    Run::of(&mut cmd!("gcore", "-o", folder.join("core"), pid.to_string())).ok();
    folder.join(format!("core.{pid}"))
}
