//! What messages say about tasks: calls whose receiver answers at once that it has begun, and gives the result later.
//!
//! In revision 2025-11-25 the first answer holds a `task` object and `tasks/result` fetches the result. In the
//! extension that replaced it, the answer has `"resultType":"task"` and a finished task holds its own result.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::call::Pause;
use super::open::{MAX_SEARCHED, Open};
use super::{Call, Outcome};
use crate::evidence::Transport;
use crate::protocol::json;

/// A reply that only announces a task is short, so longer ones need not be searched.
const MAX_ANNOUNCEMENT: usize = 64 << 10;

/// Makes a call wait for the task that its reply announces, if it does, and gives what the call then waits for.
#[inline]
pub(super) fn begin(open: &Open, call: &mut Call, reply: &[u8]) -> Option<u64> {
    let task = announced(reply).filter(|_| call.outcome == Some(Outcome::Ok))?;
    let id = json::get(task, &["taskId"]).and_then(json::string)?;
    call.task = Some(id.to_string());
    if is_over(task) {
        conclude(call, task);
        return None;
    }
    call.weight += id.len() as u64;
    (call.outcome, call.pause) = (None, Some(Pause::Task));
    Some(key(open, &id))
}

/// Takes out the call whose task is over, with its outcome. `news` is a notification or an answered request about the
/// task, and `task` what that holds.
pub(super) fn finish(open: &mut Open, news: &Call, task: &[u8]) -> Option<Box<Call>> {
    let is_result = news.is("tasks/result");
    let id = news.about_task.as_ref().filter(|_| is_result || is_over(task))?;
    // Where the protocol has no sessions, a task may be asked after on another connection.
    let is_http = |call: &Call| call.transport == Some(Transport::Http);
    let elsewhere = || {
        let mut others = open.all().take(if is_http(news) { MAX_SEARCHED } else { 0 });
        others.find(|(_, call)| is_http(call) && call.task.as_ref() == Some(id))
    };
    let (found, _) = open.waiting(&news.session, key(open, id)).next().or_else(elsewhere)?;
    let mut call = open.remove(found)?;
    if is_result {
        (call.outcome, call.error_code) = (news.outcome, news.error_code);
        call.detail = news.detail.clone();
    } else {
        conclude(&mut call, task);
    }
    Some(call)
}

fn key(open: &Open, id: &str) -> u64 {
    open.hash(("task", id))
}

/// The task that a reply announces in place of a result.
fn announced(reply: &[u8]) -> Option<&[u8]> {
    static TASK_ID: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"taskId\""));
    TASK_ID.find(Some(reply).filter(|reply| reply.len() <= MAX_ANNOUNCEMENT)?)?;
    let result = json::get(reply, &["result"])?;
    match json::get(result, &["resultType"]) {
        Some(kind) if json::is_string(kind, "task") => Some(result),
        _ => json::get(result, &["task"]).filter(|_| json::get(result, &["content"]).is_none()),
    }
}

/// Whether a task's status says that it is over.
fn is_over(task: &[u8]) -> bool {
    let status = json::get(task, &["status"]).and_then(json::string);
    matches!(status.as_deref(), Some("completed" | "failed" | "cancelled"))
}

/// Gives a call the outcome of its task, which is over.
fn conclude(call: &mut Call, task: &[u8]) {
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
