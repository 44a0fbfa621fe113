//! Pairs messages found in memory, which have no session, no time and no order.
//!
//! Ids repeat between sessions and directions, so a reply is joined to a request only where neither could belong to
//! anything else that was found.

use foldhash::{HashMap, HashSet};

use super::fallbacks::is_plain_refusal;
use super::{Call, Ending, Outcome};
use crate::protocol::Id;

/// More messages than this under one id are many sessions' worth, and are left apart.
const MAX_RIVALS: usize = 64;

#[derive(Default)]
pub struct Found {
    by_id: HashMap<Id, Vec<Call>>,
    /// Processes that share a pipe, the lower pid first.
    peers: HashSet<(u32, u32)>,
}

impl Found {
    pub fn add_peers(&mut self, pid: u32, peers: &[u32]) {
        self.peers.extend(peers.iter().map(|&peer| (pid.min(peer), pid.max(peer))));
    }

    pub fn add(&mut self, id: Id, call: Call) -> &Call {
        let calls = self.by_id.entry(id).or_insert_with(|| Vec::with_capacity(2));
        calls.push(call);
        &calls[calls.len() - 1]
    }

    /// Every call, in the order of the evidence.
    pub fn pair(&mut self) -> Vec<Call> {
        let mut calls = Vec::new();
        for mut rivals in std::mem::take(&mut self.by_id).into_values() {
            for (request, reply) in self.pairs(&rivals) {
                let reply = std::mem::take(&mut rivals[reply]);
                join(&mut rivals[request], reply);
            }
            calls.extend(rivals.into_iter().filter(|call| call.kind.is_some()));
        }
        for call in &mut calls {
            call.outcome.get_or_insert(Outcome::Unknown);
        }
        calls.sort_by_key(|call| call.seq);
        calls
    }

    fn pairs(&self, rivals: &[Call]) -> Vec<(usize, usize)> {
        if rivals.len() > MAX_RIVALS {
            return Vec::new();
        }
        let only_match = |index: usize| {
            let mut matches =
                (0..rivals.len()).filter(|&other| self.may_pair(&rivals[index], &rivals[other]));
            matches.next().filter(|_| matches.next().is_none())
        };
        let requests = (0..rivals.len()).filter(|&index| rivals[index].is_request());
        let pairs = requests.filter_map(|request| Some((request, only_match(request)?)));
        pairs.filter(|&(request, reply)| only_match(reply) == Some(request)).collect()
    }

    fn may_pair(&self, one: &Call, other: &Call) -> bool {
        let near = |a: u32, b: u32| a == b || self.peers.contains(&(a.min(b), a.max(b)));
        let mut owners = one.pids.iter().take(MAX_RIVALS);
        one.is_request() != other.is_request()
            && (one.pids.is_empty()
                || other.pids.is_empty()
                || owners.any(|&a| other.pids.iter().take(MAX_RIVALS).any(|&b| near(a, b))))
    }
}

fn join(request: &mut Call, reply: Call) {
    request.ending = Some(Ending { seq: reply.seq, time: None, answered: true });
    request.size = request.size.saturating_add(reply.size);
    (request.outcome, request.error_code, request.detail) =
        (reply.outcome, reply.error_code, reply.detail);
    request.pids.extend(reply.pids);
    request.pids.sort_unstable();
    request.pids.dedup();
    if is_plain_refusal(request) {
        request.outcome = Some(Outcome::Fallback);
    }
}
