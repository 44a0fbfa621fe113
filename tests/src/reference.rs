//! The reference workload on stdio: initialize, list the tools, and 64 echo calls.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Client, Report, Sdk, Truth, cmd, paths, wait_for, wait_until};

/// How to run the workload.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub sdk: Sdk,
    pub calls: u32,
    /// Keep every frame in the client's memory, and [`Self::NEVER_SENT`].
    pub retain: bool,
    /// Put a `tee` on each side of the server, for [`Session::finish`] to give the truth.
    pub tee: bool,
}

impl Reference {
    /// The request that a retaining client builds and keeps to itself.
    pub const NEVER_SENT: &str = concat!(
        r#"{"jsonrpc":"2.0","id":900001,"method":"tools/call","#,
        r#""params":{"name":"echo","arguments":{"message":"never sent"}}}"#
    );

    /// Nothing is kept on purpose, and nothing stands between the two ends.
    pub fn natural(sdk: Sdk) -> Self {
        Self { sdk, calls: 64, retain: false, tee: false }
    }

    pub fn retained(sdk: Sdk) -> Self {
        Self { retain: true, ..Self::natural(sdk) }
    }

    pub fn with_tee(self) -> Self {
        Self { tee: true, ..self }
    }

    /// The client's command. With its input at an end, it runs through without pausing.
    /// The server's pid and the copies of the wire go to `folder`.
    pub fn command(self, folder: &Path) -> Command {
        let server = match self.sdk {
            Sdk::TypeScript => cmd!(paths::node(), paths::official_server("everything"), "stdio"),
            sdk => sdk.peer("server"),
        };
        let mut client = self.sdk.peer("client");
        client.args(["--calls", &self.calls.to_string()]).args(self.retain.then_some("--retain"));
        client.args(["--", "/bin/sh"]).arg(paths::workload("sdk/launch.sh")).arg(folder);
        client.arg(if self.tee { "tee" } else { "direct" });
        client.arg(server.get_program()).args(server.get_args());
        client
    }

    /// Starts the client, which waits before it starts the server.
    #[track_caller]
    pub fn start(self) -> Session {
        let folder = TempDir::new().expect("a temporary folder");
        Session { client: Client::start(&mut self.command(folder.path())), folder }
    }

    /// The messages of a separate run through `tee`. Every run sends the same bytes, so this is
    /// the truth for one whose memory must not hold it.
    #[track_caller]
    pub fn truth(self) -> Truth {
        self.with_tee().start().finish().expect("a copy of the wire")
    }
}

/// A running workload. Each step also takes those before it.
pub struct Session {
    client: Client,
    folder: TempDir,
}

impl Session {
    pub fn client_pid(&self) -> u32 {
        self.client.pid()
    }

    /// Has the server started if it is not, and waits until it is blocked for input.
    #[track_caller]
    pub fn server_pid(&mut self) -> u32 {
        self.client.connect();
        let file = self.folder.path().join("server.pid");
        let pid = wait_for("a pid", || fs::read_to_string(&file).ok()?.trim().parse().ok());
        wait_until("the server to wait for input", || awaits_input(pid));
        pid
    }

    /// Makes the calls. Both processes then stay alive and idle.
    #[track_caller]
    pub fn run(&mut self) -> Report {
        self.client.run()
    }

    /// Ends both processes, and gives the wire's messages if there was a `tee`.
    #[track_caller]
    pub fn finish(self) -> Option<Truth> {
        self.client.finish();
        let folder = self.folder.path();
        folder.join("to_server.jsonl").exists().then(|| Truth::read(folder))
    }
}

/// Whether a thread sleeps reading a pipe, as Python's does, or the process polls its standard
/// input, as Node does.
fn awaits_input(pid: u32) -> bool {
    let any = |folder: &str, file: &str, wanted: &dyn Fn(&str) -> bool| {
        let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).expect("a running server");
        let paths = entries.flatten().map(|entry| format!("{}{file}", entry.path().display()));
        paths.filter_map(|path| fs::read_to_string(path).ok()).any(|text| wanted(&text))
    };
    let polls_input = |line: &str| line.split_whitespace().take(2).eq(["tfd:", "0"]);
    any("task", "/wchan", &|place| place.contains("pipe_read"))
        || any("fdinfo", "", &|info| info.lines().any(polls_input))
}
