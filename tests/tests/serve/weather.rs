//! The subject of the captures: a client and a server with known faults, which are not root.

use std::fs;
use std::os::unix::process::CommandExt;

use mcptrace_tests::{Process, cmd, paths};
use serde_json::{Value, json};

use crate::agent::Site;

/// The system's interpreter, which any user can run.
pub const PYTHON: &str = "/usr/bin/python3";
pub const NOBODY: u32 = 65534;

/// A copy of the script that any user can read.
pub fn script(site: &Site) -> String {
    let path = site.path("weather.py");
    if !path.exists() {
        fs::copy(paths::workload("serve/weather.py"), &path).unwrap();
    }
    path.to_str().unwrap().into()
}

pub fn request(id: usize, method: &str, params: Value) -> String {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string()
}

pub fn initialize() -> String {
    let client = json!({"name": "test", "version": "1"});
    request(
        1,
        "initialize",
        json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}),
    )
}

pub fn tool_call(id: usize, tool: &str, arguments: Value) -> String {
    request(id, "tools/call", json!({"name": tool, "arguments": arguments}))
}

pub struct Weather {
    pub client: Process,
    pub server: u32,
    requests: usize,
}

impl Weather {
    pub fn start(site: &Site) -> Self {
        let mut client = Process::spawn(
            cmd!(PYTHON, script(site), "client").uid(NOBODY).gid(NOBODY).current_dir("/"),
        );
        Self { server: client.wait_line("server ").parse().unwrap(), client, requests: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.client.pid()
    }

    /// Three messages; the next request has the id 2.
    pub fn handshake(&mut self) {
        self.requests += 1;
        self.send(&initialize());
        self.wait_reply();
        self.send(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
    }

    pub fn list_tools(&mut self) {
        self.requests += 1;
        self.send(&request(self.requests, "tools/list", json!({})));
        self.wait_reply();
    }

    pub fn call(&mut self, tool: &str, arguments: Value) {
        self.begin(tool, arguments);
        self.wait_reply();
    }

    /// Calls without waiting.
    pub fn begin(&mut self, tool: &str, arguments: Value) {
        self.requests += 1;
        self.send(&tool_call(self.requests, tool, arguments));
    }

    pub fn wait_reply(&mut self) {
        self.client.wait_line(&format!("reply {}.", self.requests));
    }

    /// Has the client hold a message that it never sends.
    pub fn keep(&mut self, message: &str) {
        self.client.send(format!("keep {}\n", hex::encode(message)));
        self.client.wait_line("kept");
    }

    fn send(&mut self, message: &str) {
        self.client.send(format!("send {}\n", hex::encode(message)));
    }
}
