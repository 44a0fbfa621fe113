//! The HTTP exchanges of a connection. Where both ends are traced, they share one value for each exchange.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::outbox::Body;
use super::sessions;
use crate::protocol::Id;
use crate::protocol::http::{Head, Key};

/// More exchanges than a connection has under way.
const MAX_OPEN: usize = 4096;

#[derive(Default)]
pub struct Exchange {
    pub request: Option<Box<Head>>,
    pub response: Option<Box<Head>>,
    /// The side of the connection that sent the request.
    pub client: Option<usize>,
    /// The JSON-RPC requests in the HTTP request.
    pub ids: Vec<Id>,
    pub resumable: bool,
    pub ended: bool,
    /// Whether a gap has been written for it.
    pub missed: bool,
    pub session: Option<sessions::Key>,
    /// Its number in the evidence, once it has one.
    pub number: Option<u64>,
    /// Whether its response has had its turn to be written.
    pub responded: bool,
    /// A gap from before it was known to belong to a session.
    pub unreported: Option<Body>,
}

impl Exchange {
    pub fn status(&self) -> Option<u16> {
        self.response.as_ref()?.status
    }
}

pub type Shared = Rc<RefCell<Exchange>>;

#[derive(Default)]
pub struct Exchanges {
    /// By side. After a late attach, the two sides count HTTP/1 exchanges differently.
    open: [BTreeMap<Key, Shared>; 2],
    /// Requests that only this side has seen so far, by hash.
    unmatched: [VecDeque<(u64, Shared)>; 2],
    /// By side, the exchange that ended last.
    closed: [Option<Key>; 2],
    /// The session that the connection last carried.
    pub session: Option<sessions::Key>,
}

impl Exchanges {
    pub fn get(&mut self, side: usize, key: Key) -> Shared {
        let open = &mut self.open[side];
        if open.len() > MAX_OPEN {
            open.pop_first();
        }
        open.entry(key).or_default().clone()
    }

    /// The exchange that a request's head opens: the other side's, if that has seen the same head.
    pub fn request(&mut self, side: usize, key: Key, hash: u64, two_sided: bool) -> Shared {
        if let Some(at) = self.unmatched[1 - side].iter().position(|entry| entry.0 == hash)
            && let Some((_, exchange)) = self.unmatched[1 - side].drain(..=at).next_back()
        {
            self.open[side].insert(key, exchange.clone());
            return exchange;
        }
        let exchange = self.get(side, key);
        let unmatched = &mut self.unmatched[side];
        // A request that has been answered has been read, so the other side will not see it any more.
        while unmatched.len() > MAX_OPEN
            || !two_sided && unmatched.front().is_some_and(|entry| entry.1.borrow().ended)
        {
            unmatched.pop_front();
        }
        unmatched.push_back((hash, exchange.clone()));
        exchange
    }

    /// Forgets an exchange once the next has ended too: a server may refuse a request before it has read it.
    pub fn close(&mut self, side: usize, key: Key) {
        if let Some(earlier) = self.closed[side].replace(key).filter(|earlier| *earlier != key) {
            self.open[side].remove(&earlier);
        }
    }

    pub fn drain(&mut self, side: usize) -> impl Iterator<Item = Shared> + use<> {
        std::mem::take(&mut self.open[side]).into_values()
    }
}
