//! What a traced process did besides talking MCP.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Time;

/// A file opened, a program run, a connection made, or a slow or failed call.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub time: Time,
    pub pid: u32,
}
