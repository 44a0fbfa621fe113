//! `mcptrace doctor`.

use std::process::ExitCode;

#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_args: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("doctor is not part of this build")
}
