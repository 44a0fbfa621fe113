//! What tells MCP from other users of JSON-RPC, and its client from its server.

use super::json;
use crate::code::code;

code! {
    /// Which way a message went.
    Direction {
        ToServer = "to_server",
        ToClient = "to_client",
    }
}

impl Direction {
    pub fn reverse(&self) -> Self {
        match self {
            Self::ToServer => Self::ToClient,
            Self::ToClient => Self::ToServer,
            other => other.clone(),
        }
    }
}

/// The one revision that allows batches.
pub const BATCH_REVISION: &str = "2025-03-26";

/// The way that a method of any revision goes, where it goes only one way.
pub fn direction_of(method: &str) -> Option<Direction> {
    match method {
        "initialize"
        | "server/discover"
        | "tools/list"
        | "tools/call"
        | "prompts/list"
        | "prompts/get"
        | "resources/list"
        | "resources/read"
        | "resources/templates/list"
        | "resources/subscribe"
        | "resources/unsubscribe"
        | "subscriptions/listen"
        | "completion/complete"
        | "logging/setLevel"
        | "notifications/initialized"
        | "notifications/roots/list_changed" => Some(Direction::ToServer),
        "sampling/createMessage"
        | "roots/list"
        | "elicitation/create"
        | "notifications/message"
        | "notifications/elicitation/complete"
        | "notifications/subscriptions/acknowledged"
        | "notifications/tools/list_changed"
        | "notifications/prompts/list_changed"
        | "notifications/resources/list_changed"
        | "notifications/resources/updated" => Some(Direction::ToClient),
        _ => None,
    }
}

/// Whether a message with this method shows, alone, that its session is MCP.
pub fn proves_mcp(method: &str, message: &[u8]) -> bool {
    match method {
        // LSP has an `initialize` with no version, and the Agent Client Protocol one with a number.
        "initialize" => json::get_string(message, &["params", "protocolVersion"]).is_some(),
        "notifications/progress" | "notifications/cancelled" | "notifications/tasks/status" => true,
        // A2A shares the `tasks/` methods, but not this parameter.
        _ if method.starts_with("tasks/") => json::get(message, &["params", "taskId"]).is_some(),
        _ => direction_of(method).is_some() || request_meta(message, "protocolVersion").is_some(),
    }
}

/// Whether a message with this method is known to belong to another protocol.
pub fn is_foreign(method: &str, message: &[u8]) -> bool {
    const PREFIXES: &[&str] = &[
        // The Language Server and Build Server protocols.
        "$/",
        "textDocument/",
        "workspace/",
        "window/",
        "client/",
        "telemetry/",
        "notebookDocument/",
        "callHierarchy/",
        "typeHierarchy/",
        "completionItem/",
        "codeLens/",
        "codeAction/",
        "inlayHint/",
        "documentLink/",
        "build/",
        "buildTarget/",
        // Ethereum.
        "eth_",
        "net_",
        "web3_",
        "engine_",
        "txpool_",
    ];
    match method {
        "initialized" => true,
        "initialize" => ["processId", "rootUri"]
            .iter()
            .any(|key| json::get(message, &["params", key]).is_some()),
        _ => PREFIXES.iter().any(|prefix| method.starts_with(prefix)),
    }
}

/// A reserved `_meta` entry of a request of the stateless revisions, such as `protocolVersion` or `clientInfo`.
pub fn request_meta<'a>(message: &'a [u8], name: &str) -> Option<&'a [u8]> {
    reserved_meta(json::get(message, &["params"])?, name)
}

/// A reserved `_meta` entry of a `params` or `result` object.
pub fn reserved_meta<'a>(object: &'a [u8], name: &str) -> Option<&'a [u8]> {
    json::members(json::get(object, &["_meta"])?).find_map(|(key, value)| {
        (json::string(key)?.strip_prefix("io.modelcontextprotocol/")? == name).then_some(value)
    })
}
