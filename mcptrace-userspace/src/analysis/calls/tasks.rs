//! What messages say about tasks: calls whose receiver answers at once that it has begun, and gives the result later.
//!
//! In revision 2025-11-25 the first answer holds a `task` object and `tasks/result` fetches the result. In the
//! extension that replaced it, the answer has `"resultType":"task"` and a finished task holds its own result.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{Call, Outcome};
use crate::protocol::json;

/// A reply that only announces a task is short, so longer ones need not be searched.
const MAX_ANNOUNCEMENT: usize = 64 << 10;

/// The task that a reply announces in place of a result.
pub(super) fn announced(reply: &[u8]) -> Option<&[u8]> {
    static TASK_ID: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"taskId\""));
    TASK_ID.find(Some(reply).filter(|reply| reply.len() <= MAX_ANNOUNCEMENT)?)?;
    let result = json::get(reply, &["result"])?;
    match json::get(result, &["resultType"]) {
        Some(kind) if json::is_string(kind, "task") => Some(result),
        _ => json::get(result, &["task"]).filter(|_| json::get(result, &["content"]).is_none()),
    }
}

pub(super) fn id(task: &[u8]) -> Option<String> {
    json::get(task, &["taskId"]).and_then(json::string).map(String::from)
}

/// Whether a task's status says that it is over.
pub(super) fn is_over(task: &[u8]) -> bool {
    let status = json::get(task, &["status"]).and_then(json::string);
    matches!(status.as_deref(), Some("completed" | "failed" | "cancelled"))
}

/// Gives a call the outcome of its task, which is over.
pub(super) fn conclude(call: &mut Call, task: &[u8]) {
    let member = |name| json::get(task, &[name]).filter(|value| *value != b"null");
    let status = member("status").and_then(json::string);
    call.set_detail(member("statusMessage"));
    let outcome = match (status.as_deref(), member("error"), member("result")) {
        (Some("cancelled"), ..) => Outcome::Cancelled,
        (Some("failed"), Some(error), _) => call.read_error(error),
        (.., Some(result)) if json::get(result, &["isError"]) == Some(b"true") => {
            call.read_tool_error(result)
        }
        (Some("failed"), ..) if call.is("tools/call") => Outcome::ToolError,
        (Some("failed"), ..) => Outcome::Error,
        _ => {
            call.detail = None;
            Outcome::Ok
        }
    };
    call.outcome = Some(outcome);
}
