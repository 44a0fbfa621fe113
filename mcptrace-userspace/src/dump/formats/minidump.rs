//! Windows minidumps.

use std::fs::File;
use std::sync::Arc;

use super::Container;

pub fn read(_file: &Arc<File>, _size: u64, _head: &[u8]) -> anyhow::Result<Option<Container>> {
    Ok(None)
}
