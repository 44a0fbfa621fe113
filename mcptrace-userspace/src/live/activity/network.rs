//! Follows a connection from `connect` to its outcome, and a DNS question to its answer.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{Packet, PacketFlag, QTYPE, RCODE};

use super::calls::error_name;
use super::repeats::MAX_ROWS;
use super::report::Report;
use crate::evidence::Time;
use crate::evidence::activity::{Activity, Lookup, NO_REPLY, Op, milliseconds};

/// TCP's states.
const ESTABLISHED: u16 = 1;
const SYN_SENT: u16 = 2;
const CLOSED: u16 = 7;
/// Resolvers give up on a question well before this.
const DNS_PATIENCE: Duration = Duration::from_secs(30);

/// What has been begun and has no outcome yet, by the inode of its socket.
#[derive(Default)]
pub struct Network {
    connecting: BTreeMap<u64, Activity>,
    asked: BTreeMap<(u64, u16), Activity>,
    /// How many were not followed, as a table was full.
    pub overflow: u64,
}

impl Network {
    /// Takes a call on a socket, as a record with its peer and error. Gives the record back if it is still to be
    /// written; what it settles goes to `out`.
    pub fn call(
        &mut self,
        report: &Report,
        mut record: Activity,
        out: &mut Vec<Activity>,
    ) -> Option<Activity> {
        let (socket, state) = (report.call.inode, report.call.socket.state);
        let name = record.call.clone().unwrap_or_default();
        let error = match name.as_str() {
            "getsockopt" if report.error().is_none() => {
                Some(report.extra() as i32).filter(|code| *code != 0)
            }
            _ => report.error(),
        };
        record.error = error.map(error_name);
        if !report.is_stream() || !report.pieces[1].is_empty() {
            self.lookups(report, &record, out);
        }
        if !report.is_stream() {
            // A connected datagram socket has no peer that could refuse: resolvers make them just to rank addresses.
            return error.map(|_| Activity { op: None, ..record });
        }
        match (name.as_str(), error) {
            ("connect", Some(libc::EALREADY)) => return None,
            ("connect", Some(libc::EINPROGRESS)) => {
                if self.has_room() {
                    self.connecting.insert(socket, Activity { error: None, ..record });
                }
                return None;
            }
            _ => {}
        }
        let is_settled = name == "close" || error.is_some() || state != SYN_SENT;
        if let Some(begun) = is_settled.then(|| self.connecting.remove(&socket)).flatten() {
            let failed = error.is_some_and(|code| code != libc::EISCONN) && state != ESTABLISHED;
            let unanswered = name == "close" && matches!(state, SYN_SENT | CLOSED);
            out.push(Activity {
                op: Some(if unanswered { Op::Unanswered } else { Op::Connect }),
                error: record.error.clone().filter(|_| failed),
                ..ended(begun, record.time)
            });
            if failed || name == "connect" {
                return None;
            }
        }
        record.op = match record.op {
            Some(Op::Read) => Some(Op::Receive),
            Some(Op::Write) => Some(Op::Send),
            other => other,
        };
        let moved = report.is_inet() && record.bytes.is_some();
        (error.is_some() || moved || name == "connect" && report.call.result == 0).then_some(record)
    }

    fn has_room(&mut self) -> bool {
        let is_full = self.connecting.len() + self.asked.len() >= MAX_ROWS;
        self.overflow += u64::from(is_full);
        !is_full
    }

    fn lookups(&mut self, report: &Report, record: &Activity, out: &mut Vec<Activity>) {
        let socket = report.call.inode;
        if record.error.is_some() || record.call.as_deref() == Some("close") {
            let error = record.error.clone().unwrap_or(NO_REPLY.into());
            let lost = self.asked.extract_if((socket, 0)..=(socket, u16::MAX), |_, _| true);
            out.extend(lost.map(|(_, asked)| failed(asked, &error, record.time)));
        }
        // Over TCP a message follows its length, which may have been read apart.
        let packets = report.pieces[1..3].iter().filter_map(|bytes| {
            let framed = bytes.split_first_chunk().filter(|(length, rest)| {
                report.is_stream() && usize::from(u16::from_be_bytes(**length)) == rest.len()
            });
            Packet::parse(framed.map_or(bytes, |(_, rest)| rest)).ok()
        });
        for packet in packets {
            let Some(asked) = question(&packet, record) else { continue };
            let key = (socket, packet.id());
            if packet.has_flags(PacketFlag::RESPONSE) {
                let begun = self.asked.remove(&key).unwrap_or_else(|| asked.clone());
                out.push(Activity {
                    error: code(&packet),
                    dns: asked.dns,
                    ..ended(begun, record.time)
                });
            } else if self.has_room() {
                self.asked.entry(key).or_insert(asked);
            }
        }
    }

    /// Gives up on old questions.
    pub fn expire(&mut self, now: Time, out: &mut Vec<Activity>) {
        let old = self.asked.extract_if(.., |_, asked| now.since(asked.time) >= DNS_PATIENCE);
        out.extend(old.map(|(_, asked)| failed(asked, NO_REPLY, now)));
    }

    /// Reports what has waited at least `slow` when the capture ends.
    pub fn finish(&mut self, now: Time, slow: Duration, out: &mut Vec<Activity>) {
        let is_late = |begun: &Activity| now.since(begun.time) >= slow;
        let asked = std::mem::take(&mut self.asked).into_values().filter(is_late);
        out.extend(asked.map(|asked| failed(asked, NO_REPLY, now)));
        let connecting = std::mem::take(&mut self.connecting).into_values().filter(is_late);
        out.extend(
            connecting.map(|begun| Activity { op: Some(Op::Unanswered), ..ended(begun, now) }),
        );
    }
}

fn ended(begun: Activity, time: Time) -> Activity {
    Activity { duration_ms: Some(milliseconds(time.since(begun.time))), time, ..begun }
}

fn failed(asked: Activity, error: &str, time: Time) -> Activity {
    Activity { error: Some(error.into()), ..ended(asked, time) }
}

/// A message's question, and its answers if it has any.
fn question(packet: &Packet, call: &Activity) -> Option<Activity> {
    let question = packet.questions.first()?;
    let answers = packet.answers.iter().filter_map(|answer| match &answer.rdata {
        RData::A(data) => Some(Ipv4Addr::from(data.address).to_string()),
        RData::AAAA(data) => Some(Ipv6Addr::from(data.address).to_string()),
        RData::CNAME(name) => Some(name.0.to_string()),
        RData::PTR(name) => Some(name.0.to_string()),
        _ => None,
    });
    let lookup = Lookup {
        name: question.qname.to_string(),
        r#type: match question.qtype {
            QTYPE::TYPE(kind) => format!("{kind:?}"),
            other => format!("{other:?}"),
        },
        answers: answers.collect(),
    };
    Some(Activity {
        time: call.time,
        pid: call.pid,
        op: Some(Op::Dns),
        peer: call.peer.clone(),
        dns: Some(Box::new(lookup)),
        ..Activity::default()
    })
}

fn code(packet: &Packet) -> Option<String> {
    Some(match packet.rcode() {
        RCODE::NoError => return None,
        RCODE::NameError => "NXDOMAIN".into(),
        RCODE::ServerFailure => "SERVFAIL".into(),
        RCODE::FormatError => "FORMERR".into(),
        RCODE::NotImplemented => "NOTIMP".into(),
        other => format!("{other:?}").to_uppercase(),
    })
}
