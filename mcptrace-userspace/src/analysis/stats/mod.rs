//! Counts, latencies and sizes of calls, by group, in one pass.

mod crossings;
mod group;
mod spread;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, Hash, Hasher};

use anyhow::ensure;
use foldhash::quality::RandomState;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crossings::Crossings;
pub use group::{Columns, Group, Label};
use spread::Tally;

use super::calls::{Call, Outcome, Step};
use super::envelope::{Context, Envelope, Page};
use super::feed::{Analyser, walk};
use super::hosts;
use super::inputs::Input;
use super::masked::masked;
use super::provenance::Provenance;
use super::secrets::Masker;
use super::show::{Filter, Matcher};
use crate::evidence::{Entry, GapReason, Record, Time};
use crate::units::Span;

pub const MAX_GROUPS: usize = 10_000;
/// The distinct latencies and sizes that all groups may hold; likewise the values behind distinct counts.
/// It is enough for the percentiles of a million messages to be exact.
const MAX_VALUES: usize = 550_000;
/// The bits that are kept of each value: all, then fewer each time that too many are held.
const PRECISION: [u32; 4] = [64, 11, 8, 5];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    Method,
    Tool,
    Server,
    Session,
    Pid,
    Transport,
    Outcome,
    ErrorCode,
    Host,
    Pod,
    Namespace,
    Container,
    Image,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    Count,
    Errors,
    Latency,
    Size,
}

#[derive(Clone, Debug, Default, schemars::JsonSchema, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Group by these fields. The pid is the server's, as is the container unless only the client runs in one [default:
    /// tool calls by tool, or by method if methods are selected; also by host if there are several]
    pub group_by: Vec<Field>,
    /// Also group by start time, in intervals of this length, such as 1min
    pub bucket: Option<Span>,
    /// Count the distinct values of these fields in each group
    pub distinct: Vec<Field>,
    /// Sort groups by this value, largest first; latency sorts by p95, and size by the total [default: count]
    pub sort: Sort,
    /// Show only the first N groups
    pub top: Option<usize>,
    /// Maximum number of groups to keep in memory [default: 10000]
    pub max_groups: Option<usize>,
    #[serde(flatten)]
    pub page: Page,
    #[serde(flatten)]
    pub filter: Filter,
}

impl Query {
    /// With nothing to group by, and no method asked for, only tool calls are counted.
    fn is_tool_table(&self) -> bool {
        self.group_by.is_empty() && self.bucket.is_none() && self.filter.method.is_empty()
    }

    fn fields(&self) -> &[Field] {
        let is_tool_call = |method: &String| method == "tools/call";
        match &self.filter.method {
            _ if !self.group_by.is_empty() || self.bucket.is_some() => &self.group_by,
            methods if methods.iter().all(is_tool_call) => &[Field::Tool],
            methods if methods.iter().any(is_tool_call) => &[Field::Method, Field::Tool],
            _ => &[Field::Method],
        }
    }
}

pub fn stats(
    inputs: &mut [Input],
    query: &Query,
    masker: Masker,
) -> anyhow::Result<Envelope<Vec<Group>>> {
    let inputs = hosts::select(inputs, &query.filter.host)?;
    let mut stats = Stats::new(query, masker, inputs.len())?.across(inputs);
    let mut context = walk(inputs, &mut stats)?;
    let groups = stats.finish(&mut context);
    Ok(Envelope::list(groups, query.page, context))
}

#[derive(Hash)]
enum Cell<'a> {
    Text(&'a str),
    /// Every file has its own `s1`.
    Session(&'a str, &'a str),
    /// Every namespace has its own pods.
    Pod(Option<&'a str>, &'a str),
    /// Every host has its own pids.
    Pid(Option<&'a str>, u32),
    Number(i64),
}

impl Field {
    fn name(self) -> &'static str {
        match self {
            Self::Method => "method",
            Self::Tool => "tool",
            Self::Server => "server",
            Self::Session => "session",
            Self::Pid => "pid",
            Self::Transport => "transport",
            Self::Outcome => "outcome",
            Self::ErrorCode => "error_code",
            Self::Host => "host",
            Self::Pod => "pod",
            Self::Namespace => "namespace",
            Self::Container => "container",
            Self::Image => "image",
        }
    }

    /// Whether a table by this field is about who served a call, so that each side of a bridge belongs in it.
    fn tells_sides_apart(self) -> bool {
        use Field::{Container, Image, Namespace, Pid, Pod, Server, Session};
        matches!(self, Session | Server | Pid | Pod | Namespace | Container | Image)
    }

    fn of<'a>(self, from: &'a Provenance, call: &'a Call) -> Option<Cell<'a>> {
        let container = || call.ends.as_ref()?.container();
        match self {
            Self::Method => call.method.as_deref().map(Cell::Text),
            Self::Tool => call.tool().map(Cell::Text),
            Self::Server => call.server().map(Cell::Text),
            Self::Session => call.session.as_deref().map(|id| Cell::Session(from.name(), id)),
            Self::Pid => call.server_pid.map(|pid| Cell::Pid(from.named_host(), pid)),
            Self::Transport => {
                call.transport.as_ref().map(|transport| Cell::Text(transport.as_str()))
            }
            Self::Outcome => call.outcome.map(|outcome| Cell::Text(outcome.as_str())),
            Self::ErrorCode => call.error_code.map(Cell::Number),
            Self::Host => from.host().map(Cell::Text),
            Self::Pod => container()
                .and_then(|it| Some(Cell::Pod(it.namespace.as_deref(), it.pod.as_ref()?))),
            Self::Namespace => container()?.namespace.as_deref().map(Cell::Text),
            Self::Container => Some(Cell::Text(container()?.name_or_id())),
            Self::Image => container()?.image.as_deref().map(Cell::Text),
        }
    }
}

#[derive(Default)]
struct Totals {
    /// How many groups were there before it, which settles ties.
    age: usize,
    group: Columns<Label>,
    count: u64,
    errors: u64,
    unanswered: u64,
    distinct: Vec<HashSet<u64>>,
    latency: Tally,
    size: Tally,
}

pub struct Stats<'a> {
    query: &'a Query,
    fields: Vec<Field>,
    /// Whether the host was added to the fields because there are several.
    has_added_host: bool,
    masker: Masker,
    several_inputs: bool,
    bucket: Option<i64>,
    matcher: Matcher,
    /// The open calls in which `--text` was found.
    with_text: HashSet<u64>,
    crossings: Crossings,
    hasher: RandomState,
    groups: HashMap<u64, Totals>,
    counted: u64,
    ungrouped: u64,
    /// An index into [`PRECISION`].
    coarseness: usize,
    values: usize,
    distinct_values: usize,
}

impl<'a> Stats<'a> {
    pub fn new(query: &'a Query, masker: Masker, inputs: usize) -> anyhow::Result<Self> {
        let bucket = query.bucket.as_ref().map(|span| span.duration);
        ensure!(
            bucket.is_none_or(|bucket| !bucket.is_zero()),
            "the bucket length cannot be zero; give one such as 1min"
        );
        Ok(Self {
            query,
            fields: query.fields().into(),
            has_added_host: false,
            masker,
            several_inputs: inputs > 1,
            bucket: bucket.map(|bucket| bucket.as_nanos().try_into().unwrap_or(i64::MAX)),
            matcher: Matcher::default(),
            with_text: HashSet::default(),
            crossings: Crossings::default(),
            hasher: RandomState::default(),
            groups: HashMap::default(),
            counted: 0,
            ungrouped: 0,
            coarseness: 0,
            values: 0,
            distinct_values: 0,
        })
    }

    /// Where the inputs are of several hosts, groups by host too, unless the query asks for totals over all of them.
    pub fn across(mut self, inputs: &[Input]) -> Self {
        let is_local = |field: &Field| matches!(field, Field::Pid | Field::Session);
        let is_chosen = !self.query.group_by.is_empty() || self.query.bucket.is_some();
        self.has_added_host = hosts::are_several(inputs)
            && !self.fields.contains(&Field::Host)
            && (!is_chosen || self.fields.iter().any(is_local));
        self.fields.splice(..0, self.has_added_host.then_some(Field::Host));
        self
    }

    /// Counts a call that passed the filters, unless it is the other side of one that is counted.
    #[inline]
    fn consider(&mut self, from: &Provenance, call: Call, passes: bool) {
        let is_counted_inside = call.went_into_container() && self.is_by_container();
        let passes = passes
            && !call.is_repeat
            && !call.maybe_spliced
            && !is_counted_inside
            && (!self.query.is_tool_table() || call.is("tools/call"));
        if call.outer.is_none() && call.inner.is_none() {
            if passes {
                self.add(from, &call);
            }
            return;
        }
        let mut hasher = self.hasher.build_hasher();
        let places = self.fields.iter().filter(|field| field.tells_sides_apart());
        places.for_each(|field| field.of(from, &call).hash(&mut hasher));
        for call in self.crossings.add(call, passes.then(|| hasher.finish())) {
            self.add(from, &call);
        }
    }

    /// Whether the table is by container and asks for no session or process, so that `docker` needs no row of its own.
    fn is_by_container(&self) -> bool {
        use Field::{Container, Image, Namespace, Pid, Pod, Session};
        let has = |fields: &[Field]| fields.iter().any(|field| self.fields.contains(field));
        let filter = &self.query.filter;
        has(&[Container, Image, Pod, Namespace])
            && !has(&[Session, Pid])
            && filter.session.is_empty()
            && filter.pid.is_empty()
    }

    fn add(&mut self, from: &Provenance, call: &Call) {
        self.counted += 1;
        let start = call
            .time
            .zip(self.bucket)
            .map(|(time, step)| (from.wall_time(call.seq, time), step))
            .map(|(time, step)| Time(time.0.saturating_sub(time.0.rem_euclid(step))));
        let mut hasher = self.hasher.build_hasher();
        start.hash(&mut hasher);
        self.fields.iter().for_each(|field| field.of(from, call).hash(&mut hasher));
        let key = hasher.finish();
        if !self.groups.contains_key(&key) {
            if self.groups.len() >= self.query.max_groups.unwrap_or(MAX_GROUPS) {
                return self.ungrouped += 1;
            }
            self.groups.insert(key, self.new_group(from, call, start));
        }
        let totals = self.groups.entry(key).or_default();
        totals.count += 1;
        totals.errors += u64::from(call.outcome.is_some_and(Outcome::is_failure));
        totals.unanswered += u64::from(call.outcome == Some(Outcome::Unanswered));
        for (field, seen) in self.query.distinct.iter().zip(&mut totals.distinct) {
            if let Some(cell) = field.of(from, call).filter(|_| self.distinct_values < MAX_VALUES) {
                self.distinct_values += usize::from(seen.insert(self.hasher.hash_one(cell)));
            }
        }
        let (bits, held) = (PRECISION[self.coarseness], totals.latency.held() + totals.size.held());
        totals.latency.add(call.latency().map(|latency| latency.as_nanos() as u64), bits);
        totals.size.add(Some(call.size), bits);
        self.values += totals.latency.held() + totals.size.held() - held;
        if self.values > MAX_VALUES && self.coarseness + 1 < PRECISION.len() {
            self.coarsen();
        }
    }

    fn new_group(&self, from: &Provenance, call: &Call, start: Option<Time>) -> Totals {
        let text = |text: &str| self.masker.start(text, 256);
        let value = |field: &Field| match field.of(from, call) {
            Some(Cell::Session(input, id)) if self.several_inputs => Label::Text(masked!(
                "{input}:{id}",
                input = self.masker.whole(input),
                id = text(id)
            )),
            Some(Cell::Pod(Some(namespace), pod)) => Label::Text(masked!(
                "{namespace}/{pod}",
                namespace = text(namespace),
                pod = text(pod)
            )),
            Some(Cell::Text(value) | Cell::Session(_, value) | Cell::Pod(None, value)) => {
                Label::Text(text(value))
            }
            Some(Cell::Pid(_, pid)) => Label::Number(pid.into()),
            Some(Cell::Number(number)) => Label::Number(number),
            None => Label::Missing,
        };
        let time = self.bucket.map(|_| ("time", start.map_or(Label::Missing, Label::Time)));
        Totals {
            age: self.groups.len(),
            group: time
                .into_iter()
                .chain(self.fields.iter().map(|field| (field.name(), value(field))))
                .collect(),
            distinct: vec![HashSet::default(); self.query.distinct.len()],
            ..Totals::default()
        }
    }

    fn coarsen(&mut self) {
        (self.coarseness, self.values) = (self.coarseness + 1, 0);
        for tally in
            self.groups.values_mut().flat_map(|totals| [&mut totals.latency, &mut totals.size])
        {
            tally.coarsen(PRECISION[self.coarseness]);
            self.values += tally.held();
        }
    }

    /// The groups in order. What they leave out goes into the context.
    pub fn finish(self, context: &mut Context) -> Vec<Group> {
        self.confess(context);
        let mut totals: Vec<_> = self.groups.into_values().collect();
        totals.sort_by_key(|totals| totals.age);
        let mut groups: Vec<_> =
            totals.into_iter().map(|totals| totals.into_group(&self.query.distinct)).collect();
        let weight = |group: &Group| match self.query.sort {
            Sort::Count => group.count as f64,
            Sort::Errors => group.errors as f64,
            Sort::Latency => group.latency_ms.p95.unwrap_or(-1.0),
            Sort::Size => group.size.sum.unwrap_or(-1.0),
        };
        groups.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        groups.truncate(self.query.top.unwrap_or(usize::MAX));
        if self.has_added_host && matches!(self.query.sort, Sort::Count) {
            groups.sort_by(|a, b| a.host().cmp(&b.host()));
        }
        groups.sort_by_key(Group::bucket);
        groups
    }

    fn confess(&self, context: &mut Context) {
        *context =
            std::mem::take(context).with("counted", self.counted).with("groups", self.groups.len());
        if self.ungrouped > 0 {
            let (groups, left) = (self.groups.len(), self.ungrouped);
            context.partial(GapReason::GroupLimit, format!("there are more than {groups} groups, so {left} calls were not put in any; raise --max-groups, or add a filter"));
        }
        if self.distinct_values >= MAX_VALUES {
            context.partial(
                GapReason::DistinctLimit,
                "there are too many distinct values; their counts are lower bounds",
            );
        }
        if self.coarseness > 0 {
            let error = 200.0 / f64::from(1 << PRECISION[self.coarseness]);
            context.warnings.push(format!(
                "there are too many values to keep in memory, so percentiles may be low by up to {error:.1}%"
            ));
        }
    }
}

impl Totals {
    fn into_group(mut self, distinct: &[Field]) -> Group {
        Group {
            group: self.group,
            count: self.count,
            errors: self.errors,
            unanswered: self.unanswered,
            distinct: distinct
                .iter()
                .zip(&self.distinct)
                .map(|(field, seen)| (field.name(), seen.len()))
                .collect(),
            latency_ms: self.latency.spread(1e6),
            size: self.size.spread(1.0),
        }
    }
}

impl Analyser for Stats<'_> {
    fn begin(&mut self, from: &Provenance) -> anyhow::Result<()> {
        self.crossings = Crossings::default();
        self.matcher = self.query.filter.compile(from, self.masker)?;
        Ok(())
    }

    fn record(&mut self, _: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        self.matcher.observe(&entry.record);
        if let (Some(_), Record::Message(message), Some(call)) =
            (&self.query.filter.text, &entry.record, step.call)
            && self.matcher.finds(message.bytes())
        {
            self.with_text.insert(call.seq);
        }
        Ok(())
    }

    fn call(&mut self, from: &Provenance, call: Call) -> anyhow::Result<()> {
        let has_text = self.query.filter.text.is_none()
            || self.with_text.remove(&call.seq)
                | call.ending.is_some_and(|reply| self.with_text.remove(&reply.seq));
        let passes = has_text && self.matcher.admits(from, &call) && self.matcher.accepts(&call);
        self.consider(from, call, passes);
        Ok(())
    }
}
