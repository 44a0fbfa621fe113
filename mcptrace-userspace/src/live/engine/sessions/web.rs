//! Sessions over HTTP, which run over any number of connections.
//!
//! `Mcp-Session-Id` or the legacy endpoint names a session. The stateless form has neither, so there a request joins
//! the session of the same client and URL, unless its id shows that it is another client's.

use std::collections::{HashSet, VecDeque};
use std::io;

use foldhash::HashMap;

use super::session::{Session, fingerprint, opens, proves};
use super::{CANDIDATES, Context, Key, Sessions, pass_gap};
use crate::evidence::{Close, Digest, Direction, Http, Message, Record, Role, Transport};
use crate::live::engine::connections::Place;
use crate::live::engine::exchanges::{Exchange, Shared};
use crate::live::engine::outbox::{Body, Item};
use crate::live::engine::processes::Processes;
use crate::live::event::{READ, WRITE};
use crate::protocol::http::Head;
use crate::protocol::{Kind, json, mcp};

/// Nothing says when an HTTP session ends, so the one that has been idle longest is forgotten past this many.
const MAX_SESSIONS: usize = 16384;
const MAX_USED_IDS: usize = 4096;

type Token = [u8; 32];

#[derive(Default)]
pub struct Web {
    by_token: HashMap<Token, Key>,
    /// In order of creation.
    keys: VecDeque<Key>,
    last_exchange: u64,
}

impl Web {
    /// The sessions that a request with no name may join, oldest first.
    fn latest(&self) -> impl Iterator<Item = Key> {
        self.keys.iter().rev().take(CANDIDATES).rev().copied()
    }

    pub fn forget(&mut self, session: &Session) {
        if let Some(token) = session.web.as_ref().and_then(|identity| identity.token) {
            self.by_token.remove(&token);
        }
    }
}

/// What tells one HTTP session from another.
#[derive(Default)]
pub struct Identity {
    token: Option<Token>,
    /// A hash of the host, the URL, the user agent and the credential.
    client: Option<Token>,
    /// Kept only while it has no token, and is among the latest.
    used_ids: HashSet<u64>,
    /// Whether it has had traffic since it was last considered for eviction.
    touched: bool,
}

/// The client's and the server's side of an exchange.
struct Ends {
    pids: [Option<u32>; 2],
    addresses: [Option<std::net::SocketAddr>; 2],
    tls: bool,
    /// The session that the connection last carried.
    last: Option<Key>,
}

fn session_token(head: &Head, request: Option<&Head>) -> Option<Token> {
    let host = request.and_then(|request| request.header("host")).unwrap_or_default();
    Some(Digest::of(format!("{host} {}", head.header("mcp-session-id")?).as_bytes()).0)
}

fn client_token(request: &Head) -> Option<Token> {
    let parts =
        (request.header("host"), request.target?, request.header("user-agent"), request.credential);
    Some(Digest::of(format!("{parts:?}").as_bytes()).0)
}

impl Sessions {
    pub(super) fn take_http(&mut self, mut item: Item, context: &mut Context) -> io::Result<()> {
        let shared = item.exchange.get_or_insert_with(Shared::default).clone();
        let mut exchange = shared.borrow_mut();
        let client = *exchange.client.get_or_insert_with(|| self.guess_client(&item, context));
        let Some(ends) = ends(Place { side: client, ..item.link }, context) else { return Ok(()) };
        let known = exchange.session.filter(|key| self.all.contains_key(key));
        let responded = exchange.responded;
        exchange.responded |= matches!(item.body, Body::Response);
        let Some(key) = known.or_else(|| self.resolve(&item, &exchange, &ends, context.processes))
        else {
            let gap = pass_gap(item, context.sink)?
                .filter(|item| matches!(item.record(), Some(Record::Gap(_))));
            exchange.unreported = exchange.unreported.take().or(gap.map(|item| item.body));
            return Ok(());
        };
        exchange.session = Some(key);
        exchange.number.get_or_insert_with(|| {
            self.web.last_exchange += 1;
            self.web.last_exchange
        });
        if let Some(connection) = context.connections.get_mut(item.link.connection) {
            connection.exchanges.session = Some(key);
        }
        let named =
            exchange.request.as_ref().is_some_and(|head| head.header("mcp-session-id").is_some());
        let like =
            |body| Item { exchange: Some(shared.clone()), ..Item::new(item.link, item.time, body) };
        let gap = exchange.unreported.take().map(like);
        // A refusal that came ahead of its request is given again after it, to show against the call.
        let refused =
            client == item.link.side && item.message().is_some() && exchange.status() >= Some(300);
        let response = (responded && (known.is_none() || refused)).then(|| like(Body::Response));
        drop(exchange);
        let items = if refused { [gap, Some(item), response] } else { [gap, response, Some(item)] };
        for mut item in items.into_iter().flatten() {
            if self.absorb(key, &mut item, &shared.borrow(), &ends, context) {
                let proves = !self.is_proven(Some(key)) && (named || proves(&item));
                self.deliver(key, item, proves, context)?;
            }
        }
        Ok(())
    }

    /// The client's side of an exchange whose heads were not seen.
    fn guess_client(&self, item: &Item, context: &Context) -> usize {
        let session = context.connections.get(item.link.connection).and_then(|connection| {
            let server = self.all.get(&connection.exchanges.session?)?.addresses[1].as_deref();
            connection
                .ends
                .iter()
                .position(|end| end.address.is_some_and(|at| Some(&*at.to_string()) != server))
        });
        let method = item.message().and_then(|message| message.method.as_deref());
        let upward = method.and_then(mcp::direction_of) == Some(Direction::ToServer);
        session.unwrap_or(if upward { item.link.side } else { 1 - item.link.side })
    }

    /// Updates a session from an item, and turns a marker into its record. False if there is nothing to write.
    fn absorb(
        &mut self,
        key: Key,
        item: &mut Item,
        exchange: &Exchange,
        ends: &Ends,
        context: &Context,
    ) -> bool {
        let Some(session) = self.all.get_mut(&key) else { return false };
        // A server with several workers keeps its first one here; each message names its own.
        (0..2).for_each(|way| {
            session.set_pid(way, session.pids[way].or(ends.pids[way]), context.processes)
        });
        let status = exchange.status();
        let mut token = None;
        let wanted = match &item.body {
            Body::Response => {
                token = exchange
                    .response
                    .as_ref()
                    .and_then(|head| session_token(head, exchange.request.as_deref()));
                if status >= Some(300) {
                    exchange.ids.iter().for_each(|id| session.settle(0, id));
                }
                item.body = http_record(exchange).into();
                true
            }
            Body::Endpoint(target) => {
                token = Some(*target);
                false
            }
            Body::End => {
                let ids: Vec<_> =
                    exchange.ids.iter().filter(|id| session.awaits(0, id)).cloned().collect();
                let by_client = exchange.client == Some(item.link.side);
                let legacy = session.record.transport == Some(Transport::Sse);
                let is_stream = exchange
                    .request
                    .as_ref()
                    .is_some_and(|head| head.method.as_deref() == Some("GET"));
                // A server may close a stream that has event ids, for the client to resume.
                let cut_short = !ids.is_empty()
                    && !legacy
                    && status != Some(202)
                    && (by_client || !exchange.resumable);
                let (by, pid) = if by_client {
                    (Role::Client, ends.pids[0])
                } else {
                    (Role::Server, ends.pids[1])
                };
                let close = Close {
                    direction: Some(Direction::ToClient),
                    by: Some(by),
                    pid,
                    ..Close::default()
                };
                item.body =
                    if legacy { close } else { Close { exchange: exchange.number, ids, ..close } }
                        .into();
                cut_short || legacy && is_stream && status == Some(200)
            }
            // The legacy transport acknowledges each message with a word of text.
            Body::Record(record) => {
                !(matches!(**record, Record::Noise(_))
                    && status == Some(202)
                    && exchange.client != Some(item.link.side))
            }
            Body::Close { .. } => false,
        };
        let Some(identity) = &mut session.web else { return wanted };
        identity.touched = true;
        if let Some(id) = item
            .message()
            .filter(|message| message.kind == Kind::Request && identity.token.is_none())
            .and_then(|m| m.id.as_ref())
        {
            if identity.used_ids.len() >= MAX_USED_IDS {
                identity.used_ids.clear();
            }
            identity.used_ids.insert(fingerprint(0, id));
        }
        if let Some(token) = token.filter(|_| identity.token.is_none()) {
            identity.token = Some(token);
            self.web.by_token.insert(token, key);
        }
        wanted
    }

    /// The session of an exchange's first item; `None` while nothing shows that it could be MCP.
    fn resolve(
        &mut self,
        item: &Item,
        exchange: &Exchange,
        ends: &Ends,
        processes: &Processes,
    ) -> Option<Key> {
        let request = exchange.request.as_deref();
        let token = request.and_then(|head| session_token(head, request));
        let named = token
            .or(request.and_then(|head| head.target))
            .and_then(|token| self.web.by_token.get(&token));
        if let Some(key) = named {
            return Some(*key);
        }
        if token.is_some() || matches!(item.body, Body::Endpoint(_)) {
            let transport = if token.is_some() { Transport::Http } else { Transport::Sse };
            return Some(self.open_web(transport, Identity { token, ..Identity::default() }, ends));
        }
        let Some(message) = item.message() else {
            // Without a head, only the connection can say whose a gap or a fragment is.
            return ends.last.filter(|_| request.is_none() && item.record().is_some());
        };
        if message.method.as_ref().is_some_and(|method| mcp::is_foreign(method, message.bytes())) {
            return None;
        }
        let client = request.filter(|_| !exchange.missed).and_then(client_token);
        self.likeliest(message, client, ends, processes).or_else(|| {
            let path = request
                .and_then(|head| head.path.as_deref())
                .unwrap_or_default()
                .to_ascii_lowercase();
            let legacy = path.replace('_', "").contains("sessionid=");
            let identity = Identity { client, ..Identity::default() };
            Some(self.open_web(
                if legacy { Transport::Sse } else { Transport::Http },
                identity,
                ends,
            ))
        })
    }

    /// The session that a message with no session name fits best. `client` is `None` where the head is not known.
    fn likeliest(
        &self,
        message: &Message,
        client: Option<Token>,
        ends: &Ends,
        processes: &Processes,
    ) -> Option<Key> {
        let name = mcp::request_meta(message.bytes(), "clientInfo")
            .and_then(|info| json::get_string(info, &["name"]));
        let server = ends.addresses[1].map(|address| address.to_string());
        let score = |key: Key| {
            let session = self.all.get(&key)?;
            let identity = session.web.as_ref()?;
            let same_connection = ends.last == Some(key);
            let same_process = session.pids[0]
                .zip(ends.pids[0])
                .map(|(a, b)| a == b && !session.is_replaced(0, processes));
            let same_client = match (client, identity.client) {
                (Some(a), Some(b)) => a == b && identity.token.is_none(),
                (Some(_), None) => identity.token.is_none() && session.addresses[1] == server,
                (None, _) => session.addresses[1] == server,
            };
            let renamed = name
                .as_deref()
                .zip(session.record.client.name.as_deref())
                .is_some_and(|(a, b)| a != b);
            if !same_client || renamed || same_process == Some(false) {
                return None;
            }
            let asked = message.id.as_ref().is_some_and(|id| session.awaits(0, id));
            if message.kind == Kind::Request {
                let used = message
                    .id
                    .as_ref()
                    .is_some_and(|id| identity.used_ids.contains(&fingerprint(0, id)));
                let stranger = used && !same_connection && same_process.is_none();
                if asked || session.established && (opens(message) || stranger) {
                    return None;
                }
            }
            Some((asked, same_connection))
        };
        match ends.last.filter(|key| message.kind == Kind::Request && score(*key).is_some()) {
            None => self
                .web
                .latest()
                .chain(ends.last)
                .filter_map(|key| Some((score(key)?, key)))
                .max_by_key(|found| found.0)
                .map(|found| found.1),
            found => found,
        }
    }

    fn open_web(&mut self, transport: Transport, identity: Identity, ends: &Ends) -> Key {
        while self.web.keys.len() >= MAX_SESSIONS
            && let Some(oldest) = self.web.keys.pop_front()
        {
            let identity = self.all.get_mut(&oldest).and_then(|session| session.web.as_mut());
            if identity.is_some_and(|identity| std::mem::take(&mut identity.touched)) {
                self.web.keys.push_back(oldest);
            } else {
                self.remove(oldest);
            }
        }
        let mut session = Session::new(transport, ends.tls);
        session.addresses =
            ends.addresses.map(|address| address.map(|address| address.to_string()));
        let token = identity.token;
        (session.upward, session.web) = (Some(0), Some(identity));
        let key = self.create(session);
        self.web.keys.push_back(key);
        let passed = self.web.keys.iter().rev().nth(CANDIDATES);
        if let Some(identity) = passed.and_then(|key| self.all.get_mut(key)?.web.as_mut()) {
            identity.used_ids = HashSet::default();
        }
        self.web.by_token.extend(token.map(|token| (token, key)));
        key
    }
}

/// `client` is the client's end of the connection.
fn ends(client: Place, context: &Context) -> Option<Ends> {
    let connection = context.connections.get(client.connection)?;
    let sides = [client.side, 1 - client.side];
    Some(Ends {
        pids: sides.map(|side| {
            connection.links[side].pids[WRITE].or(connection.links[1 - side].pids[READ])
        }),
        addresses: sides.map(|side| connection.ends[side].address),
        tls: connection.tls,
        last: connection.exchanges.session,
    })
}

fn http_record(exchange: &Exchange) -> Http {
    let (request, response) = (exchange.request.as_deref(), exchange.response.as_deref());
    let headers = |head: Option<&Head>| head.map(|head| head.headers.clone()).unwrap_or_default();
    Http {
        exchange: exchange.number.unwrap_or_default(),
        version: if response.is_some_and(|head| head.http2) { "2" } else { "1.1" }.into(),
        method: request.and_then(|head| head.method.clone()),
        path: request.and_then(|head| head.path.clone()),
        status: response.and_then(|head| head.status),
        ids: exchange.ids.clone(),
        request_headers: headers(request),
        response_headers: headers(response),
        ..Http::default()
    }
}
