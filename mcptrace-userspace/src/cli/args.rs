//! Arguments that several subcommands share.

use crate::protocol::Limits;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Limits")]
pub struct LimitArgs {
    /// The largest message, also after decompression
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    pub max_message: usize,
    /// The deepest JSON nesting
    #[arg(long, value_name = "LEVELS", default_value_t = Limits::default().depth)]
    pub max_depth: usize,
}

impl LimitArgs {
    pub fn limits(&self) -> Limits {
        Limits { message: self.max_message, depth: self.max_depth }
    }
}

/// Parses a time such as `30s`. A bare number is seconds.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    let seconds = text.parse().map(std::time::Duration::from_secs);
    seconds
        .or_else(|_| humantime::parse_duration(text))
        .map_err(|_| "give a time such as 500ms, 30s or 5m".into())
}

/// Parses a size such as `64MiB`.
pub fn size(text: &str) -> Result<usize, String> {
    let size: bytesize::ByteSize =
        text.parse().map_err(|_| "give a size such as 4096, 500KiB or 64MiB")?;
    size.as_u64().try_into().map_err(|_| "that is more than this machine can address".into())
}
