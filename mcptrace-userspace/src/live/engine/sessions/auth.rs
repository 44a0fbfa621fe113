//! Follows a client's OAuth authorisation after a 401: discovery, registration and the token request.
//!
//! Of each step it keeps the address, the status and the error code, and of a metadata document its addresses.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::evidence::{Auth, AuthStep, Time};
use crate::live::engine::ids::{Party, SessionKey};
use crate::live::engine::item::Exchange;
use crate::protocol::http::{challenge_parameter, origin_form, public_url};
use crate::protocol::json;

/// Long enough for a person to sign in.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_FLOWS: usize = 64;
/// The members of a metadata document that name a step's address.
const ENDPOINTS: [(&str, AuthStep); 3] = [
    ("registration_endpoint", AuthStep::Registration),
    ("authorization_endpoint", AuthStep::Authorization),
    ("token_endpoint", AuthStep::Token),
];

#[derive(Default)]
pub struct Flows(VecDeque<Flow>);

struct Flow {
    session: SessionKey,
    began: Time,
    client: Option<Party>,
    server: Option<Party>,
    host: Option<String>,
    /// The paths that the server has advertised.
    paths: Vec<(String, AuthStep)>,
}

fn path_of(url: &str) -> &str {
    origin_form(url).split('?').next().unwrap_or_default().trim_end_matches('/')
}

fn host(exchange: &Exchange) -> Option<&str> {
    exchange.request.as_ref()?.header("host")
}

impl Flows {
    /// A request of a session has been refused with 401.
    pub fn begin(
        &mut self,
        session: SessionKey,
        exchange: &Exchange,
        [client, server]: [Option<Party>; 2],
        began: Time,
    ) {
        let challenge = exchange.response.as_ref().and_then(|head| head.header("www-authenticate"));
        let metadata =
            challenge.and_then(|challenge| challenge_parameter(challenge, "resource_metadata"));
        let paths =
            Vec::from_iter(metadata.map(|url| (path_of(url).into(), AuthStep::ResourceMetadata)));
        self.0.retain(|flow| flow.session != session);
        self.0.truncate(MAX_FLOWS - 1);
        self.0.push_front(Flow {
            session,
            began,
            client,
            server,
            host: host(exchange).map(Into::into),
            paths,
        });
    }

    /// The session whose authorisation an exchange is a step of, and which step.
    pub fn step(
        &self,
        exchange: &Exchange,
        [client, server]: [Option<Party>; 2],
        now: Time,
    ) -> Option<(SessionKey, AuthStep)> {
        let path = path_of(exchange.request.as_ref()?.path.as_deref()?);
        let is_party = |flow: &&Flow| match flow.client.zip(client) {
            Some((a, b)) => a.is(&b),
            None => client.is_none() && flow.server.zip(server).is_some_and(|(a, b)| a.is(&b)),
        };
        let flows =
            || self.0.iter().filter(|flow| now.since(flow.began) < PATIENCE).filter(is_party);
        let advertised = |flow: &Flow| {
            Some((flow.session, flow.paths.iter().find(|known| known.0 == path)?.1.clone()))
        };
        flows().find_map(advertised).or_else(|| {
            let flow =
                flows().find(|flow| flow.host.as_deref() == host(exchange)).or(flows().next())?;
            Some((flow.session, usual_step(exchange.method()?, path)?))
        })
    }

    /// Reads what is kept of a step's response.
    pub fn read(&mut self, session: SessionKey, step: AuthStep, exchange: &Exchange) -> Auth {
        let text = exchange.filing.text.trim_ascii();
        let is_code = |code: &str| {
            code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
        };
        let error =
            json::get_string(text, &["error"]).filter(|code| is_code(code)).map(String::from);
        let mut endpoints = BTreeMap::new();
        if step == AuthStep::ResourceMetadata {
            let server = json::get(text, &["authorization_servers"])
                .and_then(|list| json::string(json::elements(list).next()?));
            let members = [
                ("resource", json::get_string(text, &["resource"])),
                ("authorization_server", server),
            ];
            endpoints.extend(
                members
                    .into_iter()
                    .filter_map(|(name, url)| Some((name.into(), public_url(&url?)))),
            );
        } else if step == AuthStep::ServerMetadata {
            let flow = self.0.iter_mut().find(|flow| flow.session == session);
            let found = ENDPOINTS.into_iter().filter_map(|(name, step)| {
                Some((name, step, public_url(&json::get_string(text, &[name])?)))
            });
            let found: Vec<_> = found.collect();
            if let Some(flow) = flow.filter(|_| !found.is_empty()) {
                flow.paths.retain(|known| known.1 == AuthStep::ResourceMetadata);
                flow.paths
                    .extend(found.iter().map(|(_, step, url)| (path_of(url).into(), step.clone())));
            }
            endpoints.extend(found.into_iter().map(|(name, _, url)| (name.into(), url)));
            endpoints.extend(
                json::get_string(text, &["issuer"]).map(|url| ("issuer".into(), public_url(&url))),
            );
        }
        Auth { step, error, endpoints }
    }
}

/// The step that a request is by the paths of RFC 8414 and RFC 9728, and those that MCP's clients fall back on.
fn usual_step(method: &str, path: &str) -> Option<AuthStep> {
    let is_known = |name: &str| {
        path.split_once("/.well-known/").is_some_and(|(_, rest)| rest.starts_with(name))
    };
    match (method, path.rsplit('/').next()?) {
        ("GET", _) if is_known("oauth-protected-resource") => Some(AuthStep::ResourceMetadata),
        ("GET", _)
            if is_known("oauth-authorization-server") || is_known("openid-configuration") =>
        {
            Some(AuthStep::ServerMetadata)
        }
        ("POST", "register") => Some(AuthStep::Registration),
        ("GET", "authorize") => Some(AuthStep::Authorization),
        ("POST", "token") => Some(AuthStep::Token),
        _ => None,
    }
}
