//! Builds and lints the probes.

use anyhow::Result;

pub fn build() -> Result<()> {
    Ok(())
}

pub fn lint() -> Result<()> {
    Ok(())
}
