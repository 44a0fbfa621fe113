//! The servers that a client's configuration files list.
//!
//! A launch or a connection that fails has sent no message, so nothing on the wire says that it was for MCP. The
//! client's configuration does. It is read only after such a failure, and only a matching server's name, command and
//! URL are taken from it.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::hints::Url;
use crate::procfs;

const IN_HOME: [&str; 9] = [
    ".claude.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".cursor/mcp.json",
    ".codeium/windsurf/mcp_config.json",
    ".config/opencode/opencode.json",
    ".config/Claude/claude_desktop_config.json",
    ".config/Code/User/mcp.json",
    ".config/zed/settings.json",
];
const IN_PROJECT: [&str; 7] = [
    ".mcp.json",
    "mcp.json",
    "opencode.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".cursor/mcp.json",
    ".vscode/mcp.json",
];
/// The members under which clients list their servers by name. VS Code's is `servers`, in a file named `mcp.json`.
const LISTS: [&str; 4] = ["mcpServers", "mcp_servers", "mcp", "context_servers"];
const MAX_FILE: u64 = 8 << 20;
const SCRIPTS: [&str; 5] = [".py", ".js", ".mjs", ".cjs", ".ts"];
const MAX_SCRIPT: u64 = 256 << 10;
const MAX_NAMED_FILES: usize = 8;
const MAX_SERVERS: usize = 256;
/// Claude Code keeps a project's servers two levels down.
const MAX_NESTING: usize = 3;

#[derive(Clone, Debug)]
pub struct Server {
    pub name: String,
    pub file: String,
    pub command: Vec<String>,
    pub folder: Option<String>,
    /// The `PATH` that it is given, if not its client's.
    pub search_path: Option<String>,
    pub url: Option<Url>,
}

/// What a running process has been told of its servers.
#[derive(Default)]
pub struct Configuration {
    pub servers: Vec<Server>,
    /// The URLs in its environment and its script that mention MCP. A program written with an SDK has no other list.
    pub urls: Vec<Url>,
}

impl Configuration {
    pub fn of(pid: u32, cmdline: &[String]) -> Self {
        let is_script = |word: &&String| SCRIPTS.iter().any(|suffix| word.ends_with(suffix));
        let script = cmdline.iter().find(is_script).zip(procfs::link(pid, "cwd"));
        let script = script.and_then(|(name, folder)| read_as(pid, &folder.join(name), MAX_SCRIPT));
        let texts = [procfs::bytes(pid, "environ"), script].map(Option::unwrap_or_default);
        let texts = texts.each_ref().map(|bytes| String::from_utf8_lossy(bytes));
        let urls = texts.iter().flat_map(|text| Url::all_in(text)).filter(Url::looks_like_mcp);
        Self { servers: servers(pid, cmdline), urls: urls.take(MAX_SERVERS).collect() }
    }
}

/// The servers in the usual files of a running process's home and working folders, and in those that its command names.
fn servers(pid: u32, cmdline: &[String]) -> Vec<Server> {
    let Some(folder) = procfs::link(pid, "cwd") else { return Vec::new() };
    let variable = |name| variable(pid, name).map(PathBuf::from);
    let named = cmdline.iter().filter_map(|word| word.rsplit('=').next());
    let named = named.filter(|word| word.ends_with(".json") || word.ends_with(".toml"));
    let mut paths: Vec<_> =
        named.take(MAX_NAMED_FILES).chain(IN_PROJECT).map(|name| folder.join(name)).collect();
    paths.extend(variable("CODEX_HOME").map(|home| home.join("config.toml")));
    paths.extend(variable("OPENCODE_CONFIG"));
    paths.extend(variable("HOME").iter().flat_map(|home| IN_HOME.map(|name| home.join(name))));
    let mut found = Vec::new();
    for path in paths {
        if let Some(text) = read_as(pid, &path, MAX_FILE) {
            parse(&String::from_utf8_lossy(&text), &path.to_string_lossy(), &mut found);
        }
    }
    found
}

/// A variable of the environment that a process was started with.
pub fn variable(pid: u32, name: &str) -> Option<String> {
    let environment = procfs::text(pid, "environ")?;
    environment
        .split('\0')
        .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
}

/// The start of a regular file as a process sees it. The tracer may be root and the path is the process's choice, so it
/// opens nothing else, and nothing that the process's user could not read.
pub fn read_as(pid: u32, path: &Path, limit: u64) -> Option<Vec<u8>> {
    let inside = procfs::path(pid, format!("root/{}", path.to_str()?));
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(inside).ok()?;
    let (found, user) = (handle.metadata().ok()?, procfs::status(pid)?.ruid);
    let is_readable = user == 0 || found.uid() == user || found.mode() & libc::S_IROTH != 0;
    // The files of `/proc` are regular and have no length, and some of them never end.
    if !found.is_file() || found.len() == 0 || !is_readable {
        return None;
    }
    let mut bytes = Vec::new();
    let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()?;
    file.take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn parse(text: &str, file: &str, found: &mut Vec<Server>) {
    let text = text.trim_start_matches('\u{feff}');
    let document: Option<Value> = if file.ends_with(".toml") {
        toml::from_str(text).ok()
    } else {
        // Editors' settings allow comments, which are nearly always on lines of their own.
        let lines = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        serde_json::from_str(&lines.collect::<Vec<_>>().join("\n")).ok()
    };
    collect(&document.unwrap_or_default(), file, MAX_NESTING, found);
}

fn collect(value: &Value, file: &str, depth: usize, found: &mut Vec<Server>) {
    for (key, member) in value.as_object().into_iter().flatten() {
        if LISTS.contains(&key.as_str()) || key == "servers" && file.ends_with("mcp.json") {
            let entries = member.as_object().into_iter().flatten();
            let room = MAX_SERVERS.saturating_sub(found.len());
            found.extend(entries.filter_map(|(name, entry)| server(name, entry, file)).take(room));
        } else if depth > 1 {
            collect(member, file, depth - 1, found);
        }
    }
}

fn server(name: &str, entry: &Value, file: &str) -> Option<Server> {
    let strings = |value: &Value| -> Vec<String> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().filter_map(Value::as_str).map(String::from).collect()
    };
    let command = [strings(&entry["command"]), strings(&entry["args"])].concat();
    let url =
        ["url", "httpUrl", "serverUrl"].iter().find_map(|key| Url::parse(entry[key].as_str()?));
    let is_off = entry["disabled"] == true || entry["enabled"] == false;
    let folder = entry["cwd"].as_str().map(String::from);
    let search_path =
        ["env", "environment"].iter().find_map(|key| entry[key]["PATH"].as_str()).map(String::from);
    (!is_off && (url.is_some() || !command.is_empty())).then(|| Server {
        name: name.into(),
        file: file.into(),
        command,
        folder,
        search_path,
        url,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(file: &str, text: &str) -> Vec<String> {
        let mut found = Vec::new();
        parse(text, file, &mut found);
        let line = |server: Server| {
            let url = server.url.map(|url| url.shown).unwrap_or_default();
            format!("{}: {}{url}", server.name, server.command.join(" "))
        };
        found.into_iter().map(line).collect()
    }

    #[test]
    fn each_clients_form_is_read() {
        for (file, text, expected) in [
            (".mcp.json", r#"{"mcpServers":{"a":{"command":"npx","args":["b"]}}}"#, "a: npx b"),
            ("opencode.json", r#"{"mcp":{"a":{"command":["uvx","b"]},"x":1}}"#, "a: uvx b"),
            ("config.toml", "[mcp_servers.a]\nurl = 'http://h:1/mcp?k=v'", "a: http://h:1/mcp"),
            (
                "mcp.json",
                "// mine\r\n{\"servers\":{\"a\":{\"url\":\"http://h/\"}}}",
                "a: http://h/",
            ),
            (".claude.json", r#"{"projects":{"/p":{"mcpServers":{"a":{"command":"b"}}}}}"#, "a: b"),
        ] {
            assert_eq!(listed(file, text), [expected]);
        }
    }

    #[test]
    fn other_lists_and_servers_that_are_off_are_left_out() {
        for text in [
            r#"{"servers":{"db":{"url":"http://h:1/"}}}"#,
            r#"{"mcp":{"a":{"command":["b"],"enabled":false}}}"#,
            "{",
        ] {
            assert_eq!(listed("settings.json", text), [""; 0]);
        }
    }

    #[test]
    fn a_named_pipe_is_never_opened() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mcp.json");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(read_as(std::process::id(), &path, MAX_FILE), None);
    }
}
