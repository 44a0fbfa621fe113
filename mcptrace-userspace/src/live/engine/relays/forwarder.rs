//! Watches what one process reads and writes on line transports, to tell whether it only passes messages on.

use std::collections::VecDeque;
use std::time::Duration;

use crate::evidence::Time;
use crate::live::engine::ids::{Party, Ticket};
use crate::live::engine::item::Origin;
use crate::live::engine::link::{Link, Output};
use crate::live::engine::links::MessageSighting;
use crate::protocol::Access;

/// More messages than a relay reads before it writes.
const MAX_READ_AHEAD: usize = 4096;
/// More links than a relay has. A process with more is an end.
const MAX_INPUTS: usize = 256;
/// How many messages a process may write that it read before the capture began, or in bytes that were lost.
const MAX_UNEXPLAINED: u32 = 8;
/// How long a process must pass messages on in both directions, and do nothing else, before it counts as a relay.
const PROBATION: Duration = Duration::from_secs(2);
/// How long a process that passes messages on in one direction has to show the other.
const FIRST_REPLY: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It has passed nothing on so far.
    Unknown,
    /// It passes one stream on to its standard output, as `cat`, `tee` and `sed` do.
    Filter,
    /// It passes messages on between other streams. Its messages wait until this time, or until it shows itself.
    Probation(Time),
    Relay,
    /// It is a client or a server. That is final.
    End,
}

pub struct Forwarder {
    pub party: Party,
    pub standing: Standing,
    /// Whether its links have been treated as one, so that their sessions must be parted if it becomes an end.
    pub was_folded: bool,
    /// Whether it was traced from its start.
    born: bool,
    inputs: Vec<Input>,
    pub routes: Vec<Route>,
    unexplained: u32,
}

struct Input {
    link: Link,
    recent: VecDeque<Read>,
    /// How many messages came before those.
    passed: usize,
    has_replies: bool,
    /// Whether the process was seen to read it, and not only to hold it open.
    is_certain: bool,
}

#[derive(Clone, Copy)]
struct Read {
    hash: u64,
    envelope_hash: u64,
    ticket: Ticket,
}

/// A link that the process reads, and one to which it passes that on.
pub struct Route {
    pub from: Link,
    pub to: Link,
    /// Whether it is a second copy, such as `tee` makes for a log.
    pub is_tap: bool,
    /// The number of the next message to pass on.
    next: usize,
}

impl Forwarder {
    pub fn new(party: Party, born: bool) -> Self {
        let (inputs, routes) = Default::default();
        Self {
            party,
            standing: Standing::Unknown,
            was_folded: false,
            born,
            inputs,
            routes,
            unexplained: 0,
        }
    }

    /// Whether its links count as one just now.
    pub fn folds(&self) -> bool {
        self.was_folded && self.standing != Standing::End
    }

    pub fn read(&mut self, sighting: &MessageSighting) {
        let at = self.inputs.iter().position(|input| input.link.is(&sighting.link)).unwrap_or_else(
            || {
                let link = sighting.link.clone();
                self.inputs.push(Input {
                    link,
                    recent: VecDeque::new(),
                    passed: 0,
                    has_replies: false,
                    is_certain: false,
                });
                self.inputs.len() - 1
            },
        );
        let input = &mut self.inputs[at];
        input.is_certain |= sighting.access == Access::Read;
        let &MessageSighting { hash, envelope_hash, ticket, .. } = sighting;
        // Its writer's sighting and its reader's both come here.
        let is_newest = input.recent.back().is_none_or(|last| last.ticket < ticket);
        if is_newest || input.recent.iter().rev().all(|read| read.ticket != ticket) {
            input.has_replies |= sighting.kind.is_reply();
            input.recent.push_back(Read { hash, envelope_hash, ticket });
            if input.recent.len() > MAX_READ_AHEAD {
                input.recent.pop_front();
                input.passed += 1;
            }
        }
        if self.inputs.len() > MAX_INPUTS {
            self.become_end();
        }
    }

    /// Judges a message that it wrote. Gives where it got it, and the item that it passed on to its main output.
    pub fn wrote(&mut self, sighting: &MessageSighting) -> (Origin, Option<Ticket>) {
        let known = self.routes.iter().position(|route| route.to.is(&sighting.link));
        let passed = known
            .or_else(|| self.add_route(sighting))
            .and_then(|route| self.follow(route, sighting));
        if let Some(passed) = passed.filter(|_| self.standing != Standing::End) {
            return passed;
        }
        // A filter may have read it before the capture began, or in bytes that were lost. Any other process that is
        // in doubt is an end, which loses nothing.
        let is_unseen = self.inputs.first().map_or(!self.born, |input| input.link.facts().lossy);
        let may_be_filter = self.routes.is_empty()
            && self.inputs.len() <= 1
            && sighting.link.facts().output == Output::Standard;
        self.unexplained += 1;
        if self.standing == Standing::End
            || may_be_filter && is_unseen && self.unexplained <= MAX_UNEXPLAINED
        {
            return (Origin::Own, None);
        }
        // A filter may add to what it passes on, as long as it does not answer.
        let answers =
            sighting.kind.is_reply() && self.inputs.iter().all(|input| !input.has_replies);
        if self.standing == Standing::Filter
            && known.is_some()
            && self.inputs.len() == 1
            && !answers
        {
            return (Origin::Rewritten, None);
        }
        self.become_end();
        (Origin::Own, None)
    }

    /// Finds the input that a first message on an output came from.
    fn add_route(&mut self, sighting: &MessageSighting) -> Option<usize> {
        // A child that has just forked holds its parent's input for a moment, and may have been taken for its reader.
        self.inputs.retain(|input| {
            input.is_certain
                || input.link.party(Access::Read).is_none_or(|reader| reader.is(&self.party))
                || self.routes.iter().any(|route| route.from.is(&input.link))
        });
        let to = &sighting.link;
        let is_filter = self.inputs.len() == 1
            && (self.standing == Standing::Filter
                || self.routes.is_empty() && to.facts().output == Output::Standard);
        let is_taken = |input: &Input| self.routes.iter().any(|route| route.from.is(&input.link));
        let find = |input: &Input| {
            let (writer, reader) = (input.link.party(Access::Write), to.party(Access::Read));
            let is_echo = input.link.connection_id() == to.connection_id()
                || writer.zip(reader).is_some_and(|(writer, reader)| writer.is(&reader));
            // Only a filter may change a message, and only one that reads its standard input is taken for one then.
            let may_change = is_filter && input.link.facts().is_input && self.routes.is_empty();
            let fits = |read: &Read| {
                read.hash == sighting.hash
                    || may_change && read.envelope_hash == sighting.envelope_hash
            };
            let at = input
                .recent
                .iter()
                .position(fits)
                .filter(|_| !is_echo && (is_filter || !is_taken(input)))?;
            // Anything but a filter must have passed on all that both links have carried.
            let is_whole = at == 0
                && !input.link.facts().lossy
                && !to.facts().lossy
                && to.facts().messages.values().all(|count| *count <= 1);
            (is_whole || is_filter).then(|| Route {
                from: input.link.clone(),
                to: to.clone(),
                is_tap: is_taken(input),
                next: input.passed + at,
            })
        };
        let route = self.inputs.iter().find_map(find)?;
        self.routes.push(route);
        let after =
            |wait: Duration| Standing::Probation(Time(sighting.by.time.0 + wait.as_nanos() as i64));
        self.standing = match self.standing {
            _ if is_filter => Standing::Filter,
            Standing::Relay => Standing::Relay,
            _ if self.is_two_way() => after(PROBATION),
            _ => after(FIRST_REPLY),
        };
        self.was_folded |= is_filter;
        Some(self.routes.len() - 1)
    }

    fn is_two_way(&self) -> bool {
        self.routes.iter().filter(|route| !route.is_tap).count() > 1
    }

    fn follow(
        &mut self,
        route: usize,
        sighting: &MessageSighting,
    ) -> Option<(Origin, Option<Ticket>)> {
        let route = &mut self.routes[route];
        let input = self.inputs.iter().find(|input| input.link.is(&route.from))?;
        let start = route.next.saturating_sub(input.passed);
        let is_filter = self.standing == Standing::Filter;
        let is_lossy = route.from.facts().lossy || route.to.facts().lossy;
        let unforwarded = || input.recent.iter().enumerate().skip(start);
        let (origin, (at, read)) = match unforwarded().find(|(_, read)| read.hash == sighting.hash)
        {
            // To leave a message out is to change the stream.
            Some(found) if found.0 == start || is_filter => (Origin::Copy, found),
            Some(_) => return None,
            None if is_lossy && is_filter => {
                // Where sightings are lost, the others can come out of turn.
                let mut earlier = input.recent.iter().enumerate().rev();
                (Origin::Copy, earlier.find(|(_, read)| read.hash == sighting.hash)?)
            }
            None => {
                let changed =
                    unforwarded().find(|(_, read)| read.envelope_hash == sighting.envelope_hash);
                (Origin::Rewritten, changed.filter(|_| is_filter)?)
            }
        };
        route.next = route.next.max(input.passed + at + 1);
        Some((origin, (!route.is_tap).then_some(read.ticket)))
    }

    /// Ends its probation if that is due at `now`, or at once with no time.
    pub fn review(&mut self, now: Option<Time>) {
        if matches!(self.standing, Standing::Probation(until) if now.is_none_or(|now| now >= until))
        {
            if self.is_two_way() {
                (self.standing, self.was_folded) = (Standing::Relay, true);
            } else {
                self.become_end();
            }
        }
    }

    pub fn become_end(&mut self) {
        (self.standing, self.inputs) = (Standing::End, Vec::new());
    }
}
