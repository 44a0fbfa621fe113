//! Guesses from `/proc` which processes are MCP clients and servers, and how they are joined. No traffic is read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_with::skip_serializing_none;

use super::engine::Host;
use super::event::{Clock, READ, Stream, WRITE};
use super::procfs::{self, Machine};
use crate::evidence::{Process, Role, Transport};

const CLIENTS: [&str; 9] = [
    "claude",
    "claude-desktop",
    "codex",
    "cursor",
    "gemini",
    "goose",
    "opencode",
    "windsurf",
    "zed",
];
/// How many wrappers, such as `npx` and `sh`, may stand between a client and its server.
const MAX_WRAPPERS: usize = 8;

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub process: Process,
    /// Why it is listed: `command`, `sdk`, `known_client` or `peer`.
    pub reason: &'static str,
    pub listens: Vec<SocketAddr>,
    pub joins: Vec<Join>,
}

/// The other end of a likely session.
#[skip_serializing_none]
#[derive(Clone, PartialEq, Serialize)]
pub struct Join {
    /// What the other end is.
    pub role: Role,
    pub transport: Transport,
    pub pid: Option<u32>,
    /// The server's address.
    pub address: Option<SocketAddr>,
}

pub struct Listing {
    pub rows: Vec<Row>,
    /// The processes whose descriptors this user may not read.
    pub denied: usize,
}

struct Candidate {
    process: Process,
    hint: Option<&'static str>,
    /// By `READ` and `WRITE`.
    streams: [HashSet<Stream>; 2],
    input: Option<Stream>,
    network: Option<PathBuf>,
}

type Candidates = BTreeMap<u32, Candidate>;

pub fn list() -> Listing {
    let machine = Machine::new(Clock::new());
    let (mut all, mut denied) = (Candidates::new(), 0);
    for pid in procfs::numbered("/proc").filter(|pid| *pid != std::process::id()) {
        // Kernel threads have no command line.
        let Some(mut process) = machine.process(pid).filter(|found| !found.cmdline.is_empty())
        else {
            continue;
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"));
        denied += usize::from(
            descriptors.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied),
        );
        machine.complete(&mut process);
        all.insert(pid, Candidate::new(Process { event: None, time: None, ..process }));
    }
    let mut rows = Rows { all: &all, listed: BTreeMap::new() };
    for (pid, _) in all.iter().filter(|(_, candidate)| candidate.hint == Some("known_client")) {
        rows.row(*pid);
    }
    rows.join_by_stdio();
    let networks: HashMap<_, _> =
        all.iter().filter(|(_, c)| c.hint.is_some()).map(|(pid, c)| (&c.network, *pid)).collect();
    networks.into_values().for_each(|pid| rows.join_by_tcp(pid));
    Listing { rows: rows.listed.into_values().collect(), denied }
}

impl Candidate {
    fn new(process: Process) -> Self {
        let (pid, mut streams) = (process.pid, <[HashSet<_>; 2]>::default());
        for fd in procfs::numbered(format!("/proc/{pid}/fd")) {
            let Some(stream) = procfs::descriptor(pid, fd) else { continue };
            for way in [READ, WRITE].into_iter().filter(|way| procfs::is_open_for(pid, fd, *way)) {
                streams[way].insert(stream);
            }
        }
        let network = fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        Self { hint: hint(&process), input: procfs::descriptor(pid, 0), process, streams, network }
    }

    /// Whether streams run both ways between this process and `child`.
    fn talks_to(&self, child: &Self) -> bool {
        let piped = |way: usize| {
            let mine = |stream: &&Stream| {
                matches!(stream, Stream::Pipe(_)) && !self.streams[way].contains(stream)
            };
            child.streams[way].intersection(&self.streams[1 - way]).any(|stream| mine(&stream))
        };
        // Node gives its children socket pairs. `/proc` names no peer, but the two ends are numbered in turn.
        let paired = matches!(child.input, Some(Stream::Socket(inode))
            if [inode.wrapping_sub(1), inode].map(|end| self.streams[READ].contains(&Stream::Socket(end))) == [true, false]);
        paired || piped(READ) && piped(WRITE)
    }
}

fn hint(process: &Process) -> Option<&'static str> {
    if CLIENTS.contains(&process.comm.to_lowercase().as_str()) {
        Some("known_client")
    } else if process.cmdline.iter().any(|word| names_mcp(word)) {
        Some("command")
    } else {
        has_sdk(process).then_some("sdk")
    }
}

fn names_mcp(argument: &str) -> bool {
    let mut words = argument.split(|c: char| !c.is_ascii_alphabetic()).map(str::to_ascii_lowercase);
    words.any(|word| word.ends_with("mcp") || word == "modelcontextprotocol")
}

/// Whether an official SDK is installed where the process gets its packages from.
fn has_sdk(Process { pid, cmdline, .. }: &Process) -> bool {
    let inside = |path: &Path| PathBuf::from(format!("/proc/{pid}/root/{}", path.display()));
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let program = program.file_name().unwrap_or_default().to_string_lossy();
    if program.starts_with("python") {
        // Python keeps no source file open, but the SDK needs this extension, which lies beside it.
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let packages = maps
            .lines()
            .find_map(|line| Some(line[line.find('/')?..].split_once("/pydantic_core/")?.0));
        return packages.is_some_and(|folder| inside(folder.as_ref()).join("mcp").is_dir());
    }
    let script = cmdline.iter().skip(1).find(|word| !word.starts_with('-'));
    script.filter(|_| ["node", "bun", "deno"].contains(&&*program)).is_some_and(|script| {
        let script = fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default().join(script);
        // A program that is installed globally is a link into its package.
        let target = fs::read_link(inside(&script)).unwrap_or_default();
        (script.with_file_name(target).ancestors().chain(script.ancestors()))
            .any(|folder| inside(folder).join("node_modules/@modelcontextprotocol").is_dir())
    })
}

struct Rows<'a> {
    all: &'a Candidates,
    listed: BTreeMap<u32, Row>,
}

impl Rows<'_> {
    fn row(&mut self, pid: u32) -> &mut Row {
        self.listed.entry(pid).or_insert_with(|| {
            let Candidate { process, hint, .. } = &self.all[&pid];
            Row {
                process: process.clone(),
                reason: hint.unwrap_or("peer"),
                listens: Vec::new(),
                joins: Vec::new(),
            }
        })
    }

    fn join(&mut self, client: Option<u32>, server: Option<u32>, address: Option<SocketAddr>) {
        let transport = if address.is_some() { Transport::Http } else { Transport::Stdio };
        for (own, role, pid) in [(client, Role::Server, server), (server, Role::Client, client)] {
            let join = Join { role, transport: transport.clone(), pid, address };
            if let Some(row) = own.map(|own| self.row(own)).filter(|row| !row.joins.contains(&join))
            {
                row.joins.push(join);
            }
        }
    }

    fn join_by_stdio(&mut self) {
        let all = self.all;
        let parent = |child: &&Candidate| all.get(&child.process.ppid?);
        let pairs: Vec<_> = (all.values())
            .filter_map(|server| {
                let mut above = std::iter::successors(parent(&server), parent).take(MAX_WRAPPERS);
                let client = above.find(|client| client.talks_to(server))?;
                client.hint.or(server.hint).map(|_| (client.process.pid, server))
            })
            .collect();
        for (client, server) in &pairs {
            // A wrapper keeps the descriptors that it hands down to the real server.
            let wraps = |(other, child): &(u32, &Candidate)| {
                other == client
                    && child.process.ppid == Some(server.process.pid)
                    && child.hint.is_some() >= server.hint.is_some()
            };
            if !pairs.iter().any(wraps) {
                self.join(Some(*client), Some(server.process.pid), None);
            }
        }
    }

    /// Joins the processes of the network namespace that `member` is in.
    fn join_by_tcp(&mut self, member: u32) {
        let all = self.all;
        let owners: HashMap<_, _> = (all.iter().rev())
            .flat_map(|(pid, candidate)| {
                candidate.streams[READ].iter().map(move |stream| (*stream, *pid))
            })
            .collect();
        let tables = ["tcp", "tcp6"].map(|name| {
            fs::read_to_string(format!("/proc/{member}/net/{name}")).unwrap_or_default()
        });
        let sockets: BTreeMap<_, _> =
            (tables.iter().flat_map(|table| table.lines()).filter_map(socket))
                .filter_map(|(ends, stream)| Some((ends, *owners.get(&stream)?)))
                .collect();
        let listeners: HashSet<_> = sockets
            .keys()
            .filter(|(_, remote)| remote.port() == 0)
            .map(|(local, _)| local.port())
            .collect();
        let hinted = |pid: &u32| all[pid].hint.is_some();
        for (&(local, remote), &pid) in sockets.iter().filter(|(_, pid)| hinted(pid)) {
            let peer = sockets.get(&(remote, local)).copied();
            if remote.port() == 0 {
                self.row(pid).listens.push(local);
            } else if listeners.contains(&local.port()) {
                self.join(peer, Some(pid), Some(local));
            } else {
                // What an MCP process connects to may as well be its database.
                self.join(Some(pid), peer.filter(hinted), Some(remote));
            }
        }
    }
}

/// A line of `/proc/net/tcp`: the local and the remote address, and the socket.
fn socket(line: &str) -> Option<((SocketAddr, SocketAddr), Stream)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    Some((
        (address(fields.get(1)?)?, address(fields.get(2)?)?),
        Stream::Socket(fields.get(9)?.parse().ok()?),
    ))
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let mut bytes = hex::decode(host).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let ip = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_the_kernel_prints_them() {
        for (text, expected) in [
            ("0100007F:1F90", "127.0.0.1:8080"),
            ("00000000000000000000000001000000:0050", "[::1]:80"),
            ("0000000000000000FFFF00000100007F:01BB", "127.0.0.1:443"),
        ] {
            assert_eq!(address(text), expected.parse().ok());
        }
        assert_eq!(address("local_address"), None);
    }

    #[test]
    fn mcp_is_a_word_of_a_command() {
        for word in
            ["mcp-server-git", "@modelcontextprotocol/server-x", "weather_MCP.py", "fastmcp"]
        {
            assert!(names_mcp(word), "{word}");
        }
        assert!(!names_mcp("/usr/bin/mcptrace") && !names_mcp("memcpy"));
    }
}
