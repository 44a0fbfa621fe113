//! Real agents, run by `workloads/agents/run.py` against a mock model, in namespaces of their own.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Run, Truth, binary, cmd, paths, read_records};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agent {
    Gemini,
    Codex,
    Opencode,
    OpenaiAgents,
}

impl Agent {
    pub const ALL: [Self; 4] = [Self::Gemini, Self::Codex, Self::Opencode, Self::OpenaiAgents];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gemini => "gemini",
            Self::Codex => "codex",
            Self::Opencode => "opencode",
            Self::OpenaiAgents => "openai-agents",
        }
    }
}

/// One run of an agent, and the folder that it leaves its logs in.
pub struct AgentRun {
    agent: Agent,
    options: Vec<String>,
    folder: TempDir,
}

impl AgentRun {
    /// `options` are those of `run.py`, such as `--calls 40` or `--hold`.
    #[track_caller]
    pub fn new(agent: Agent, options: &[&str]) -> Self {
        paths::installed(if agent == Agent::OpenaiAgents { "openai-agents" } else { "agents" });
        let options = options.iter().map(ToString::to_string).collect();
        Self { agent, options, folder: TempDir::new().expect("a temporary folder") }
    }

    /// A file or folder of the run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs the agent untraced. Arguments that are added go before the agent's own command.
    pub fn command(&self) -> Command {
        let script = paths::workload("agents/run.py");
        let mut run = cmd!("python3", script, self.agent.name(), "--folder", self.folder.path());
        run.env("MCPTRACE_CACHE", paths::cache()).args(&self.options).arg("--");
        run
    }

    /// Runs the agent under `mcptrace live OPTIONS --`. The remote servers and the model are not traced.
    pub fn traced_command(&self, options: &[&str]) -> Command {
        let mut run = self.command();
        run.arg(binary()).args(["live", "-o"]).arg(self.evidence()).args(options).arg("--");
        run
    }

    /// Runs [`Self::traced_command`] to its end, and gives the records.
    #[track_caller]
    pub fn trace(&self, options: &[&str]) -> Vec<Value> {
        Run::of(&mut self.traced_command(options)).ok();
        read_records(self.evidence())
    }

    pub fn evidence(&self) -> PathBuf {
        self.path("live.jsonl")
    }

    /// The log that a server kept of its wire: `files` (stdio), `plain` (HTTP) or `secure` (HTTPS).
    #[track_caller]
    pub fn truth(&self, server: &str) -> Truth {
        Truth::read(&self.path(server))
    }
}
