//! One pass over some inputs, which hands on their records and their calls.

use super::{Call, Calls, Step};
use crate::analysis::envelope::Context;
use crate::analysis::inputs::{self, Input};
use crate::evidence::activity::Activity;
use crate::evidence::{Entry, GapReason, Record};

/// Takes the records of some inputs, and their calls.
pub trait Visitor {
    /// Whether it keeps the text of open requests.
    const KEEPS_TEXT: bool = false;

    fn begin(&mut self, _input: &Input) -> anyhow::Result<()> {
        Ok(())
    }

    fn record(&mut self, _input: &Input, _entry: &Entry, _step: Step) -> anyhow::Result<()> {
        Ok(())
    }

    /// Follows `record` for an activity record, with the calls that its process was serving.
    fn activity(&mut self, _seq: u64, _activity: &Activity, _calls: &[&Call]) {}

    /// A call that has ended.
    fn call(&mut self, input: &Input, call: Call) -> anyhow::Result<()>;

    /// After the last call of an input, whose coverage is now final.
    fn end(&mut self, _input: &Input) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Reads each input once, to its end.
pub fn walk<V: Visitor>(inputs: &mut [Input], visitor: &mut V) -> anyhow::Result<Context> {
    let mut given_up = 0;
    for input in inputs.iter_mut() {
        let mut calls = Calls { weighs_text: V::KEEPS_TEXT, ..Calls::default() };
        visitor.begin(input)?;
        while let Some(entry) = input.next().transpose()? {
            visitor.record(input, &entry, calls.add(&entry))?;
            if let Record::Activity(activity) = &entry.record {
                visitor.activity(entry.seq, activity, &calls.served_by(activity.pid));
            }
            calls.ended().try_for_each(|call| visitor.call(input, call))?;
        }
        calls.finish();
        calls.ended().try_for_each(|call| visitor.call(input, call))?;
        visitor.end(input)?;
        given_up += calls.given_up;
    }
    let mut context = inputs::context(&*inputs);
    if given_up > 0 {
        let warning =
            format!("too many calls were open at once; the outcomes of {given_up} are unknown");
        context.partial(GapReason::OpenCallLimit, warning);
    }
    Ok(context)
}
