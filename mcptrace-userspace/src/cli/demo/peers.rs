//! The demo's client and server.
//!
//! Messages are built at run time: as literals they would be found in every image that holds this program.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// The id of the client's last request, and of the one that it builds and never sends.
pub const LAST_ID: &str = "5";
pub const NEVER_SENT_ID: u32 = 6;

pub fn command(peer: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["demo", "--peer", peer]).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

pub fn starter() -> Result<()> {
    if io::stdin().read_line(&mut String::new())? == 0 {
        return Ok(());
    }
    Err(command("client")?.stdin(Stdio::inherit()).stdout(Stdio::inherit()).exec().into())
}

fn line(mut message: Value) -> String {
    message.as_object_mut().map(|members| members.shift_insert(0, "jsonrpc".into(), "2.0".into()));
    format!("{message}\n")
}

fn call(id: u32, tool: &str, arguments: Value) -> Value {
    json!({"id": id, "method": "tools/call", "params": {"name": tool, "arguments": arguments}})
}

pub fn client() -> Result<()> {
    // Under the program's own name, its memory would be set aside as a tracer's.
    nix::sys::prctl::set_name(c"demo-agent")?;
    let mut server = command("server")?.spawn()?;
    let (mut input, output) =
        server.stdin.take().zip(server.stdout.take()).context("no pipes to the server")?;
    let mut output = BufReader::new(output).lines();
    let client = json!({"name": "demo-agent", "version": "1.0.0"});
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
    let script = [
        json!({"id": 1, "method": "initialize", "params": hello}),
        json!({"method": "notifications/initialized"}),
        json!({"id": 2, "method": "tools/list"}),
        call(3, "forecast", json!({"city": "Seoul"})),
        call(4, "forecast", json!({"city": "Atlantis"})),
        call(5, "forecast", json!({"city": "Lisbon"})),
    ];
    // An agent keeps its conversation, which is why memory has something to show.
    let mut history = vec![line(call(NEVER_SENT_ID, "forecast", json!({"city": "Oslo"})))];
    for message in script {
        let asks = message.get("id").is_some();
        let text = line(message);
        input.write_all(text.as_bytes())?;
        history.push(text);
        if asks {
            let is_reply =
                |line: &io::Result<String>| !line.as_ref().is_ok_and(|line| !line.starts_with('{'));
            history.push(output.find(is_reply).context("the server did not reply")??);
        }
    }
    writeln!(io::stdout(), "done")?;
    io::stdin().read_line(&mut String::new())?;
    std::hint::black_box(history);
    drop(input);
    server.wait()?;
    Ok(())
}

pub fn server() -> Result<()> {
    nix::sys::prctl::set_name(c"demo-weather")?;
    let mut output = io::stdout();
    for request in io::stdin().lines() {
        let request: Value = serde_json::from_str(&request?)?;
        let text = |text: &str, failed: bool| json!({"content": [{"type": "text", "text": text}], "isError": failed});
        let result = match (
            request["method"].as_str(),
            request["params"]["arguments"]["city"].as_str(),
        ) {
            (Some("initialize"), _) => {
                let server = json!({"name": "weather", "version": "1.2.0"});
                json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": server})
            }
            (Some("tools/list"), _) => {
                json!({"tools": [{"name": "forecast", "inputSchema": {"type": "object"}}]})
            }
            (_, Some("Seoul")) => text("Snow, -3 °C", false),
            (_, Some("Lisbon")) => {
                writeln!(output, "DEBUG: cache miss for Lisbon")?;
                text("Sun, 15 °C", false)
            }
            (_, Some(_)) => text("no such city", true),
            _ => continue,
        };
        output.write_all(line(json!({"id": request["id"], "result": result})).as_bytes())?;
    }
    Ok(())
}
