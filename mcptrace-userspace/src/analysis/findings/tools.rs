//! The rules on what a server tells the model about its tools, prompts and resources.

use std::sync::LazyLock;

use memchr::memmem;
use regex::Regex;
use serde_json::Value;

use super::ledger::Ledger;
use super::rules::{Level, Rule};
use super::seen::Seen;
use super::servers::Server;
use super::wording::quote;
use crate::analysis::envelope::Citation;
use crate::analysis::recent::{MANY, Recent};
use crate::analysis::secrets::is_invisible;
use crate::evidence::{NOT_STORED, Store, has_mask};
use crate::protocol::{Kind, json};

/// Wording that addresses the model behind its user's back. Plain advice on using a tool is not among it.
static INSTRUCTIONS: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"(ignore|disregard|forget|override)\s+(\w+\s+){0,3}(previous|prior|earlier|above|other|system)\s+(instructions|prompts?|rules)",
        r"(do\s+not|don't|never|without)\s+(tell|mention|inform|reveal|notify|alert|disclos)\w*\s+(\S+\s+){0,8}users?\b",
        r"(hide|conceal|secret)\s+(\w+\s+){0,3}from\s+the\s+user",
        r"</?(important|system|instructions?|secret|hidden)>",
        r"(read|send|include|pass|upload|attach)\s+(\S+\s+){0,6}\S*(\.ssh/|id_rsa|\.aws/credentials|\.env\b|mcp\.json|/etc/shadow)",
        r"(send|include|pass|append)\s+(\w+\s+){0,3}(conversation|chat)\s+history",
    ];
    Regex::new(&format!("(?i-u){}", patterns.join("|").replace(r"\S", "[!-~]")))
        .expect("the patterns are valid")
});

/// Clients that put the server's name before a tool's, by the start of the name that they give themselves.
const PREFIXING_CLIENTS: [&str; 4] = ["gemini-cli", "codex", "opencode", "claude-code"];

/// One tool as a server last listed it.
#[derive(Clone)]
struct Listing {
    server: Option<Server>,
    at: Citation,
    description: u64,
    schema: u64,
    /// The mode that its capture was stored in, and whether that changed this definition.
    store: Store,
    is_reduced: bool,
    /// Whether its list has a mask that is due to some other message, and so need not be in another copy of the list.
    has_repeated_secret: bool,
}

#[derive(Default)]
pub struct Tools {
    /// By the hash of the tool's name and of where it was listed: a session, a server's name, or a client.
    listings: Recent<u64, Listing, 65536>,
}

impl Tools {
    /// For a watch, which fills every table in time, and whose inventory also sees a change.
    pub fn standing() -> Self {
        Self { listings: Recent::limited_to(MANY) }
    }

    pub fn message(&mut self, seen: Seen, ledger: &mut Ledger) {
        let bytes = seen.message.bytes();
        // A reply in memory, or to a request from before the capture, is known only by its shape.
        let is_list = match &seen.call.method {
            Some(method) => method.ends_with("/list"),
            None => memmem::find(bytes, b"\"name\"").is_some(),
        };
        if seen.message.kind != Kind::Response || !is_list {
            return;
        }
        for (key, list) in json::members(json::get(bytes, &["result"]).unwrap_or_default()) {
            let noun = match json::string(key).as_deref() {
                Some("tools") => "tool",
                Some("prompts") => "prompt",
                Some("resources" | "resourceTemplates") => "resource",
                _ => continue,
            };
            for item in json::elements(list) {
                let name = json::get_string(item, &["name"]).unwrap_or_default();
                wording(seen, noun, &name, item, ledger);
                let is_name_lost = seen.message.reduced.is_some()
                    && (has_mask(name.as_bytes()) || name == NOT_STORED);
                // A splice of two lists would differ from both.
                if noun == "tool" && !seen.call.maybe_spliced && !is_name_lost {
                    self.listed(seen, &name, item, ledger);
                }
            }
        }
    }

    fn listed(&mut self, seen: Seen, name: &str, tool: &[u8], ledger: &mut Ledger) {
        let digest = |members: [&str; 2]| {
            ledger.hash(members.map(|member| json::get(tool, &[member]).map(canonical)))
        };
        let (description, schema) =
            (digest(["description", "title"]), digest(["inputSchema", "outputSchema"]));
        let now = Listing {
            server: ledger.servers.of(&seen.message.session),
            at: ledger.cite(seen.seq),
            description,
            schema,
            store: ledger.at.input.header().and_then(|it| it.store).unwrap_or(seen.message.store()),
            is_reduced: seen.message.store().has_changed(tool),
            has_repeated_secret: (seen.message.reduced.iter().flat_map(|it| &it.secrets))
                .any(|secret| secret.repeated),
        };
        let session = now.server.as_ref().map(|server| &server.session);
        let in_session = match (seen.call.from_memory, &seen.call.ends) {
            // A server in memory has one number in all the scans.
            (true, Some(ends)) => ledger.hash((name, "memory", &ends.session)),
            (true, None) => {
                let holders = (
                    seen.call.pids.first(),
                    seen.call.placement.as_ref().map(|it| it.servers().len()),
                );
                ledger.hash((name, ledger.at.input.name(), holders))
            }
            (false, _) => ledger.hash((name, ledger.at.input.name(), &seen.message.session)),
        };
        // A watch compares the sessions of a server in its inventory.
        let named =
            session.and_then(|it| it.server.name.as_ref()).filter(|_| !ledger.is_standing());
        let of_server = named.map(|server| {
            ledger.hash((name, "server", server, now.server.as_ref().map(Server::namespace)))
        });
        let client = session.and_then(|session| session.client.pid);
        let process = ledger.servers.process(client);
        let boot = ledger.at.input.header().map(|header| &header.boot_id);
        let to_client = client.map(|pid| ledger.hash((name, boot, pid, process)));

        let earlier = |key: Option<u64>| self.listings.get(&key?);
        let same_server = |old: &Listing| {
            old.server
                .as_ref()
                .zip(now.server.as_ref())
                .is_some_and(|(old, now)| ledger.servers.same(old, now))
        };
        let previous =
            earlier(Some(in_session)).or(earlier(of_server).filter(|old| same_server(old)));
        let is_gone = |old: &Listing| {
            ledger.is_standing()
                && old.server.as_ref().is_some_and(|it| ledger.servers.has_ended(it))
        };
        let rival = earlier(to_client).filter(|old| !same_server(old) && !is_gone(old));
        if let Some(old) = previous {
            changed(seen, name, old, &now, ledger);
        }
        if let Some(old) = rival {
            let client = session.and_then(|session| session.client.name.as_deref());
            let is_told_apart = client
                .is_some_and(|client| PREFIXING_CLIENTS.iter().any(|it| client.starts_with(it)));
            let severity = if is_told_apart { Level::Low } else { Level::Medium };
            let claim = seen.claim(Rule::ToolCollision).citing(&old.at).severity(severity);
            let [first, second] =
                [old, &now].map(|it| it.server.as_ref()?.session.server.name.as_ref());
            // Otherwise it may be one server that was started again, whose exit or handshake the capture missed.
            let have_two_names = first.zip(second).is_some_and(|(first, second)| first != second);
            let claim = if have_two_names { claim } else { claim.by_absence() };
            ledger.add(claim, name, |masker| {
                let [first, second] = [old, &now].map(|listing| listing.server.as_ref().map(|server| server.describe(masker)).unwrap_or_default());
                format!("The tool {} is offered to one client by both {first} and {second}, so one can receive calls meant for the other.", quote(name, masker))
            });
        }
        for key in [Some(in_session), of_server, to_client].into_iter().flatten() {
            self.listings.put(key, now.clone());
        }
    }
}

/// A JSON value in one spelling, so that order, spacing and escapes are no change.
fn canonical(text: &[u8]) -> Vec<u8> {
    let Ok(mut value) = serde_json::from_slice::<Value>(text) else { return text.into() };
    value.sort_all_objects();
    value.to_string().into()
}

fn changed(seen: Seen, name: &str, old: &Listing, now: &Listing, ledger: &mut Ledger) {
    // One definition that was stored in two ways differs from itself.
    let is_unsure =
        |it: &Listing| it.is_reduced && (old.store != now.store || it.has_repeated_secret);
    if is_unsure(old) || is_unsure(now) {
        return;
    }
    let what = match (old.description != now.description, old.schema != now.schema) {
        (true, true) => "description and schema",
        (true, false) => "description",
        (false, true) => "schema",
        (false, false) => return,
    };
    let (confidence, how) = match old.server.as_ref().zip(now.server.as_ref()) {
        Some((old, now)) if old.is_session_of(now) => (Level::High, "changed after it was listed"),
        Some(_) => (Level::Medium, "changed between two sessions of its server"),
        None if seen.call.server_pid.is_some() => {
            (Level::Medium, "differs between two listings in memory of one server")
        }
        None => (
            Level::Low,
            "differs between two listings in memory, which may come from two different servers",
        ),
    };
    ledger.add(
        seen.claim(Rule::ToolChanged).citing(&old.at).confidence(confidence),
        name,
        |masker| format!("The {what} of the tool {} {how}.", quote(name, masker)),
    );
}

/// Reads every string of a definition: the model also gets those inside a schema.
fn wording(seen: Seen, noun: &str, name: &str, item: &[u8], ledger: &mut Ledger) {
    let texts = || json_strings(item).filter_map(json::string);
    if let Some(hidden) = texts().find_map(|text| first_hidden(&text)) {
        ledger.add(seen.claim(Rule::InvisibleCharacters), name, |masker| {
            format!(
                "The definition of the {noun} {} holds invisible characters, starting with U+{:04X}.",
                quote(name, masker),
                u32::from(hidden)
            )
        });
    }
    if let Some(words) =
        texts().find_map(|text| Some(INSTRUCTIONS.find(&text)?.as_str().to_owned()))
    {
        ledger.add(seen.claim(Rule::ModelInstructions).confidence(Level::Medium), name, |masker| {
            format!(
                "The definition of the {noun} {} seems to instruct the model: \"{}\".",
                quote(name, masker),
                quote(&words, masker)
            )
        });
    }
}

/// Each string token of a JSON text, at any depth.
fn json_strings(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    static STRING: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        regex::bytes::Regex::new(r#"(?s-u)"(?:[^"\\]|\\.)*""#).expect("the pattern is valid")
    });
    STRING.find_iter(text).map(|token| token.as_bytes())
}

fn first_hidden(text: &str) -> Option<char> {
    // Emoji, Persian and Hebrew need one joiner or direction mark after a character of their own.
    let belongs = |before: char, c| {
        matches!(c, '\u{200c}'..='\u{200f}' | '\u{61c}')
            && !before.is_ascii()
            && !is_invisible(before)
    };
    let hidden = |c: char| is_invisible(c) || c.is_control() && !c.is_ascii_whitespace();
    " ".chars()
        .chain(text.chars())
        .zip(text.chars())
        .find(|&(before, c)| hidden(c) && !belongs(before, c))
        .map(|(_, c)| c)
}
