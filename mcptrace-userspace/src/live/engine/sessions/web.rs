//! Sessions over HTTP, which run over any number of connections: the records of their exchanges.

use std::io;

use foldhash::HashMap;

use super::auth::Flows;
use super::draft::{Draft, Lane};
use super::identity::{
    CLIENT, Ends, Identities, Resolution, SERVER, is_mcp_request, session_token,
};
use super::session::{Basis, Pen, Session};
use super::table::{Table, pass_gap};
use crate::evidence::{Close, Direction, Endpoint, Http, HttpError, Record, Role, Transport};
use crate::live::engine::ids::{ConnectionId, SessionKey, Side};
use crate::live::engine::item::{Body, Exchange, Item};
use crate::live::engine::link::Link;
use crate::protocol::http::{Head, public_url};
use crate::protocol::{Access, Two, mcp};

#[derive(Default)]
pub struct Web {
    identities: Identities,
    /// The session that each connection last carried.
    carried: HashMap<ConnectionId, SessionKey>,
    authorisations: Flows,
    last_exchange: u64,
}

impl Web {
    pub fn retire(&mut self, connection: ConnectionId) {
        self.carried.remove(&connection);
    }

    pub fn last_carried(&self, link: &Link) -> Option<SessionKey> {
        self.carried.get(&link.connection_id()).copied()
    }

    pub fn take(&mut self, mut item: Item, table: &mut Table, pen: &mut Pen) -> io::Result<()> {
        // A side that lost the start of the connection reads its heads as lines, until the next begins.
        let is_line = item.exchange.is_none() && item.link.facts().lossy;
        if is_line && matches!(item.record(), Some(Record::Noise(_))) {
            return Ok(());
        }
        let shared = item.exchange.take().unwrap_or_default();
        let exchange = &mut *shared.borrow_mut();
        let (link, last) = (item.link.clone(), self.last_carried(&item.link));
        let client = *exchange
            .client
            .get_or_insert_with(|| guess_client(&item, last.and_then(|key| table.get(key))));
        let lane = if client == link.id.side { CLIENT } else { SERVER };
        let ends = Ends::of(&if lane == CLIENT { link.clone() } else { link.reverse() }, last);
        let known = exchange.filing.session.filter(|key| table.get(*key).is_some());
        let responded = exchange.filing.responded;
        exchange.filing.responded |= matches!(item.body, Body::Response);
        let key = match known
            .map(Resolution::Known)
            .or_else(|| self.resolve(&item, exchange, &ends, table))
        {
            Some(Resolution::Known(key)) => key,
            Some(Resolution::New(opening)) => {
                self.identities.open(opening, &ends, item.time, table, pen.sink)?
            }
            None => return self.take_sessionless(item, lane, exchange, &ends, table, pen),
        };
        exchange.filing.session = Some(key);
        self.number(exchange);
        self.carried.insert(link.connection_id(), key);
        let Some(session) = table.get_mut(key) else { return Ok(()) };
        // A server with several workers keeps its first one here; each message names its own.
        Lane::BOTH
            .into_iter()
            .for_each(|lane| session.propose(lane, ends.parties[lane], Basis::Reads));

        let token = match &item.body {
            Body::Endpoint(url) => Some(Head::target_of(url)),
            _ => exchange
                .response
                .as_ref()
                .filter(|_| !responded || known.is_none())
                .and_then(|head| session_token(head, exchange.request.as_deref())),
        };
        self.identities.note(key, item.message(), token.filter(|_| exchange.filing.responded));
        // A refusal that came ahead of its request is given again after it, to show against the call.
        let refused = lane == CLIENT && item.message().is_some() && exchange.status() >= Some(300);
        let is_response = matches!(item.body, Body::Response);
        let response = (is_response || responded && (known.is_none() || refused))
            .then(|| http_record(exchange));
        let has_failed = response.is_some() && exchange.status() >= Some(300);
        if has_failed && exchange.status() == Some(401) {
            self.authorisations.begin(
                key,
                exchange,
                Lane::BOTH.map(|lane| ends.parties[lane]),
                item.time,
            );
        }
        let record = record_of(&mut item, lane, exchange, session, &ends);
        let gap = exchange.filing.unreported.take().map(|gap| Box::new((*gap).into()));
        let response = response.map(|http| Box::new(http.into()));
        let named =
            exchange.request.as_deref().is_some_and(is_mcp_request) || is_refused_stream(exchange);
        for record in if refused { [gap, record, response] } else { [gap, response, record] }
            .into_iter()
            .flatten()
        {
            table.deliver(key, Draft::new(&item, &link, lane, record), named, pen)?;
        }
        if let Some(session) = table.get_mut(key).filter(|_| has_failed) {
            exchange.ids.iter().for_each(|id| session.settle(CLIENT, id, pen.forwards));
        }
        Ok(())
    }

    fn number(&mut self, exchange: &mut Exchange) {
        exchange.filing.number.get_or_insert_with(|| {
            self.last_exchange += 1;
            self.last_exchange
        });
    }

    fn resolve(
        &self,
        item: &Item,
        exchange: &Exchange,
        ends: &Ends,
        table: &Table,
    ) -> Option<Resolution> {
        let is_endpoint = matches!(item.body, Body::Endpoint(_));
        // Some servers answer any stray GET, such as a probe for OAuth metadata, with a JSON-RPC error.
        let is_stray = exchange.method().is_some_and(|method| method != "POST")
            && exchange.status() >= Some(400);
        self.identities
            .resolve(item.message().filter(|_| !is_stray), is_endpoint, exchange, ends, table)
            .or_else(|| {
                if matches!(item.body, Body::Response) && is_refused_stream(exchange) {
                    // A stateless client asks for the same stream once it has its session, and may be refused.
                    let request = exchange.request.as_deref()?;
                    let known =
                        self.identities.by_client(request, ends, table).map(Resolution::Known);
                    return known.or(Some(Identities::for_refused_stream(request)));
                }
                let key = match (item.record()?, exchange.request.as_deref()) {
                    (Record::Message(_), _) => None,
                    // Without a head, only the connection can say whose a gap or a fragment is.
                    (_, None) => ends.last.filter(|key| table.get(*key).is_some()),
                    (Record::Noise(noise), _) if noise.invalid_json.is_none() => None,
                    (_, Some(_)) if exchange.method() != Some("POST") => None,
                    (_, Some(request)) => self.identities.by_client(request, ends, table),
                };
                key.map(Resolution::Known).or_else(|| {
                    Identities::for_unreadable(item.record()?, exchange.request.as_deref()?)
                })
            })
    }

    /// Takes an item of an exchange that is not MCP's so far. It may be a step of a session's authorisation.
    fn take_sessionless(
        &mut self,
        mut item: Item,
        lane: Lane,
        exchange: &mut Exchange,
        ends: &Ends,
        table: &mut Table,
        pen: &mut Pen,
    ) -> io::Result<()> {
        let step = self.authorisations.step(
            exchange,
            Lane::BOTH.map(|lane| ends.parties[lane]),
            item.time,
        );
        if let (Body::End, Some((key, step))) = (&item.body, step.clone()) {
            self.number(exchange);
            let auth = Some(Box::new(self.authorisations.read(key, step, exchange)));
            let record = Record::from(Http { auth, ..http_record(exchange) });
            return table.deliver(key, Draft::new(&item, &item.link, SERVER, record), false, pen);
        }
        let Some(record) = item.take_record() else { return Ok(()) };
        match pass_gap(Draft::new(&item, &item.link, lane, record), pen.sink)?
            .map(|draft| *draft.record)
        {
            Some(Record::Gap(gap)) => drop(exchange.filing.unreported.get_or_insert(Box::new(gap))),
            Some(Record::Noise(noise)) if lane == SERVER && step.is_some() => {
                exchange.filing.text = noise.bytes().into()
            }
            _ => {}
        }
        Ok(())
    }
}

/// Whether a client was refused the event stream of the legacy transport, at a path that MCP's servers use.
fn is_refused_stream(exchange: &Exchange) -> bool {
    let Some(request) = exchange.request.as_deref().filter(|_| exchange.status() >= Some(400))
    else {
        return false;
    };
    let path = request.path.as_deref().unwrap_or_default().split('?').next().unwrap_or_default();
    exchange.method() == Some("GET")
        && request.header("accept") == Some("text/event-stream")
        && matches!(path.trim_end_matches('/').rsplit('/').next(), Some("mcp" | "sse"))
}

/// The client's side of an exchange whose heads were not seen. `session` is the one that its connection last carried.
fn guess_client(item: &Item, session: Option<&Session>) -> Side {
    let server = session.and_then(|session| session.addresses[SERVER]);
    let method = item.message().and_then(|message| message.method.as_deref());
    let is_from_client = match server.zip(item.link.address(Access::Write)) {
        Some((server, writer)) => server != writer,
        None => method.and_then(mcp::direction_of) == Some(Direction::ToServer),
    };
    if is_from_client { item.link.id.side } else { item.link.id.side.opposite() }
}

/// The record that an item of a session's exchange becomes, apart from the exchange's own.
fn record_of(
    item: &mut Item,
    lane: Lane,
    exchange: &Exchange,
    session: &Session,
    ends: &Ends,
) -> Option<Box<Record>> {
    let (number, status) = (exchange.filing.number, exchange.status());
    match &item.body {
        Body::Endpoint(url) => {
            let endpoint =
                Endpoint { exchange: number?, path: public_url(url), ..Endpoint::default() };
            return Some(Box::new(endpoint.into()));
        }
        Body::End => return Some(Box::new(close_record(lane, exchange, session, ends)?.into())),
        _ => {}
    }
    let mut record = item.take_record()?;
    match &mut *record {
        Record::Message(message) => message.exchange = number,
        // The legacy transport acknowledges each message with a word of text.
        Record::Noise(_) if lane == SERVER && status == Some(202) => return None,
        Record::Noise(_) | Record::Fragment(_) if lane == SERVER && status >= Some(300) => {
            let error = HttpError { exchange: number?, ..HttpError::default() };
            *record = error.with_bytes(record.captured_bytes().into()).into();
        }
        _ => {}
    }
    Some(record)
}

/// The record for the end of an exchange, if that leaves calls unanswered or ends a legacy session.
fn close_record(lane: Lane, exchange: &Exchange, session: &Session, ends: &Ends) -> Option<Close> {
    let by = Some(if lane == CLIENT { Role::Client } else { Role::Server });
    let pid = ends.parties[lane].map(|party| party.pid);
    let close = Close { direction: Some(Direction::ToClient), by, pid, ..Close::default() };
    if session.record.transport == Some(Transport::Sse) {
        return (exchange.method() == Some("GET") && exchange.status() == Some(200))
            .then_some(close);
    }
    let ids: Vec<_> =
        exchange.ids.iter().filter(|id| session.awaits(CLIENT, id)).cloned().collect();
    // A server may close a stream that has event ids, for the client to resume.
    let cut_short = !ids.is_empty()
        && exchange.status() != Some(202)
        && (lane == CLIENT || !exchange.resumable);
    cut_short.then_some(Close { exchange: exchange.filing.number, ids, ..close })
}

fn http_record(exchange: &Exchange) -> Http {
    let (request, response) = (exchange.request.as_deref(), exchange.response.as_deref());
    let headers = |head: Option<&Head>| head.map(|head| head.headers.clone()).unwrap_or_default();
    Http {
        exchange: exchange.filing.number.unwrap_or_default(),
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
