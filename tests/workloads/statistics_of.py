"""The statistics of each tool in an evidence file, worked out the plain way, to check `mcptrace stats` against."""

import collections
import datetime
import json
import math
import sys


def milliseconds(record):
    return (
        round(datetime.datetime.fromisoformat(record["time"][:26] + "+00:00").timestamp() * 1e6)
        / 1e3
    )


def spread(values):
    values = sorted(values)
    ranks = {
        f"p{percent}": values[math.ceil(percent * len(values) / 100) - 1]
        for percent in (50, 95, 99)
    }
    return {
        "sum": sum(values),
        "min": values[0],
        "max": values[-1],
        "mean": sum(values) / len(values),
        **ranks,
    }


requests, calls = {}, collections.defaultdict(list)
with open(sys.argv[1]) as evidence:
    for record in map(json.loads, evidence):
        if record["type"] != "message":
            continue
        body, key = json.loads(record["raw"]), (record["session"], record["id"])
        if "method" in body:
            requests[key] = record, body["params"]["name"]
        else:
            request, tool = requests.pop(key)
            failed = "error" in body or body["result"]["isError"]
            latency = round(milliseconds(record) - milliseconds(request), 3)
            calls[tool].append(
                (failed, latency, record["length"] + request["length"], record["session"])
            )

for tool, rows in calls.items():
    failures, latencies, sizes, sessions = zip(*rows, strict=True)
    counts = {"count": len(rows), "errors": sum(failures), "sessions": len(set(sessions))}
    print(
        json.dumps({"tool": tool, **counts, "latency_ms": spread(latencies), "size": spread(sizes)})
    )
