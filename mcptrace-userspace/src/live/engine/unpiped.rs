//! Notices servers whose standard streams are files or terminals, which are not captured.

use foldhash::{HashMap, HashSet};

use super::host::Host;
use crate::evidence::{Gap, GapReason};
use crate::live::event::Stream;
use crate::protocol::{Access, Kind, json, mcp};

#[derive(Default)]
pub struct Unpiped {
    /// By process, its standard input, where that is a pipe or socket and its standard output is not.
    lone_inputs: HashMap<u32, Stream>,
    /// The processes that have read MCP from a file or a terminal, and have not passed it on.
    readers: HashSet<u32>,
    reported: HashSet<u32>,
}

impl Unpiped {
    /// A process has run a program, or was there when the capture began.
    pub fn examine(&mut self, pid: u32, host: &dyn Host) {
        match host.descriptor(pid, 0).filter(|_| host.descriptor(pid, 1).is_none()) {
            Some(input) => self.lone_inputs.insert(pid, input),
            None => self.lone_inputs.remove(&pid),
        };
    }

    /// A process begins to read a stream. Gives the gap that is due if the stream turns out to carry requests.
    pub fn reads(&mut self, pid: u32, stream: Stream) -> Option<Gap> {
        (self.lone_inputs.get(&pid) == Some(&stream) && self.reported.insert(pid))
            .then(|| output_gap(pid))
    }

    /// Takes in the start of a read or write on a file or terminal. `is_server`: the process was sent MCP on a pipe.
    pub fn sample(
        &mut self,
        pid: u32,
        access: Access,
        bytes: &[u8],
        is_server: bool,
        host: &dyn Host,
    ) -> Option<Gap> {
        let method = json::get_string(bytes, &["method"]);
        if access == Access::Read {
            let is_mcp = |method: &str| {
                mcp::direction_of(method) == Some(mcp::Direction::ToServer)
                    && !mcp::is_foreign(method, bytes)
            };
            self.readers.extend(method.as_deref().is_some_and(is_mcp).then_some(pid));
            return None;
        }
        let kind = if method.is_some() { Kind::Request } else { Kind::Response };
        self.wrote(pid, &kind).or_else(|| {
            let is_unseen = kind.is_reply() && is_server && host.descriptor(pid, 1).is_none();
            (is_unseen && self.reported.insert(pid)).then(|| output_gap(pid))
        })
    }

    /// A process wrote a message. One that read requests from a file and writes requests only passes them on.
    pub fn wrote(&mut self, pid: u32, kind: &Kind) -> Option<Gap> {
        if self.readers.is_empty() || *kind == Kind::Notification {
            return None;
        }
        (self.readers.remove(&pid) && kind.is_reply()).then(|| input_gap(pid))
    }

    pub fn exited(&mut self, pid: u32) -> Option<Gap> {
        self.lone_inputs.remove(&pid);
        self.reported.remove(&pid);
        self.readers.remove(&pid).then(|| input_gap(pid))
    }

    pub fn finish(&mut self) -> Vec<Gap> {
        let mut pids: Vec<_> = self.readers.drain().collect();
        pids.sort_unstable();
        pids.into_iter().map(input_gap).collect()
    }
}

fn output_gap(pid: u32) -> Gap {
    let detail = "replies cannot be seen: the server's output is a terminal or a file; pipe it, as with | cat";
    Gap { pid: Some(pid), ..Gap::new(GapReason::OutputNotPiped, detail) }
}

fn input_gap(pid: u32) -> Gap {
    let detail = "requests cannot be seen: the server's input is a terminal or a file; pipe both its input and its \
                  output, as in: cat requests.jsonl | sudo mcptrace live -- SERVER | cat";
    Gap { pid: Some(pid), ..Gap::new(GapReason::InputNotPiped, detail) }
}
