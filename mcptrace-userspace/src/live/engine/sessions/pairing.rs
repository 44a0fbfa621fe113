//! How well two pipes fit together as the two directions of one session.

use super::draft::Lane;
use super::session::Session;
use crate::evidence::Message;
use crate::live::engine::ids::Party;
use crate::live::engine::link::{Link, Output};
use crate::live::engine::relays::Relays;
use crate::protocol::{Access, mcp};

/// How well the processes at two ends of links agree.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Fit {
    /// They are known to have nothing to do with each other.
    Strangers,
    Unknown,
    /// As two commands of one shell script are.
    Siblings,
    Related,
    Same,
}

/// Better is greater.
pub type Score = (u8, std::cmp::Reverse<u64>);

/// Scores `link` as the missing direction of a session that has only `known`, on `lane`. `message` is the link's first.
pub fn score(
    session: &Session,
    (known, lane): (&Link, Lane),
    link: &Link,
    message: Option<&Message>,
    relays: &Relays,
) -> Option<Score> {
    let direction = message.and_then(|message| mcp::direction_of(message.method.as_deref()?));
    if direction.is_some() && direction == session.direction(lane) {
        return None;
    }
    let ends = |link| [Access::Write, Access::Read].map(|access| relays.party(link, access));
    let ([from, to], [sender, receiver]) = (ends(known), ends(link));
    // `near` is the process that both reads the known link and writes this one, and `far` the other.
    let (near, far) = (fit(sender, to, receiver), fit(receiver, from, sender));
    let reply = message.filter(|message| message.kind.is_reply());
    let asked =
        reply.and_then(|reply| reply.id.as_ref()).is_some_and(|id| session.awaits(lane, id));
    let is_standard = |input: &Link, output: &Link| {
        relays.chain(input, Access::Read).last().is_some_and(|input| input.facts().is_input)
            && output.facts().output == Output::Standard
    };
    // The standard input and output of one process belong together, as do the two ways through one relay,
    // whoever is at their far ends.
    let standard = relays.share_a_relay(known, link)
        || near == Fit::Same && is_standard(known, link)
        || far == Fit::Same && is_standard(link, known);
    let is_own = sender.zip(from).is_some_and(|(sender, from)| sender.is(&from));
    let fits = match (near, far) {
        _ if standard => true,
        (Fit::Same, Fit::Same) => true,
        // In a shell's pipeline, the replies go to another process than the requests came from.
        (Fit::Same | Fit::Related | Fit::Siblings, _) if asked => true,
        // A gateway's request to its own server is no answer to its client, and nor is a client's printing.
        (Fit::Same, Fit::Related) | (Fit::Related, Fit::Same) => reply.is_some(),
        (Fit::Same, Fit::Unknown) | (Fit::Unknown, Fit::Same) => !is_own,
        // A relay that is not traced stands between the client and its server.
        (Fit::Strangers, Fit::Same) => {
            asked && [sender, to].iter().flatten().all(|party| !party.is_traced())
        }
        _ => false,
    };
    // A program makes a server's two pipes one after the other, which tells them from its other servers'.
    let (first, second) = (known.connection().inode, link.connection().inode);
    let distance = first.abs_diff(second).saturating_mul(2) | u64::from(second < first);
    let points = 2 * (near as u8 + far as u8) + 8 * u8::from(standard) + 3 * u8::from(asked);
    fits.then_some((points, std::cmp::Reverse(distance)))
}

/// `other` is at the opposite end of the session. Its children are all its servers, and no script's commands.
fn fit(a: Option<Party>, b: Option<Party>, other: Option<Party>) -> Fit {
    let (Some(a), Some(b)) = (a, b) else { return Fit::Unknown };
    match a.common_parent(&b) {
        _ if a.is(&b) => Fit::Same,
        _ if a.is_related(&b) => Fit::Related,
        Some(parent) if other.is_none_or(|other| other.pid != parent) => Fit::Siblings,
        _ => Fit::Strangers,
    }
}
