"""Traces Codex's full-screen interface three times, as `agents/run.py codex --screen` starts it.

    codex_daemon.py FOLDER MCPTRACE CODEX...

The first run starts Codex's daemon, the second finds it running, and the third names it with
`--pid`. Each leaves `N.jsonl` and `N.screen` in the folder.
"""

import json
import subprocess
import sys
from pathlib import Path

folder, tracer, *codex = sys.argv[1:]
QUIT = ["done.", "\x04"]


def trace(number, steps, *options):
    evidence = Path(folder, f"{number}.jsonl")
    live = [tracer, "live", "--no-tls", "-o", evidence, *options, "--", *codex]
    with evidence.with_suffix(".screen").open("wb") as screen:
        terminal = [sys.executable, Path(__file__).with_name("terminal.py"), json.dumps(steps)]
        subprocess.run([*terminal, *live], stdout=screen, check=True)
    return [json.loads(line) for line in evidence.read_text().splitlines()]


trace(1, [QUIT, ["Ctrl-C ends the capture", "\x03!"]])
gaps = [record for record in trace(2, [QUIT]) if record.get("reason") == "untraced_daemon"]
trace(3, [QUIT], "--pid", str(gaps[0]["pid"]))
