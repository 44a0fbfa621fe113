//! What `watch` costs beside an nginx that serves only other traffic, in a guest.
//!
//! wrk runs in the same guest, so the tracer sees both ends. All times are processor times that the guest's scheduler
//! counts, over a window that begins once the load has warmed up.

use anyhow::{Context, Result, ensure};
use mcptrace_tests::{Guest, Kernel, Machine, cmd, of_type, paths};

use super::{Bench, Samples, Target};

const ROUNDS: usize = 2;
const WARM_UP_SECONDS: u32 = 2;
const WINDOW_SECONDS: u32 = 3;

const NGINX: &str = r#"
daemon off; master_process off; user root; pid /run/nginx.pid; error_log stderr;
events {}
http {
    access_log /tmp/access.log; sendfile on;
    client_body_temp_path /tmp/a; proxy_temp_path /tmp/b; fastcgi_temp_path /tmp/c;
    uwsgi_temp_path /tmp/d; scgi_temp_path /tmp/e;
    server {
        listen 127.0.0.1:8080; listen 127.0.0.1:8443 ssl;
        ssl_certificate /opt/nginx/cert.pem; ssl_certificate_key /opt/nginx/key.pem;
        ssl_protocols TLSv1.2 TLSv1.3;
        location / { root /tmp/www; }
        location /api { default_type application/json; return 200 "{\"id\":7,\"result\":\"accepted\"}"; }
        location /status { stub_status; }
    }
}"#;

/// A body of 1.2 KB, which nginx reads in two calls.
const POST: &str = r#"
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = "{\"id\":7,\"method\":\"card\",\"items\":[" .. string.rep("{\"sku\":\"A-1042\",\"count\":2},", 44) .. "{}]}"
"#;

/// A shell function that sets `total` to the nanoseconds that all threads of a process have run. It starts no process.
const TIME_OF: &str = "time_of() { total=0; for file in /proc/$1/task/*/schedstat; do \
                       read ran rest <$file; total=$((total + ran)); done; }";

/// Each load's name, and its options and path for wrk.
const LOADS: [(&str, &[&str], &str); 3] = [
    ("keep-alive GETs", &[], "/index.html"),
    ("keep-alive JSON POSTs", &["-s", "/tmp/post.lua"], "/api"),
    ("a connection for each GET", &["-H", "Connection: close"], "/index.html"),
];

struct Load {
    name: String,
    options: &'static [&'static str],
    url: String,
    /// Without the tracer, and with it.
    windows: [Vec<Window>; 2],
}

/// The microseconds of processor time for each request.
struct Window {
    nginx: f64,
    tracer: f64,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let origins = [("HTTP", "http://127.0.0.1:8080"), ("HTTPS", "https://127.0.0.1:8443")];
    let loads = origins.into_iter().flat_map(|(scheme, origin)| {
        LOADS.map(|(name, options, path)| Load {
            name: format!("nginx, {scheme}, {name}"),
            options,
            url: format!("{origin}{path}"),
            windows: Default::default(),
        })
    });
    let mut loads: Vec<_> = loads.filter(|load| bench.wants(&load.name)).collect();
    if loads.is_empty() {
        return Ok(());
    }
    let files = vec![(paths::installed("nginx"), "/opt/nginx".into())];
    let guest = Machine { files, ..Machine::new(Kernel::V6_12) }.boot();
    let page = "mkdir /tmp/www; seq 1000 | head -c 4096 >/tmp/www/index.html";
    guest
        .run(&format!("{page}; echo '{NGINX}' >/tmp/nginx.conf; echo '{POST}' >/tmp/post.lua"))
        .ok();
    let mut nginx = cmd!("/opt/nginx/nginx", "-e", "stderr", "-c", "/tmp/nginx.conf");
    let nginx = guest.spawn(nginx.env("LD_LIBRARY_PATH", "/opt/nginx"));
    nginx.wait_until("wget -qO- http://127.0.0.1:8080/status");

    for _ in 0..ROUNDS {
        for is_traced in [false, true] {
            let watch = is_traced.then(|| guest.watch("/tmp/data", &[]));
            watch.iter().for_each(|watch| wait_until_started(&guest, watch.job.pid));
            for load in &mut loads {
                let window = measure(&guest, load, nginx.pid, watch.as_ref().map(|it| it.job.pid))?;
                load.windows[usize::from(is_traced)].push(window);
            }
            watch.map(|watch| watch.stop());
        }
    }
    // A tracer that falls behind and loses events would seem cheap.
    let records = guest.fetch_folder("/tmp/data").records();
    let gaps = of_type(&records, "gap").into_iter().filter(|gap| gap["reason"] != "not_watching");
    let gaps = Samples::new("gaps", [gaps.inspect(|gap| eprintln!("{gap}")).count() as f64]);

    for Load { name, windows: [alone, traced], .. } in &loads {
        let times = |windows: &[Window], of: fn(&Window) -> f64| {
            Samples::new("µs a request", windows.iter().map(of))
        };
        let (tracer, nginx) = (times(traced, |it| it.tracer), times(traced, |it| it.nginx));
        let shares = Samples::new("times", traced.iter().map(|it| it.tracer / it.nginx));
        let row = format!("{name}: the tracer's processor time");
        bench.paired(&row, &tracer, ("nginx", &nginx), &shares, Target::AtMost(0.05));
        let (row, alone) = (format!("{name}: nginx's slowdown"), times(alone, |it| it.nginx));
        bench.ratio(&row, &nginx, ("no tracer", &alone), Target::None);
    }
    bench.value("nginx: gaps in all of these", &gaps, Target::AtMost(0.0));
    Ok(())
}

/// A new tracer searches each program for TLS code, once. This has it see wrk, and waits until that work is done.
fn wait_until_started(guest: &Guest, tracer: u32) {
    let script = format!(
        "{TIME_OF}
        LD_LIBRARY_PATH=/opt/nginx /opt/nginx/wrk -t1 -c1 -d1s https://127.0.0.1:8443/api
        for second in $(seq 30); do
            time_of {tracer}; before=$total; sleep 1; time_of {tracer}
            [ $((total - before)) -lt 100000000 ] && break
        done
        echo $second $(((total - before) / 1000000))"
    );
    let output = guest.run(&script).ok().stdout;
    if let Some((seconds, idle)) = output.lines().last().and_then(|line| line.split_once(' ')) {
        eprintln!("after {seconds} s, the idle tracer takes {idle} ms of processor time a second");
    }
}

fn measure(guest: &Guest, load: &Load, nginx: u32, tracer: Option<u32>) -> Result<Window> {
    let mut wrk = cmd!("/opt/nginx/wrk", "-t1", "-c8", "-d1h", "--timeout", "1m");
    let wrk =
        guest.spawn(wrk.args(load.options).arg(&load.url).env("LD_LIBRARY_PATH", "/opt/nginx"));
    // A sample is the nanoseconds that all threads of each process have run, and the lines in nginx's log. It starts no
    // process, which the tracer would have to follow; the lines are counted afterwards.
    let script = format!(
        r#"{TIME_OF}
        sample() {{ time_of {nginx}; echo $total; time_of {tracer}; echo $total; }}
        sleep {WARM_UP_SECONDS}; mkfifo /run/never; exec 3<>/run/never; read -t 1 line <&3
        : >/tmp/access.log; sample; read -t {WINDOW_SECONDS} line <&3; sample; kill -STOP {wrk}
        grep -c '" 200 ' /tmp/access.log; kill -CONT {wrk}; rm /run/never"#,
        tracer = tracer.unwrap_or(nginx),
        wrk = wrk.pid,
    );
    let output = guest.run(&script).ok().stdout;
    // wrk does not always exit on SIGINT.
    wrk.stop().exits(128 + libc::SIGTERM);
    let numbers: Vec<f64> = output.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let [nginx_before, tracer_before, nginx_after, tracer_after, requests] =
        numbers.try_into().ok().context("the guest gave no sample")?;
    ensure!(requests > 0.0, "nginx answered no request of {}", load.name);
    Ok(Window {
        nginx: (nginx_after - nginx_before) / 1e3 / requests,
        tracer: (tracer_after - tracer_before) / 1e3 / requests,
    })
}
