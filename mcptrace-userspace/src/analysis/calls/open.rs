//! The calls that wait for an answer, within a budget of memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::ops::RangeInclusive;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::Call;
use crate::evidence::{Direction, Message, SessionId};
use crate::protocol::{Id, json};

/// The hash of the session, the hash of what the call waits for, and the call's `seq`. Hashes keep an id of any
/// length cheap, and are seeded at random, so a file cannot be made to collide.
pub type Key = (u64, u64, u64);

/// Calls that share an id are looked at this far, oldest first.
const MAX_ALIKE: usize = 16;
/// How many open calls are looked through for one that has no key, so that no message costs more.
pub const MAX_SEARCHED: usize = 512;

#[derive(Default)]
pub struct Open {
    calls: BTreeMap<Key, Box<Call>>,
    by_progress: HashMap<u64, Key>,
    hasher: RandomState,
    pub weight: u64,
}

impl Open {
    pub fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    pub fn insert(&mut self, waits_for: u64, call: Box<Call>) -> &Call {
        let mut key = (self.hash(&call.session), waits_for, call.seq);
        // Only an edited file repeats a `seq`.
        if self.calls.contains_key(&key) {
            let last = self.calls.range(key..=(key.0, key.1, u64::MAX)).next_back();
            key.2 = last.map_or(0, |(last, _)| last.2.wrapping_add(1));
        }
        self.by_progress.extend(call.progress_key.map(|token| (token, key)));
        self.weight += call.weight;
        self.calls.entry(key).or_insert(call)
    }

    pub fn remove(&mut self, key: Key) -> Option<Box<Call>> {
        let call = self.calls.remove(&key)?;
        if let Some(token) =
            call.progress_key.filter(|token| self.by_progress.get(token) == Some(&key))
        {
            self.by_progress.remove(&token);
        }
        self.weight -= call.weight;
        Some(call)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Call> {
        self.calls.get_mut(&key).map(Box::as_mut)
    }

    pub fn with_progress(&self, token: u64) -> Option<Key> {
        self.by_progress.get(&token).copied()
    }

    pub fn waiting(
        &self,
        session: &Option<SessionId>,
        waits_for: u64,
    ) -> impl Iterator<Item = (Key, &Call)> {
        let session = self.hash(session);
        self.range((session, waits_for, 0)..=(session, waits_for, u64::MAX)).take(MAX_ALIKE)
    }

    /// The open call that was sent in this direction under this id, or failing that, under the id in another type.
    pub fn find(
        &self,
        session: &Option<SessionId>,
        direction: &Option<Direction>,
        id: &Id,
        exchange: Option<u64>,
    ) -> Option<Key> {
        let calls = self.waiting(session, self.hash(id.text()));
        calls
            .filter(|(_, call)| {
                call.direction == *direction || call.direction.is_none() || direction.is_none()
            })
            .min_by_key(|(_, call)| {
                (
                    call.id.as_ref().map(Id::is_string) != Some(id.is_string()),
                    call.exchange != exchange,
                )
            })
            .map(|(key, _)| key)
    }

    pub fn progress_key(&self, message: &Message, asked: Option<Direction>, token: &[u8]) -> u64 {
        self.hash((&message.session, asked, Id::from_token(token)))
    }

    /// What a call that needs input waits for: the same request, with the state that the server gave.
    pub fn input_key(&self, call: &Call, state: Option<&[u8]>) -> u64 {
        self.hash((&call.method, &call.name, &call.uri, state.and_then(json::string)))
    }

    pub fn in_session(&self, session: &Option<SessionId>) -> impl Iterator<Item = (Key, &Call)> {
        let session = self.hash(session);
        self.range((session, 0, 0)..=(session, u64::MAX, u64::MAX))
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = (Key, &Call)> {
        self.calls.iter().map(|(key, call)| (*key, &**call))
    }

    fn range(&self, keys: RangeInclusive<Key>) -> impl Iterator<Item = (Key, &Call)> {
        self.calls.range(keys).map(|(key, call)| (*key, &**call))
    }
}

/// The keys of some calls, oldest first.
pub fn by_age<'a>(calls: impl Iterator<Item = (Key, &'a Call)>) -> Vec<Key> {
    let mut keys: Vec<_> = calls.map(|(key, _)| key).collect();
    keys.sort_by_key(|key| key.2);
    keys
}
