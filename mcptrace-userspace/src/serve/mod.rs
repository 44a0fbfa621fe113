//! mcptrace as an MCP server. It may run as root, so all that a client can reach is listed in [`Config`].
//!
//! One asynchronous thread moves the protocol. Each tool call runs on a thread of its own, and each
//! capture in a process of its own, so that neither delays the others.

mod captures;
mod changes;
mod config;
mod data;
mod handler;
mod http;
mod log;
mod paths;
mod reply;
mod resources;
pub mod service;
mod sources;
mod tools;
mod worker;

use std::sync::Arc;

use anyhow::Context;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::sync::Semaphore;

pub use self::config::Config;
use crate::analysis::secrets::Masker;

/// Calls in progress. More are refused, not queued.
const MOST_CALLS: usize = 64;

/// What all clients share.
struct Server {
    config: Config,
    allowed: paths::Allowed,
    data: data::DataDir,
    log: Arc<log::Log>,
    changes: changes::Changes,
    captures: captures::Captures,
    tools: Vec<tools::Tool>,
    calls: Arc<Semaphore>,
    /// Calls that read evidence. Each may take a core and much memory.
    queries: Arc<Semaphore>,
}

impl Server {
    fn new(config: Config) -> anyhow::Result<Self> {
        config.check()?;
        let allowed = paths::Allowed::open(&config.allow_dir)?;
        let data = data::DataDir::open(config.data_dir.as_deref())?;
        let log = Arc::new(log::Log::open(data.logs()));
        let changes = changes::Changes::new();
        Ok(Self {
            captures: captures::Captures::new(&config, data.clone(), log.clone(), changes.clone()),
            tools: tools::of_profile(config.profile),
            calls: Arc::new(Semaphore::new(MOST_CALLS)),
            queries: Arc::new(Semaphore::new(config.max_workers.into())),
            config,
            allowed,
            data,
            log,
            changes,
        })
    }

    fn masker(&self) -> Masker {
        Masker { reveal: self.config.reveal }
    }
}

/// Serves until the client leaves or a signal comes, then ends every worker.
pub fn run(config: Config) -> anyhow::Result<()> {
    let server = Arc::new(Server::new(config)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    server.log.write(format_args!("started with profile {}", server.config.profile));
    let result = runtime.block_on(async {
        tokio::select! {
            biased;
            signalled = signalled() => signalled.context("cannot watch for signals"),
            served = serve(server.clone()) => served,
        }
    });
    server.captures.shut_down();
    server.log.write("stopped");
    // A read of standard input cannot be cancelled, so the runtime is not waited for.
    runtime.shutdown_background();
    result
}

async fn serve(server: Arc<Server>) -> anyhow::Result<()> {
    if let Some(address) = server.config.http {
        return http::serve(server, address).await;
    }
    let (input, output) = rmcp::transport::stdio();
    // The transport counts the newline.
    let transport = AsyncRwTransport::new_server(input, output)
        .with_max_line_length(server.config.request_limit().saturating_add(1));
    match handler::Handler::new(server).serve(transport).await {
        Ok(session) => Ok(session.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error).context("cannot begin an MCP session on standard input"),
    }
}

#[cfg(unix)]
async fn signalled() -> std::io::Result<()> {
    crate::interrupts::Signals::watch()?.next().await;
    Ok(())
}

#[cfg(not(unix))]
use tokio::signal::ctrl_c as signalled;
