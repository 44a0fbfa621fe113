//! The simulated programs, and the healthy sessions between them.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::kernel::Kernel;
use super::network::{Conduit, Network, Truth, http_request, http_response};
use crate::evidence::Record;
use crate::live::event::Stream;

const MAX_DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    Server,
    /// A child writes each reply.
    Forking,
    /// After the handshake it forks, its parent exits, and the child runs another program.
    Reexecuting,
    /// It starts a server of its own for each call, with the handshake that it got itself.
    Nested,
    /// It passes everything on unchanged: a relay, a bridge or a proxy, by its transports.
    Passing,
    /// It passes on this many messages unchanged, and then answers `ping` itself.
    Turning(usize),
    /// It passes requests on with their members in another order.
    Rewriting,
    /// It has two servers, and sends the handshake to both.
    Gateway,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    Pipes,
    /// With a `tee` on each pipe.
    Teed,
    SocketPairs,
    Tcp,
    Http {
        keep_alive: bool,
        events: bool,
    },
}

/// A server, and the way to it from its client.
struct Server {
    program: Program,
    transport: Transport,
    pid: u32,
    port: u16,
    /// To the server and from it. With a `tee`, each has two conduits.
    up: Vec<Conduit>,
    down: Vec<Conduit>,
    tees: Vec<u32>,
    /// The `Mcp-Session-Id`, which a proxy keeps.
    session: String,
    served: usize,
    inner: Vec<Server>,
}

pub struct Scene {
    network: Network,
    /// Which processes are traced: all, or each by chance.
    traces_all: bool,
    last_port: u16,
}

impl Scene {
    pub fn new(kernel: Kernel, mut random: Rng) -> Self {
        Self { traces_all: random.bool(), network: Network::new(kernel, random), last_port: 8000 }
    }

    pub fn play(&mut self) {
        // Each round's first server gets the same two pipes, as named pipes are used again.
        let named = [(); 2].map(|()| self.network.kernel.pipe());
        let reuse = self.network.random.bool();
        for round in 0..self.network.random.usize(1..=3) {
            let client = self.spawn(None);
            let session = format!("session-{round}");
            let mut server = self.start(client, 1, &session, reuse.then_some(named));
            let calls =
                (1..self.network.random.u64(2..6)).flat_map(|n| [call(2 * n), ping(2 * n + 1)]);
            for message in handshake().into_iter().chain(calls) {
                self.network.patience = Duration::from_secs(6);
                self.ask(client, &mut server, &message, false);
                self.network.settle();
                if self.network.kernel.weather.pauses && self.network.random.u8(..12) == 0 {
                    self.network.kernel.pause(Duration::from_secs(11));
                }
            }
            self.stop(client, server);
            self.network.kernel.exit(client);
        }
    }

    pub fn finish(self) -> (Vec<Record>, Truth) {
        let Network { kernel, truth, .. } = self.network;
        let (lossy, reordered) = (kernel.lost > 0, kernel.weather.reorders);
        (kernel.finish(), Truth { lossy, reordered, ..truth })
    }

    fn spawn(&mut self, parent: Option<u32>) -> u32 {
        let traced = self.traces_all || self.network.random.bool();
        self.network.kernel.spawn(parent, traced)
    }

    fn start(
        &mut self,
        client: u32,
        depth: usize,
        session: &str,
        named: Option<[Stream; 2]>,
    ) -> Server {
        use Program::*;
        let random = &mut self.network.random;
        let programs = [
            Server,
            Forking,
            Reexecuting,
            Nested,
            Passing,
            Passing,
            Turning(random.usize(2..6)),
            Rewriting,
            Gateway,
        ];
        let program = programs[random.usize(..if depth < MAX_DEPTH { programs.len() } else { 3 })];
        let http = Transport::Http { keep_alive: random.bool(), events: random.bool() };
        let transports =
            [Transport::Pipes, Transport::Teed, Transport::SocketPairs, Transport::Tcp, http, http];
        let stdio_only = matches!(program, Forking | Reexecuting);
        let transport = transports[random.usize(..if stdio_only { 3 } else { transports.len() })];
        let pid = self.spawn(Some(client));
        self.last_port += 1;
        let (up, down, tees, inner) = Default::default();
        let (port, session) = (self.last_port, session.to_owned());
        let mut server = self::Server {
            program,
            transport,
            pid,
            port,
            up,
            down,
            tees,
            session,
            served: 0,
            inner,
        };
        self.connect(client, &mut server, named);
        self.network.kernel.exec(pid);

        let traced = [client, pid].map(|pid| self.network.kernel.is_traced(pid));
        let truth = &mut self.network.truth;
        truth
            .story
            .push(format!("{client} -> {pid} {program:?} by {transport:?}, traced: {traced:?}"));
        let seen = usize::from(traced.contains(&true));
        truth.sessions = truth.sessions.map(|count| count + seen);
        let count = match program {
            Gateway => 2,
            Passing | Turning(_) | Rewriting => 1,
            _ => 0,
        };
        for number in 0..count {
            let session = format!("{}{}", server.session, "b".repeat(number));
            server.inner.push(self.start(pid, depth + 1, &session, None));
        }
        if matches!(program, Passing | Turning(_) | Gateway)
            && traced[1]
            && !server.is_http()
            && !server.inner[0].is_http()
        {
            self.network.truth.relays.push(pid);
            self.network.truth.sessions[0] -= 1;
        }
        server
    }

    fn connect(&mut self, client: u32, server: &mut Server, named: Option<[Stream; 2]>) {
        let network = &mut self.network;
        let (near, far) = ((client, None), (server.pid, None));
        let (input, output) = (|pid| (pid, Some(0)), |pid| (pid, Some(1)));
        let (up, down) = match server.transport {
            Transport::Tcp | Transport::Http { .. } => {
                let sockets = network.kernel.sockets(Some(server.port));
                let up = network.conduit([near, far], sockets);
                (server.up, server.down) =
                    (vec![up], vec![Conduit { writer: up.reader, reader: up.writer }]);
                return;
            }
            Transport::Teed => {
                let traced = network.kernel.is_traced(server.pid);
                server.tees = [(); 2].map(|()| network.kernel.spawn(Some(client), traced)).into();
                network.truth.relays.extend(&server.tees);
                let [before, after] = [server.tees[0], server.tees[1]];
                (
                    vec![[near, input(before)], [output(before), input(server.pid)]],
                    vec![[output(server.pid), input(after)], [output(after), near]],
                )
            }
            _ => (vec![[near, input(server.pid)]], vec![[output(server.pid), near]]),
        };
        let mut named =
            named.filter(|_| server.transport == Transport::Pipes).into_iter().flatten();
        let mut join = |ends| {
            let streams = match server.transport {
                Transport::SocketPairs => network.kernel.sockets(None),
                _ => [named.next().unwrap_or_else(|| network.kernel.pipe()); 2],
            };
            network.conduit(ends, streams)
        };
        server.up = up.into_iter().map(&mut join).collect();
        server.down = down.into_iter().map(&mut join).collect();
    }

    fn stop(&mut self, client: u32, mut server: Server) {
        self.network.settle();
        self.network.kernel.close(client, server.up[0].writer);
        if let Some(&tee) = server.tees.first() {
            self.network.kernel.read_end_of_file(tee, server.up[0].reader);
            self.network.kernel.exit(tee);
        }
        self.network.kernel.read_end_of_file(server.pid, server.up[server.up.len() - 1].reader);
        server.inner.drain(..).for_each(|inner| self.stop(server.pid, inner));
        self.network.kernel.exit(server.pid);
        server.tees.iter().skip(1).for_each(|tee| self.network.kernel.exit(*tee));
        let replies = server.down[server.down.len() - 1].reader;
        if replies != server.up[0].writer {
            self.network.kernel.close(client, replies);
        }
    }

    /// Sends a message to a server, and gives its reply. `copy`: the client passes it on unchanged.
    fn ask(
        &mut self,
        client: u32,
        server: &mut Server,
        message: &str,
        copy: bool,
    ) -> Option<String> {
        let session = (server.served > 0).then(|| server.session.clone());
        if matches!(server.transport, Transport::Http { keep_alive: false, .. })
            && server.served > 0
        {
            self.network.settle();
            self.network.kernel.close(client, server.up[0].writer);
            self.network.kernel.close(server.pid, server.up[0].reader);
            self.connect(client, server, None);
        }
        let bytes = match server.is_http() {
            true => http_request(session.as_deref(), message),
            false => format!("{message}\n"),
        };
        self.carry(
            [client, server.pid],
            server.tees.first(),
            &server.up,
            &bytes,
            Some(message),
            copy,
        );
        server.served += 1;

        let (reply, copy) = self.serve(server, message);
        let bytes = match server.transport {
            Transport::Http { events, .. } => {
                http_response(Some(&server.session), reply.as_deref(), events)
            }
            _ => format!("{}\n", reply.as_ref()?),
        };
        let forks = server.program == Program::Forking;
        let writer = if forks { self.network.kernel.fork(server.pid) } else { server.pid };
        self.carry(
            [writer, client],
            server.tees.last(),
            &server.down,
            &bytes,
            reply.as_deref(),
            copy,
        );
        if forks {
            self.network.settle();
            self.network.kernel.exit(writer);
        } else if server.program == Program::Reexecuting && server.served == 3 {
            self.network.settle();
            let heir = self.network.kernel.fork(server.pid);
            self.network.kernel.exit(std::mem::replace(&mut server.pid, heir));
            self.network.kernel.exec(heir);
        }
        reply
    }

    fn carry(
        &mut self,
        [from, to]: [u32; 2],
        tee: Option<&u32>,
        conduits: &[Conduit],
        bytes: &str,
        message: Option<&str>,
        copy: bool,
    ) {
        self.network.send([from, *tee.unwrap_or(&to)], conduits[0], bytes, message, copy);
        if let Some(&tee) = tee {
            self.network.send([tee, to], conduits[1], bytes, message, true);
        }
    }

    /// The reply, and whether it is another server's, unchanged.
    fn serve(&mut self, server: &mut Server, message: &str) -> (Option<String>, bool) {
        let (pid, parsed) =
            (server.pid, serde_json::from_str::<Value>(message).unwrap_or_default());
        let method = parsed["method"].as_str().unwrap_or_default();
        match server.program {
            Program::Turning(after) if server.served > after && method == "ping" => {}
            Program::Passing | Program::Turning(_) => {
                return (self.ask(pid, &mut server.inner[0], message, true), true);
            }
            Program::Rewriting => {
                let members = parsed.as_object().into_iter().flatten().rev();
                let reversed: Value = members.map(|(key, value)| (key, value.clone())).collect();
                return (self.ask(pid, &mut server.inner[0], &reversed.to_string(), false), false);
            }
            Program::Gateway if method == "tools/call" => {
                let inner = &mut server.inner[self.network.random.usize(..2)];
                return (self.ask(pid, inner, message, false), false);
            }
            Program::Gateway if method != "ping" => {
                server
                    .inner
                    .iter_mut()
                    .for_each(|inner| drop(self.ask(pid, inner, message, false)));
            }
            Program::Nested if method == "tools/call" => {
                let session = format!("{}-{}", server.session, server.served);
                let mut inner = self.start(pid, MAX_DEPTH, &session, None);
                for message in handshake().into_iter().chain([call(1)]) {
                    self.ask(pid, &mut inner, &message, false);
                }
                self.stop(pid, inner);
            }
            _ => {}
        }
        let result = match method {
            "initialize" => {
                json!({"protocolVersion": REVISION, "capabilities": {"tools": {}}, "serverInfo": info()})
            }
            "tools/call" => {
                json!({"content": [{"type": "text", "text": "x".repeat(self.network.random.usize(..400))}]})
            }
            _ => json!({}),
        };
        let reply =
            parsed.get("id").map(|id| json!({"jsonrpc": "2.0", "id": id, "result": result}));
        (reply.map(|reply| reply.to_string()), false)
    }
}

impl Server {
    fn is_http(&self) -> bool {
        matches!(self.transport, Transport::Http { .. })
    }
}

const REVISION: &str = "2025-11-25";

fn info() -> Value {
    json!({"name": "simulated", "version": "1"})
}

fn handshake() -> [String; 2] {
    let params = json!({"protocolVersion": REVISION, "capabilities": {}, "clientInfo": info()});
    [
        json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}).to_string(),
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"}).to_string(),
    ]
}

fn call(id: u64) -> String {
    let params = json!({"name": "work", "arguments": {"n": id}});
    json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}).to_string()
}

fn ping(id: u64) -> String {
    json!({"jsonrpc": "2.0", "id": id, "method": "ping"}).to_string()
}
