//! The lines of the records that are not messages.

use std::fmt::Write;

use super::Renderer;
use super::messages::EXCERPT;
use super::pen::{Lead, Tone};
use crate::analysis::calls::time_of;
use crate::evidence::names::program;
use crate::evidence::{
    Close, Direction, End, Entry, Fragment, Gap, Http, Missing, Process, ProcessEvent, Record,
    Role, Session, SessionId,
};
use crate::output::text;

/// What has been seen of a process.
#[derive(Default)]
pub struct Known {
    comm: Option<String>,
    /// Its package, script or program, which says more than `comm` does.
    program: Option<String>,
    /// Set for an end of a session. Only these have their exits shown: a server may run thousands of helpers.
    session: Option<(SessionId, Role)>,
}

impl Renderer {
    pub(super) fn event(&mut self, entry: &Entry) {
        let lead = Lead { seq: Some(entry.seq), time: time_of(&entry.record), ..Lead::default() };
        let within = |session| Lead { session: Option::as_deref(session), ..lead };
        match &entry.record {
            Record::Header(header) => self.images(header),
            Record::Process(process) => self.exit(lead, process),
            Record::Session(session) => self.session(entry.seq, session),
            Record::Noise(noise) => {
                self.totals.noise += 1;
                let (writer, text) =
                    (self.process(noise.sender), self.masker.excerpt(noise.bytes(), EXCERPT));
                self.pen.line(
                    within(&noise.session),
                    "!!",
                    Tone::Warning,
                    format_args!("noise from {writer}, not a message: \"{text}\""),
                );
            }
            Record::Fragment(fragment) if fragment.locations.is_empty() => {
                self.fragment(within(&fragment.session), fragment)
            }
            Record::Fragment(fragment) => self.piece_in_memory(entry.seq, fragment),
            Record::Http(http) => self.http(within(&http.session), http),
            Record::HttpError(_)
            | Record::Endpoint(_)
            | Record::TlsFailure(_)
            | Record::Log(_)
            | Record::StartFailure(_)
            | Record::Idle(_)
            | Record::ClockStep(_) => {}
            Record::Close(close) => self.stream_closed(within(&close.session), close),
            Record::Gap(gap) => self.gap(within(&gap.session), gap),
            Record::Message(_) | Record::Activity(_) | Record::Summary(_) => {}
        }
    }

    pub(super) fn learn(&mut self, process: &Process) {
        if !process.comm.is_empty() {
            self.processes.or_default(&process.pid).comm = Some(self.name(&process.comm));
        }
        if let Some(program) = program(&process.cmdline) {
            self.processes.or_default(&process.pid).program = Some(self.name(&program));
        }
    }

    /// Such as `weather.py[4250]`.
    pub(super) fn process(&self, pid: Option<u32>) -> String {
        let Some(pid) = pid else { return "an unknown process".into() };
        match self
            .processes
            .get(&pid)
            .and_then(|known| known.program.as_ref().or(known.comm.as_ref()))
        {
            Some(name) => format!("{name}[{pid}]"),
            None => format!("pid {pid}"),
        }
    }

    fn exit(&mut self, lead: Lead, process: &Process) {
        self.learn(process);
        if process.event != Some(ProcessEvent::Exit) {
            return;
        }
        let Some((session, role)) =
            self.processes.get_mut(&process.pid).and_then(|known| known.session.take())
        else {
            return;
        };
        let tone = if process.exit_code == Some(0) { Tone::Quiet } else { Tone::Warning };
        let how = crate::analysis::faults::exit(process);
        let name = self.process(Some(process.pid));
        // A client may have many sessions, and its exit under the name of one would read as that server's.
        let session = Some(&*session).filter(|_| role == Role::Server);
        self.pen.line(
            Lead { session, ..lead },
            "--",
            tone,
            format_args!("the {role} {name} {how}"),
        );
    }

    fn session(&mut self, seq: u64, session: &Session) {
        let [client, server] = [(&session.client, Role::Client), (&session.server, Role::Server)]
            .map(|(end, role)| self.end(&session.session, end, role));
        let transport = session.transport.as_ref().map_or("?", |transport| transport.as_str());
        let tls = if session.tls { "+tls" } else { "" };
        let product = [&session.server.name, &session.server.version].into_iter().flatten();
        let product = product.map(|word| self.name(word)).collect::<Vec<_>>().join(" ");
        let revision =
            session.revision.as_ref().map(|revision| format!("MCP {}", self.name(revision)));
        let about: Vec<_> = Some(product)
            .filter(|product| !product.is_empty())
            .into_iter()
            .chain(revision)
            .collect();
        let line = format!(
            "{}  {transport}{tls}  {client} <-> {server}  {}",
            self.name(&session.session),
            about.join(", ")
        );
        if self.sessions.get(&session.session) != Some(&line) {
            let lead = Lead { seq: Some(seq), ..Lead::default() };
            self.pen.line(lead, "", Tone::Heading, format_args!("{}", line.trim_end()));
            self.sessions.put(session.session.clone(), line);
        }
    }

    fn end(&mut self, session: &SessionId, end: &End, role: Role) -> String {
        let address = end.address.as_ref().map(|address| self.name(address));
        let Some(pid) = end.pid else { return address.unwrap_or("?".into()) };
        let [comm, program] =
            [&end.comm, &end.program].map(|name| name.as_ref().map(|name| self.name(name)));
        let known = self.processes.or_default(&pid);
        (known.comm, known.program) =
            (comm.or(known.comm.take()), program.or(known.program.take()));
        // A bridge is both, and its exit matters most to the session that it serves.
        if role == Role::Server || !matches!(known.session, Some((_, Role::Server))) {
            known.session = Some((session.clone(), role));
        }
        [Some(self.process(end.pid)), address].into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    fn fragment(&mut self, lead: Lead, fragment: &Fragment) {
        self.totals.fragments += 1;
        let (writer, piece) = (self.process(fragment.sender), self.piece(fragment));
        let lead = Lead { id: fragment.id.as_ref(), ..lead };
        self.pen.line(lead, "!!", Tone::Bad, format_args!("fragment from {writer}, {piece}"));
    }

    /// What a fragment lacks, and its start.
    pub(super) fn piece(&self, fragment: &Fragment) -> String {
        let lacks = match fragment.missing {
            Some(Missing::Head) => " with no start",
            Some(Missing::Tail) => " with no end",
            Some(Missing::Both) => " with no start or end",
            _ => "",
        };
        let size = text::size(fragment.bytes().len() as u64);
        format!("{size}{lacks}: {}", self.masker.excerpt(fragment.bytes(), EXCERPT))
    }

    fn http(&mut self, lead: Lead, http: &Http) {
        let Some(status) = http.status.filter(|&status| status >= 300) else { return };
        let method = self.name(http.method.as_deref().unwrap_or("?"));
        let mut body = format!(
            "HTTP {status} for {method} {}",
            self.name(http.path.as_deref().unwrap_or("?"))
        );
        let in_session =
            http.request_headers.keys().any(|name| name.eq_ignore_ascii_case("mcp-session-id"));
        let is_html = http.response_headers.values().any(|value| value.starts_with("text/html"));
        let (tone, hint) = match status {
            300..=399 => (Tone::Quiet, "; redirected"),
            405 if method != "POST" => (Tone::Quiet, "; the server need not offer it"),
            401 => (Tone::Bad, "; the credentials are missing or were refused"),
            404 if in_session => (Tone::Bad, "; the session has expired or is unknown"),
            _ if is_html => (Tone::Bad, "; the body is an HTML page, perhaps a proxy's"),
            _ => (Tone::Bad, ""),
        };
        body += hint;
        for id in each_or_none(&http.ids) {
            self.pen.line(Lead { id, ..lead }, "<-", tone, format_args!("{body}"));
        }
    }

    fn stream_closed(&mut self, lead: Lead, close: &Close) {
        let by = close.by.as_ref().map_or("one end".into(), |role| format!("the {role}"));
        let (mut tone, mut body) = match &close.direction {
            _ if !close.ids.is_empty() && close.by == Some(Role::Client) => {
                (Tone::Warning, "cancelled: the client closed the HTTP response".into())
            }
            _ if !close.ids.is_empty() => {
                (Tone::Warning, format!("{by} ended the HTTP response with no reply"))
            }
            Some(Direction::ToServer) => {
                (Tone::Quiet, format!("{by} closed the client-to-server stream"))
            }
            Some(Direction::ToClient) => {
                (Tone::Quiet, format!("{by} closed the server-to-client stream"))
            }
            _ => (Tone::Quiet, format!("{by} closed the stream")),
        };
        if let Some(unread) = close.unread.filter(|&unread| unread > 0) {
            tone = Tone::Warning;
            let _ = write!(body, ", with {} never read", text::size(unread));
        }
        for id in each_or_none(&close.ids) {
            self.pen.line(Lead { id, ..lead }, "--", tone, format_args!("{body}"));
        }
    }

    fn gap(&mut self, lead: Lead, gap: &Gap) {
        self.totals.coverage.add(gap.reason.clone());
        self.totals.lost = self.totals.lost.saturating_add(gap.bytes.unwrap_or(0));
        let facts = [
            Some(self.name(gap.reason.as_str())),
            gap.bytes.map(|bytes| text::count(bytes, "byte")),
            gap.pid.map(|pid| self.process(Some(pid))),
            gap.peer.as_ref().map(|peer| format!("peer {}", self.name(peer))),
        ];
        let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let detail = self.masker.excerpt(gap.detail.as_bytes(), 4 * EXCERPT);
        self.pen.line(lead, "??", Tone::Warning, format_args!("gap ({facts}): {detail}"));
    }
}

/// Each item, or one `None` where there are none.
fn each_or_none<T>(items: &[T]) -> impl Iterator<Item = Option<&T>> {
    items.iter().map(Some).chain(items.is_empty().then_some(None))
}
