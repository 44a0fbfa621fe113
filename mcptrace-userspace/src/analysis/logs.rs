//! The latest lines that each server wrote to its standard error, to put beside the calls that they may explain.

use std::collections::VecDeque;

use super::calls::Call;
use super::masked::Masked;
use super::recent::Recent;
use super::secrets::Masker;
use crate::evidence::{Log, SessionId};

/// The lines that are kept for each server.
const MAX_LINES: usize = 20;

/// A stdio server writes for its one session. An HTTP server, or one that never had a session, has only its pid.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Writer {
    Session(SessionId),
    Process(u32),
}

fn writers(session: Option<&SessionId>, pid: Option<u32>) -> impl Iterator<Item = Writer> + use<> {
    session.cloned().map(Writer::Session).into_iter().chain(pid.map(Writer::Process))
}

/// Keeps a `T` for each line, with the line's `seq`.
pub struct Logs<T>(Recent<Writer, VecDeque<(u64, T)>, 256>);

impl<T> Default for Logs<T> {
    fn default() -> Self {
        Self(Recent::default())
    }
}

impl<T> Logs<T> {
    pub fn add(&mut self, seq: u64, log: &Log, line: impl FnOnce() -> T) {
        let writer = log.session.clone().map_or(Writer::Process(log.pid), Writer::Session);
        let lines = self.0.or_default(&writer);
        if lines.len() == MAX_LINES {
            lines.pop_front();
        }
        lines.push_back((seq, line()));
    }

    /// The lines of a call that has just ended: those written while it was open, or the last words of a server that
    /// it lost.
    pub fn of(&self, call: &Call) -> impl Iterator<Item = &T> {
        let writers = writers(call.session.as_ref(), call.server_pid).filter(|_| call.is_request());
        let lines = writers.filter_map(|writer| self.0.get(&writer)).flatten();
        lines.filter(|(seq, _)| *seq >= first_line(call)).map(|(_, line)| line)
    }

    /// Takes out the lines of a call, so that none is given twice.
    pub fn take_for(&mut self, call: &Call) -> Vec<T> {
        self.take(call.session.as_ref(), call.server_pid, first_line(call))
    }

    /// Takes out a server's lines from the record `since` on.
    pub fn take(&mut self, session: Option<&SessionId>, pid: Option<u32>, since: u64) -> Vec<T> {
        let mut taken = Vec::new();
        for writer in writers(session, pid) {
            let Some(lines) = self.0.get_mut(&writer) else { continue };
            let later = lines.drain(lines.partition_point(|(seq, _)| *seq < since)..);
            taken.extend(later.map(|(_, line)| line));
        }
        taken
    }
}

fn first_line(call: &Call) -> u64 {
    if call.lost_server { 0 } else { call.seq }
}

/// The start of a line, without its ending.
pub fn text(log: &Log, masker: Masker, length: usize) -> Masked {
    masker.start(log.bytes().trim_ascii_end(), length)
}
