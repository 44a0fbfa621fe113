//! `mcptrace serve`.

use std::process::ExitCode;

use crate::serve::{self, Config};

/// Be an MCP server, so that an agent can capture and investigate
///
/// It speaks stdio, or Streamable HTTP with --http. Clients read only under --allow-dir, get secrets masked, and
/// can start no capture unless --profile says so.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: Config,
}

const EXAMPLES: &str = "\
Examples:
  mcptrace serve --allow-dir ~/cases                            read evidence and memory images
  sudo mcptrace serve --allow-dir ~/cases --profile capture     also trace running processes
  sudo mcptrace serve --allow-dir /srv/cases --http 8931        at http://127.0.0.1:8931/mcp, with a token";

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    serve::run(args.config)?;
    Ok(ExitCode::SUCCESS)
}
