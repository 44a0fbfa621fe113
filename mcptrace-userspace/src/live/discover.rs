//! Finds MCP processes.
