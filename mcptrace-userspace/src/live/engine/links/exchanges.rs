//! The HTTP exchanges of a connection. Where both ends are traced, they share one value for each exchange.

use std::collections::{BTreeMap, VecDeque};

use crate::evidence::Gap;
use crate::live::engine::ids::Side;
use crate::live::engine::item::{Body, Exchange, SharedExchange};
use crate::live::engine::link::Link;
use crate::protocol::http::{Key, Part};
use crate::protocol::{Access, Pair, Two};

/// More exchanges than a connection has under way.
const MAX_OPEN: usize = 4096;

#[derive(Default)]
pub struct Exchanges {
    /// After a late attach, the two sides count HTTP/1 exchanges differently.
    open: Pair<Side, BTreeMap<Key, SharedExchange>>,
    /// Requests that only this side has seen so far, by hash.
    unmatched: Pair<Side, VecDeque<(u64, SharedExchange)>>,
    /// The exchange that ended last.
    closed: Pair<Side, Option<Key>>,
}

impl Exchanges {
    pub fn get(&mut self, side: Side, key: Key) -> SharedExchange {
        let open = &mut self.open[side];
        if open.len() > MAX_OPEN {
            open.pop_first();
        }
        open.entry(key).or_default().clone()
    }

    /// The exchange that a request's head opens: the other side's, if that has seen the same head.
    pub fn request(&mut self, side: Side, key: Key, hash: u64, two_sided: bool) -> SharedExchange {
        let theirs = &mut self.unmatched[side.opposite()];
        if let Some(at) = theirs.iter().position(|entry| entry.0 == hash)
            && let Some((_, exchange)) = theirs.drain(..=at).next_back()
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

    /// Gives an exchange that is ending. It is forgotten once the next has ended too, because a server may refuse a
    /// request before it has read it.
    pub fn close(&mut self, side: Side, key: Key) -> SharedExchange {
        if let Some(earlier) = self.closed[side].replace(key).filter(|earlier| *earlier != key) {
            self.open[side].remove(&earlier);
        }
        self.get(side, key)
    }

    pub fn drain(&mut self, side: Side) -> impl Iterator<Item = SharedExchange> + use<> {
        std::mem::take(&mut self.open[side]).into_values()
    }
}

/// Notes a part of an exchange that `pid` saw on `link`. Gives the body of an item, unless the other side gave it.
pub fn apply(
    exchange: &mut Exchange,
    part: Part,
    link: &Link,
    access: Access,
    pid: u32,
) -> Option<Body> {
    match part {
        Part::Head(head) if head.method.is_some() => {
            exchange.client = Some(link.id.side);
            exchange.request.get_or_insert(head);
            None
        }
        Part::Head(head) if head.status.is_some() && exchange.response.is_none() => {
            (exchange.client, exchange.response) = (Some(link.id.side.opposite()), Some(head));
            Some(Body::Response)
        }
        Part::Endpoint(url) if exchange.endpoint.as_deref() != Some(url.trim()) => {
            Some(Body::Endpoint(exchange.endpoint.insert(url.trim().into()).clone()))
        }
        Part::Resumable => {
            exchange.resumable = true;
            None
        }
        Part::End => (!std::mem::replace(&mut exchange.ended, true)).then_some(Body::End),
        Part::Missed(reason, detail) if !std::mem::replace(&mut exchange.missed, true) => {
            let peer = link.address(access.opposite()).map(|peer| peer.to_string());
            Some(Gap { pid: Some(pid), peer, ..Gap::new(reason.into(), detail) }.into())
        }
        _ => None,
    }
}
