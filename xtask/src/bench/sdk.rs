//! What tracing both ends adds to the official SDKs' calls.
//!
//! A few percent are lost in a shared machine's drift unless the two sides run close together. So a traced and an
//! untraced session are open at once and take short turns, and each pair of sessions gives one ratio.

use std::process::Command;

use anyhow::{Result, ensure};
use mcptrace_tests::{Client, Http, HttpServer, Reference, Replies, Sdk, Tracer, cmd, of_type};
use tempfile::TempDir;

use super::{Bench, Samples, Target};

const PAIRS: usize = 7;
const TURNS: u32 = 48;
/// The turns in which caches fill and Node compiles.
const WARMING: u32 = 8;

#[derive(Clone, Copy)]
enum Transport {
    Stdio,
    Http { tls: bool },
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let transports = [
        ("stdio", Transport::Stdio),
        ("HTTP", Transport::Http { tls: false }),
        ("HTTPS", Transport::Http { tls: true }),
    ];
    // The calls of a turn take some tens of milliseconds.
    for (name, sdk, calls) in [("Python", Sdk::Python1, 8), ("TypeScript", Sdk::TypeScript, 48)] {
        for (carrier, transport) in transports {
            let row = format!("a call of the {name} SDK on {carrier}");
            if bench.wants(&row) {
                let pairs = (0..PAIRS).map(|_| measure_pair(sdk, transport, calls));
                let pairs = pairs.collect::<Result<Vec<_>>>()?;
                let side = |side: usize| Samples::new("ms", pairs.iter().map(|pair| pair[side]));
                let ratios = Samples::new("times", pairs.iter().map(|[traced, not]| traced / not));
                bench.paired(&row, &side(0), ("untraced", &side(1)), &ratios, Target::AtMost(1.03));
            }
        }
    }
    Ok(())
}

/// The mean milliseconds of a call, traced and untraced.
fn measure_pair(sdk: Sdk, transport: Transport, calls: u32) -> Result<[f64; 2]> {
    let mut sides =
        [Session::start(sdk, transport, calls)?, Session::start(sdk, transport, calls)?];
    let server = sides[0].server.as_ref().map(HttpServer::pid);
    let pids: Vec<_> = server.into_iter().chain([sides[0].client.pid()]).collect();
    let tracer = Tracer::attach(&pids, &[]);
    let mut seconds = [0.0; 2];
    for turn in 0..TURNS {
        for side in if turn % 2 == 0 { [0, 1] } else { [1, 0] } {
            let took = sides[side].client.take_turn(turn);
            seconds[side] += if turn < WARMING { 0.0 } else { took };
        }
    }
    let captured = of_type(&tracer.stop().records, "message").len();
    ensure!(captured > (2 * calls * TURNS) as usize, "messages were missed");
    Ok(seconds.map(|seconds| seconds * 1000.0 / f64::from(calls * (TURNS - WARMING))))
}

struct Session {
    client: Client,
    server: Option<HttpServer>,
    _folder: TempDir,
}

impl Session {
    fn start(sdk: Sdk, transport: Transport, calls: u32) -> Result<Self> {
        let folder = TempDir::new()?;
        let server = match transport {
            Transport::Stdio => None,
            Transport::Http { tls } => {
                Some(Http { sdk, replies: Replies::Sse, tls, log: false }.start())
            }
        };
        let command = match &server {
            Some(server) => server.client_command(sdk, calls, 0),
            None => Reference { calls, ..Reference::natural(sdk) }.command(folder.path()),
        };
        Ok(Self { client: Client::start(&mut in_turns(&command)), server, _folder: folder })
    }
}

/// The option goes straight after the client's script, because a stdio server's command comes last.
fn in_turns(client: &Command) -> Command {
    let mut command = cmd!(client.get_program());
    command.envs(client.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(client.get_args().take(1)).args(["--turns", &TURNS.to_string()]);
    command.args(client.get_args().skip(1));
    command
}
