//! What tracing both ends adds to an SDK's calls over HTTP and HTTPS.

use anyhow::{Result, ensure};
use mcptrace_tests::{Http, HttpServer, Replies, Sdk, Tracer, of_type};

use super::{Bench, Target, interleave};

const CALLS: u32 = 400;

pub fn run(bench: &mut Bench) -> Result<()> {
    for (name, sdk) in [("Python", Sdk::Python1), ("TypeScript", Sdk::TypeScript)] {
        for (scheme, tls) in [("HTTP", false), ("HTTPS", true)] {
            let row = format!("a call of the {name} SDK over {scheme}");
            if !bench.wants(&row) {
                continue;
            }
            let server = Http { sdk, replies: Replies::Sse, tls, log: false }.start();
            let [traced, untraced] = interleave(
                7,
                "ms",
                [&mut || call(&server, sdk, true), &mut || call(&server, sdk, false)],
            )?;
            bench.ratio(&row, &traced, ("untraced", &untraced), Target::AtMost(1.03));
        }
    }
    Ok(())
}

/// The milliseconds that one call takes, on average.
fn call(server: &HttpServer, sdk: Sdk, traced: bool) -> Result<f64> {
    let mut client = server.client(sdk, CALLS, 0);
    let tracer = traced.then(|| Tracer::attach(&[client.pid(), server.pid()], &[]));
    let seconds = client.run().seconds;
    client.finish();
    if let Some(trace) = tracer.map(Tracer::stop) {
        ensure!(
            of_type(&trace.records, "message").len() > 2 * CALLS as usize,
            "messages were missed"
        );
    }
    Ok(seconds * 1000.0 / f64::from(CALLS))
}
