//! What a command line or an address says about whether it is an MCP server's.

use std::net::{IpAddr, SocketAddr};

use hyper::Uri;

use crate::evidence::names::program;

/// Programs that agents run as tools, or look for. None of them is an MCP server or an MCP client.
const TOOLS: &str = "git gh hg svn jj rg grep egrep ag fd fdfind find fzf bat cat head tail less more sed awk jq yq \
    sort diff patch ls which whereis command uname ps pgrep lsof tar gzip unzip curl wget ssh scp rsync nc ping \
    make cmake cc gcc clang rustc rustfmt gofmt prettier eslint biome ruff black pip pip3 apt apt-get dpkg \
    xclip xsel wl-copy wl-paste pbcopy pbpaste xdg-open notify-send secret-tool gpg openssl bwrap sandbox-exec \
    tmux code vim nvim nano ffmpeg ffprobe convert pandoc psql mysql redis-cli kubectl \
    gopls clangd rust-analyzer pylsp pyright tsserver";

/// Programs whose job is to fetch and run a package.
const RUNNERS: &str = "npx pnpx bunx uvx pipx";
const SHELLS: &str = "sh bash dash zsh ash ksh fish";

/// Arguments that ask only whether a program is there.
const PROBES: &str = "--version -V version --help -h";

/// DNS, SSH, mail, OpenTelemetry, common databases, a browser's debugger, and local model servers.
const OTHER_PORTS: [u16; 13] =
    [22, 25, 53, 853, 1234, 3306, 4317, 4318, 5432, 6379, 9222, 11434, 27017];

fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|item| item == word)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn runs(command: &[String], programs: &str) -> bool {
    command.first().is_some_and(|first| has(programs, file_name(first).trim_start_matches('-')))
}

pub fn is_shell(command: &[String]) -> bool {
    runs(command, SHELLS)
}

pub fn is_runner(command: &[String]) -> bool {
    runs(command, RUNNERS)
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphabetic()).map(str::to_ascii_lowercase)
}

fn is_mcp(word: &str) -> bool {
    word.ends_with("mcp") || word.starts_with("mcp") || word == "modelcontextprotocol"
}

/// Whether a command is a common tool, a language server, or a check that a program exists.
pub fn is_tool(command: &[String]) -> bool {
    let name = program(command).unwrap_or_default();
    let is_language_server =
        words(&name).any(|word| has("language languageserver langserver lsp ls", &word));
    let is_probe = match command.get(1..).unwrap_or_default() {
        [only] if only == "-v" => true,
        arguments => arguments.iter().any(|word| has(PROBES, word)),
    };
    let is_helper = name.starts_with("git-");
    is_probe
        || (runs(command, TOOLS) || has(TOOLS, &name) || is_language_server || is_helper)
            && !words(&name).any(|word| is_mcp(&word))
}

/// Whether a command's program or package calls itself a server or mentions MCP, or it has the subcommand `mcp`.
pub fn names_server(command: &[String]) -> bool {
    let name = program(command).unwrap_or_default();
    words(&name).any(|word| is_mcp(&word) || word == "server")
        || command.iter().skip(1).any(|word| has("mcp --mcp mcp-server", word))
}

pub fn is_other_service(port: u16) -> bool {
    OTHER_PORTS.contains(&port)
}

/// A server's URL, from a command line or a configuration file.
#[derive(Clone, Debug)]
pub struct Url {
    host: String,
    port: u16,
    path: String,
    /// With no credentials and no query.
    pub shown: String,
}

impl Url {
    /// The URLs in any text, such as `--url=http://localhost:8000/mcp` or a script.
    pub fn all_in(text: &str) -> impl Iterator<Item = Self> {
        let is_end = |c: char| c <= ' ' || "\"'`<>(),;".contains(c);
        text.split(is_end).filter_map(|word| Self::parse(&word[word.find("http")?..]))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let (scheme, host, path) = (uri.scheme_str()?, uri.host()?, uri.path());
        let port = uri.port_u16().or(match scheme {
            "http" => Some(80),
            "https" => Some(443),
            _ => None,
        })?;
        let given = uri.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        Some(Self {
            host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
            port,
            path: path.into(),
            shown: format!("{scheme}://{host}{given}{path}"),
        })
    }

    pub fn looks_like_mcp(&self) -> bool {
        words(&self.path).chain(words(&self.host)).any(|word| is_mcp(&word) || word == "sse")
    }

    /// Whether a connection to `peer` can have been made for this URL. `host` is the name that a TLS client asked for.
    pub fn leads_to(&self, peer: SocketAddr, host: Option<&str>) -> bool {
        let is_same_host = match (self.host.parse::<IpAddr>(), host) {
            (Ok(address), _) => address == peer.ip() || address.is_unspecified(),
            (_, Some(host)) => host.eq_ignore_ascii_case(&self.host),
            _ if self.host == "localhost" => peer.ip().is_loopback(),
            // The tracer resolves no names. An unusual port says enough, and 80 or 443 says nothing.
            _ => !matches!(self.port, 80 | 443),
        };
        self.port == peer.port() && is_same_host
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(line: &str) -> Vec<String> {
        shlex::split(line).unwrap()
    }

    #[test]
    fn tools_and_probes_are_told_from_servers() {
        for line in [
            "git rev-parse HEAD",
            "/usr/bin/rg mcp .",
            "uvx --version",
            "node -v",
            "npx prettier --stdin-filepath a.ts",
            "typescript-language-server --stdio",
            "/usr/lib/git-core/git-remote-https origin",
        ] {
            assert!(is_tool(&command(line)), "{line}");
        }
        for line in ["npx -y @playwright/mcp", "uvx git-mcp", "python3 server.py -v", "codex mcp"] {
            assert!(!is_tool(&command(line)) && names_server(&command(line)), "{line}");
        }
        assert!(!names_server(&command("/opt/mcp/bin/python3 weather.py")));
    }

    #[test]
    fn a_url_is_matched_by_its_port_and_by_what_is_known_of_its_host() {
        for (url, peer, host, expected) in [
            ("http://localhost:8931/mcp", "[::1]:8931", None, true),
            ("http://localhost:8931/mcp", "127.0.0.1:8932", None, false),
            ("http://localhost/mcp", "192.0.2.1:80", None, false),
            ("--url=http://[::1]:81/sse", "[::1]:81", None, true),
            ("connect('http://127.0.0.1:81/mcp')", "127.0.0.1:81", None, true),
            ("http://192.0.2.1:81/mcp", "192.0.2.2:81", None, false),
            ("http://tools.test:8000/mcp", "192.0.2.1:8000", None, true),
            ("https://tools.test/mcp", "192.0.2.1:443", None, false),
            ("https://tools.test/mcp", "192.0.2.1:443", Some("Tools.test"), true),
            ("https://tools.test/mcp", "192.0.2.1:443", Some("metrics.test"), false),
        ] {
            let leads = Url::all_in(url).next().unwrap().leads_to(peer.parse().unwrap(), host);
            assert_eq!(leads, expected, "{url} {peer}");
        }
    }

    #[test]
    fn a_url_is_shown_without_its_credentials() {
        let url = Url::parse("https://ann:secret@tools.test:444/mcp?key=secret").unwrap();
        assert_eq!(url.shown, "https://tools.test:444/mcp");
    }
}
