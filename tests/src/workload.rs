//! What the stdio and HTTP workloads share: the runtimes, the pausing client, the ground truth.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{Process, cmd, paths};

/// An implementation of a client and a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sdk {
    /// The official Python SDK 1.30.
    Python1,
    /// The official Python SDK 2.4, which speaks revision 2026-07-28 on Streamable HTTP.
    Python2,
    /// The official TypeScript SDK. Its stdio server is `server-everything`.
    TypeScript,
    /// Go's standard library: Streamable HTTP only, and HTTP/2 over TLS.
    Go,
    /// The same, built without symbols.
    GoStripped,
    /// The same from Go 1.19, position-independent, and linked by LLD.
    GoOld,
}

impl Sdk {
    pub const OFFICIAL: [Self; 3] = [Self::Python1, Self::Python2, Self::TypeScript];

    /// The interpreter that has this SDK, or the Go program.
    pub fn program(self) -> PathBuf {
        match self {
            Self::Python1 => paths::installed("python-1.30/bin/python"),
            Self::Python2 => paths::installed("python-2.4/bin/python"),
            Self::TypeScript => paths::node(),
            Self::Go => paths::installed("go-peer/plain"),
            Self::GoStripped => paths::installed("go-peer/stripped"),
            Self::GoOld => paths::installed("go-old/peer"),
        }
    }

    /// The command of the `client` or the `server`.
    pub(crate) fn peer(self, role: &str) -> Command {
        let script = |extension| paths::workload(&format!("sdk/{role}.{extension}"));
        match self {
            Self::Python1 | Self::Python2 => cmd!(self.program(), script("py")),
            Self::TypeScript => cmd!(self.program(), script("cjs")),
            Self::Go | Self::GoStripped | Self::GoOld => cmd!(self.program()),
        }
    }
}

/// A frame that a retaining client holds.
#[derive(Debug)]
pub struct Frame {
    /// Its virtual address in the client. Only Python can tell.
    pub address: Option<u64>,
    pub length: u64,
    pub sha256: String,
}

/// What a client says once its calls are done.
#[derive(Debug)]
pub struct Report {
    pub pid: u32,
    /// The time that the echo calls took.
    pub seconds: f64,
    /// When retaining: the request that was never sent, then every frame.
    pub frames: Vec<Frame>,
}

impl Report {
    /// Reads what follows `done` in a client's output.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let report: Value = serde_json::from_str(text).expect("a client's report");
        let frame = |frame: &Value| Frame {
            address: frame["address"].as_u64(),
            length: frame["length"].as_u64().unwrap(),
            sha256: frame["sha256"].as_str().unwrap().to_owned(),
        };
        Self {
            pid: report["pid"].as_u64().unwrap().try_into().unwrap(),
            seconds: report["seconds"].as_f64().unwrap(),
            frames: report["frames"].as_array().unwrap().iter().map(frame).collect(),
        }
    }
}

/// A client that waits at each stage until it is told to go on.
pub struct Client {
    process: Process,
    connected: bool,
}

impl Client {
    /// Starts it and waits until its runtime is loaded. It has touched no server yet.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        process.wait_line("start ");
        Self { process, connected: false }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Lets it start its stdio server or open its legacy SSE stream. No message is sent yet.
    #[track_caller]
    pub fn connect(&mut self) {
        if !self.connected {
            self.process.send("\n");
            self.process.wait_line("connected ");
            self.connected = true;
        }
    }

    /// With `--turns`: lets it make its calls once more, and gives the seconds that they took.
    #[track_caller]
    pub fn take_turn(&mut self, turn: u32) -> f64 {
        self.connect();
        self.process.send("\n");
        Report::parse(&self.process.wait_line(&format!("turn{turn} "))).seconds
    }

    /// Lets it make all its calls. It then waits with the session open.
    #[track_caller]
    pub fn run(&mut self) -> Report {
        self.connect();
        self.process.send("\n");
        Report::parse(&self.process.wait_line("done "))
    }

    /// Lets it do all that is left, close the session and exit.
    #[track_caller]
    pub fn finish(self) {
        self.process.wait().ok();
    }
}

/// The messages that crossed the wire, in order, as recorded without mcptrace.
#[derive(Debug)]
pub struct Truth {
    pub to_server: Vec<String>,
    pub to_client: Vec<String>,
}

impl Truth {
    #[track_caller]
    pub(crate) fn read(folder: &Path) -> Self {
        let lines = |name| {
            let text = fs::read_to_string(folder.join(name)).expect("a log of the wire");
            text.lines().map(str::to_owned).collect()
        };
        Self { to_server: lines("to_server.jsonl"), to_client: lines("to_client.jsonl") }
    }

    /// Both directions.
    pub fn all(&self) -> Vec<String> {
        [self.to_server.as_slice(), &self.to_client].concat()
    }
}
