//! Arguments that several subcommands share.

use crate::protocol::Limits;
use crate::units::size;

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
