//! Looks at the targets' threads a few times a second, for calls that do not return and loops that make none.

use std::collections::BTreeMap;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use mcptrace_common::activity::Entered;

use super::blocked::Blocked;
use super::calls::Meaning;
use super::repeats::MAX_ROWS;
use crate::evidence::Time;
use crate::evidence::activity::{Activity, Op, Wait, WaitKind, milliseconds};
use crate::live::event::{Clock, NANOSECONDS_A_TICK};
use crate::procfs;

const PERIOD: Duration = Duration::from_millis(200);

/// A thread as it was last seen.
struct Thread {
    seen: Time,
    cpu: Duration,
    state: Option<State>,
}

/// Something that a thread has been doing at each look.
struct State {
    phase: Phase,
    record: Activity,
    /// The thread's processor time when it began.
    cpu: Duration,
    /// Whether a record has said that it is going on.
    announced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Stopped,
    InCall(Entered),
}

pub struct Threads {
    entered: HashMap<MapData, u32, Entered>,
    slow: Duration,
    clock: Clock,
    attached: u64,
    next_look: Time,
    known: BTreeMap<u32, Thread>,
    /// The most threads that one look has left out.
    pub overflow: u64,
}

impl Threads {
    pub fn new(
        entered: HashMap<MapData, u32, Entered>,
        slow: Duration,
        clock: Clock,
        attached: u64,
    ) -> Self {
        Self {
            entered,
            slow,
            clock,
            attached,
            next_look: Time(0),
            known: BTreeMap::new(),
            overflow: 0,
        }
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.next_look
    }

    pub fn look(&mut self, targets: &[u32], meanings: &[Meaning], out: &mut Vec<Activity>) {
        let (began, mut before) = (self.clock.now(), std::mem::take(&mut self.known));
        let mut threads = targets
            .iter()
            .flat_map(|&pid| procfs::numbered(pid, "task").map(move |thread| (pid, thread)));
        for (pid, id) in threads.by_ref().take(MAX_ROWS) {
            let Some((letter, cpu)) = status(pid, id) else { continue };
            let (now, last) = (self.clock.now(), before.remove(&id));
            let worked = last
                .as_ref()
                .is_some_and(|last| cpu.saturating_sub(last.cpu) * 2 > now.since(last.seen));
            let entered = self.entered.get(&id, 0).ok();
            let phase = match letter {
                'T' | 't' => Phase::Stopped,
                _ if letter == 'R' || worked => Phase::Running,
                _ => Phase::InCall(entered.unwrap_or(0)),
            };
            let mut state = last.and_then(|last| Some((last.seen, last.state?)));
            if let Some((seen, ended)) = state.take_if(|(_, state)| state.phase != phase) {
                self.end(ended, seen, out);
            }
            let mut state = state.map(|(_, state)| state).or_else(|| {
                // A thread that the probes know to be between calls is only waiting for a page.
                let record = match phase {
                    Phase::InCall(_) if entered == Some(0) => return None,
                    _ => self.begin(phase, Blocked { pid, thread: id, targets }, meanings)?,
                };
                Some(State { phase, record, cpu, announced: false })
            });
            if let Some(state) = &mut state {
                state.update(now, cpu, self.slow, out);
            }
            self.known.insert(id, Thread { seen: now, cpu, state });
        }
        self.overflow = self.overflow.max(threads.count() as u64);
        for Thread { seen, state, .. } in before.into_values() {
            state.into_iter().for_each(|state| self.end(state, seen, out));
        }
        // However many threads there are, looking takes a tenth of the time at most.
        let now = self.clock.now();
        self.next_look = Time(now.0 + PERIOD.max(now.since(began) * 10).as_nanos() as i64);
    }

    fn begin(&self, phase: Phase, thread: Blocked, meanings: &[Meaning]) -> Option<Activity> {
        let plain =
            |kind| Activity { wait: Some(Box::new(Wait::new(kind))), ..Activity::default() };
        let (mut record, began) = match phase {
            Phase::Running => (plain(WaitKind::Busy), self.clock.now()),
            Phase::Stopped => (plain(WaitKind::Stopped), self.clock.now()),
            Phase::InCall(entered) => {
                let began = self.clock.at(entered.max(self.attached));
                // Describing a wait costs more than seeing it, and most are over soon.
                if entered != 0 && self.clock.now().since(began) < self.slow / 4 {
                    return None;
                }
                let record = thread.describe(meanings)?;
                if self.entered.get(&thread.thread, 0).unwrap_or(0) != entered {
                    return None;
                }
                (record, began)
            }
        };
        let wait = record.wait.as_mut()?;
        (wait.thread, wait.began) = (Some(thread.thread), Some(began));
        wait.before_attach =
            phase == Phase::InCall(0) || self.next_look == Time(0) && phase == Phase::Stopped;
        Some(Activity { pid: thread.pid, op: Some(Op::Slow), ..record })
    }

    /// The end of a call comes from the probes, with its exact time, unless this look has overtaken that event.
    fn end(&self, state: State, seen: Time, out: &mut Vec<Activity>) {
        if state.announced {
            out.push(until(state.record, seen, false));
        }
    }

    /// What was seen of a call that has now returned.
    pub fn returned(&mut self, thread: u32, entered: Entered) -> Option<Activity> {
        let state = &mut self.known.get_mut(&thread)?.state;
        Some(state.take_if(|state| state.phase == Phase::InCall(entered))?.record)
    }

    /// Reports what was going on at the last look.
    pub fn finish(&mut self, out: &mut Vec<Activity>) {
        for Thread { seen, state, .. } in std::mem::take(&mut self.known).into_values() {
            out.extend(
                state.filter(|state| state.announced).map(|state| until(state.record, seen, true)),
            );
        }
    }
}

impl State {
    /// Says, once, that it has become slow: so it shows while it lasts, and in evidence that is cut short.
    fn update(&mut self, now: Time, cpu: Duration, slow: Duration, out: &mut Vec<Activity>) {
        let Some(wait) = &mut self.record.wait else { return };
        let lasted = match self.phase {
            Phase::Running => {
                let used = cpu.saturating_sub(self.cpu);
                wait.cpu_ms = Some(milliseconds(used));
                used
            }
            _ => now.since(wait.began.unwrap_or(now)),
        };
        if !self.announced && lasted >= slow {
            self.announced = true;
            out.push(until(self.record.clone(), now, true));
        }
    }
}

/// The record of a wait as it stands at `time`.
pub fn until(mut record: Activity, time: Time, ongoing: bool) -> Activity {
    if let Some(wait) = &mut record.wait {
        wait.ongoing = ongoing;
        record.duration_ms = wait.began.map(|began| milliseconds(time.since(began)));
    }
    Activity { time, ..record }
}

/// A living thread's state and its processor time.
fn status(pid: u32, thread: u32) -> Option<(char, Duration)> {
    let stat = procfs::thread_stat(pid, thread).filter(|stat| !matches!(stat.state, 'Z' | 'X'))?;
    Some((stat.state, Duration::from_nanos((stat.utime + stat.stime) * NANOSECONDS_A_TICK)))
}
