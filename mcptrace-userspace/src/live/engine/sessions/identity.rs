//! Tells which session an HTTP exchange belongs to.
//!
//! `Mcp-Session-Id` or the legacy endpoint names a session, on one side of any proxy. The stateless form has neither,
//! so there a request joins the session of the same client and URL, unless its id shows that it is another client's.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use super::draft::Lane;
use super::session::{Basis, Session, fingerprint, opens};
use super::table::Table;
use crate::evidence::{Digest, Message, Record, Sink, Time, Transport};
use crate::live::engine::ids::{Party, SessionKey};
use crate::live::engine::item::Exchange;
use crate::live::engine::link::Link;
use crate::protocol::http::Head;
use crate::protocol::{Access, Kind, Pair, Two, json, mcp};

/// Nothing says when an HTTP session ends, so the one that has been idle longest is forgotten past this many.
const MAX_SESSIONS: usize = 16384;
const MAX_USED_IDS: usize = 4096;
/// How many of the latest sessions a request with no name is compared with.
const CANDIDATES: usize = 256;
/// More proxies than a session passes.
const MAX_HOPS: usize = 16;

pub const CLIENT: Lane = Lane::Opening;
pub const SERVER: Lane = Lane::Answering;

pub type Token = [u8; 32];

#[derive(Default)]
pub struct Identities {
    all: HashMap<SessionKey, Identity>,
    /// A proxy may keep a session's name, so one name can stand for a session on each side of it.
    by_token: HashMap<Token, Vec<SessionKey>>,
    /// In order of creation.
    keys: VecDeque<SessionKey>,
}

#[derive(Default)]
struct Identity {
    token: Option<Token>,
    /// A hash of the host, the URL, the user agent and the credential.
    client: Option<Token>,
    /// Kept only while it has no token, and is among the latest.
    used_ids: HashSet<u64>,
    /// Whether it has had traffic since it was last considered for eviction.
    touched: bool,
}

/// The client's and the server's end of a connection.
pub struct Ends {
    pub parties: Pair<Lane, Option<Party>>,
    pub addresses: Pair<Lane, Option<SocketAddr>>,
    pub tls: bool,
    /// The session that the connection last carried.
    pub last: Option<SessionKey>,
}

impl Ends {
    /// `requests` is the link that the client writes.
    pub fn of(requests: &Link, last: Option<SessionKey>) -> Self {
        let access = |lane| if lane == CLIENT { Access::Write } else { Access::Read };
        Self {
            parties: Pair::from_fn(|lane| {
                requests
                    .party(access(lane))
                    .or_else(|| requests.reverse().party(access(lane).opposite()))
            }),
            addresses: Pair::from_fn(|lane| requests.address(access(lane))),
            tls: requests.connection().tls,
            last,
        }
    }

    fn is_same(&self, lane: Lane, session: &Session) -> Option<bool> {
        self.parties[lane].zip(session.party(lane)).map(|(a, b)| a.is(&b))
    }

    /// How sure it is that the connection joins the same two parties as a session, and is not beyond a proxy from it.
    fn hop_score(&self, session: &Session) -> Option<u8> {
        let is_across = |lane: Lane| {
            self.parties[lane].zip(session.party(lane.opposite())).is_some_and(|(a, b)| a.is(&b))
        };
        let (address, known) = (self.addresses[SERVER], session.addresses[SERVER]);
        // A host name can have several addresses.
        let is_remote = |party: &dyn Fn(Lane) -> Option<Party>| {
            party(CLIENT).is_some() && party(SERVER).is_none()
        };
        let may_be_same_host = address.map(|address| address.port())
            == known.map(|address| address.port())
            && is_remote(&|lane| self.parties[lane])
            && is_remote(&|lane| session.party(lane));
        let same = [CLIENT, SERVER].map(|lane| self.is_same(lane, session) == Some(true));
        let score = 4 * u8::from(address == known) + 2 * u8::from(same[0]) + u8::from(same[1]);
        let is_proxied = !same.contains(&true) && Lane::BOTH.into_iter().any(is_across);
        // One process can be the client of two servers that share a name, as a gateway to two replicas is.
        let is_other_server = address != known && !same[1] && !may_be_same_host;
        (!is_proxied && !is_other_server).then_some(score)
    }
}

/// The name that a head gives its session. `request` is the exchange's.
pub fn session_token(head: &Head, request: Option<&Head>) -> Option<Token> {
    let host = request.and_then(|request| request.header("host")).unwrap_or_default();
    Some(Digest::of(format!("{host} {}", head.header("mcp-session-id")?).as_bytes()).0)
}

/// Whether a request's head alone shows that it is MCP's.
pub fn is_mcp_request(request: &Head) -> bool {
    ["mcp-session-id", "mcp-protocol-version", "mcp-method"]
        .iter()
        .any(|name| request.header(name).is_some())
}

fn client_token(request: &Head) -> Option<Token> {
    let parts =
        (request.header("host"), request.target?, request.header("user-agent"), request.credential);
    Some(Digest::of(format!("{parts:?}").as_bytes()).0)
}

/// What a new session would be.
pub struct Opening {
    transport: Transport,
    identity: Identity,
}

pub enum Resolution {
    Known(SessionKey),
    New(Opening),
}

impl Identities {
    /// The session of an exchange's first item; `None` while nothing shows that it could be MCP.
    /// `is_endpoint`: the item is the event that opens a legacy stream.
    pub fn resolve(
        &self,
        message: Option<&Message>,
        is_endpoint: bool,
        exchange: &Exchange,
        ends: &Ends,
        table: &Table,
    ) -> Option<Resolution> {
        let request = exchange.request.as_deref();
        let token = request.and_then(|head| session_token(head, request));
        let named = token
            .or(request.and_then(|head| head.target))
            .and_then(|token| self.by_token.get(&token));
        let scored = named
            .into_iter()
            .flatten()
            .filter_map(|key| Some((ends.hop_score(table.get(*key)?)?, *key)));
        let new = |transport, identity| Some(Resolution::New(Opening { transport, identity }));
        if let Some((_, key)) = scored.max() {
            return Some(Resolution::Known(key));
        }
        if token.is_some() || is_endpoint {
            let transport = if token.is_some() { Transport::Http } else { Transport::Sse };
            return new(transport, Identity { token, ..Identity::default() });
        }
        let message = message.filter(|message| {
            !message.method.as_ref().is_some_and(|method| mcp::is_foreign(method, message.bytes()))
        })?;
        let client = request.filter(|_| !exchange.missed).and_then(client_token);
        self.likeliest(message, client, ends, table).map(Resolution::Known).or_else(|| {
            let path = request
                .and_then(|head| head.path.as_deref())
                .unwrap_or_default()
                .to_ascii_lowercase();
            let legacy = path.replace('_', "").contains("sessionid=");
            new(
                if legacy { Transport::Sse } else { Transport::Http },
                Identity { client, ..Identity::default() },
            )
        })
    }

    /// A new session for a request whose body is no whole message, if the request is MCP's all the same.
    pub fn for_unreadable(record: &Record, request: &Head) -> Option<Resolution> {
        let is_mcp = match record {
            Record::Noise(noise) => {
                noise.method.as_ref().is_some_and(|method| mcp::proves_mcp(method, noise.bytes()))
            }
            _ => is_mcp_request(request),
        };
        let identity = Identity { client: client_token(request), ..Identity::default() };
        is_mcp.then_some(Resolution::New(Opening { transport: Transport::Http, identity }))
    }

    /// A new session for a legacy stream that was refused. It has a name that nothing uses, so no message joins it.
    pub fn for_refused_stream(request: &Head) -> Resolution {
        let client = client_token(request);
        let identity = Identity { client, token: client, ..Identity::default() };
        Resolution::New(Opening { transport: Transport::Sse, identity })
    }

    /// The latest session of the client that sent a request with no name and no readable message.
    pub fn by_client(&self, request: &Head, ends: &Ends, table: &Table) -> Option<SessionKey> {
        let client = client_token(request)?;
        self.latest().rev().find(|key| {
            self.all.get(key).is_some_and(|identity| identity.client == Some(client))
                && table.get(*key).is_some_and(|session| {
                    ends.hop_score(session).is_some()
                        && ends.is_same(CLIENT, session) != Some(false)
                })
        })
    }

    /// The sessions that a request with no name may join, oldest first.
    fn latest(&self) -> impl DoubleEndedIterator<Item = SessionKey> {
        self.keys.iter().rev().take(CANDIDATES).rev().copied()
    }

    /// The session that a message with no session name fits best. `client` is `None` where the head is not known.
    fn likeliest(
        &self,
        message: &Message,
        client: Option<Token>,
        ends: &Ends,
        table: &Table,
    ) -> Option<SessionKey> {
        let name = mcp::request_meta(message.bytes(), "clientInfo")
            .and_then(|info| json::get_string(info, &["name"]));
        let score = |key: SessionKey| {
            let (session, identity) = (table.get(key)?, self.all.get(&key)?);
            let (same_connection, same_process) =
                (ends.last == Some(key), ends.is_same(CLIENT, session));
            let same_server = session.addresses[SERVER] == ends.addresses[SERVER];
            let same_client = match (client, identity.client) {
                (Some(a), Some(b)) => {
                    a == b && identity.token.is_none() && ends.hop_score(session).is_some()
                }
                (Some(_), None) => identity.token.is_none() && same_server,
                (None, _) => same_server,
            };
            let renamed = name
                .as_deref()
                .zip(session.record.client.name.as_deref())
                .is_some_and(|(a, b)| a != b);
            if !same_client || renamed || same_process == Some(false) {
                return None;
            }
            let asked = message.id.as_ref().is_some_and(|id| session.awaits(CLIENT, id));
            if message.kind == Kind::Request {
                let used = message
                    .id
                    .as_ref()
                    .is_some_and(|id| identity.used_ids.contains(&fingerprint(CLIENT, id)));
                let stranger = used && !same_connection && same_process.is_none();
                if asked || session.established && (opens(message) || stranger) {
                    return None;
                }
            }
            Some((asked, same_connection))
        };
        ends.last.filter(|key| message.kind == Kind::Request && score(*key).is_some()).or_else(
            || {
                let scored =
                    self.latest().chain(ends.last).filter_map(|key| Some((score(key)?, key)));
                Some(scored.max_by_key(|found| found.0)?.1)
            },
        )
    }

    pub fn open(
        &mut self,
        Opening { transport, identity }: Opening,
        ends: &Ends,
        now: Time,
        table: &mut Table,
        sink: &mut dyn Sink,
    ) -> io::Result<SessionKey> {
        while self.keys.len() >= MAX_SESSIONS
            && let Some(oldest) = self.keys.pop_front()
        {
            if self
                .all
                .get_mut(&oldest)
                .is_some_and(|identity| std::mem::take(&mut identity.touched))
            {
                self.keys.push_back(oldest);
            } else {
                self.forget(oldest);
                table.remove(oldest, now, sink)?;
            }
        }
        let mut session = Session::new(transport, ends.tls);
        (session.addresses, session.upward) = (ends.addresses, Some(CLIENT));
        Lane::BOTH
            .into_iter()
            .for_each(|lane| session.propose(lane, ends.parties[lane], Basis::Reads));
        let (key, token) = (table.add(session), identity.token);
        log::debug!("{key:?} is a new HTTP session between {:?}", ends.addresses);
        self.all.insert(key, Identity { token: None, ..identity });
        self.keys.push_back(key);
        if let Some(identity) =
            self.keys.iter().rev().nth(CANDIDATES).and_then(|key| self.all.get_mut(key))
        {
            identity.used_ids = HashSet::default();
        }
        self.note(key, None, token);
        Ok(key)
    }

    fn forget(&mut self, key: SessionKey) {
        let Some(token) = self.all.remove(&key).and_then(|identity| identity.token) else { return };
        if let Some(keys) = self.by_token.get_mut(&token) {
            keys.retain(|known| *known != key);
            if keys.is_empty() {
                self.by_token.remove(&token);
            }
        }
    }

    /// Notes a session's traffic: a message, or the name that its server has given it.
    pub fn note(&mut self, key: SessionKey, message: Option<&Message>, token: Option<Token>) {
        let Some(identity) = self.all.get_mut(&key) else { return };
        identity.touched = true;
        if identity.token.is_some() {
            return;
        }
        if let Some(id) = message
            .filter(|message| message.kind == Kind::Request)
            .and_then(|message| message.id.as_ref())
        {
            if identity.used_ids.len() >= MAX_USED_IDS {
                identity.used_ids.clear();
            }
            identity.used_ids.insert(fingerprint(CLIENT, id));
        }
        if let Some(token) = token {
            (identity.token, identity.used_ids) = (Some(token), HashSet::default());
            let keys = self.by_token.entry(token).or_default();
            keys.drain(..(keys.len() + 1).saturating_sub(MAX_HOPS));
            keys.push(key);
        }
    }
}
