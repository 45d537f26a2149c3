"""A run as `make chaos` tells of it."""

import statistics
import sys
import time
from collections import Counter

from tests.chaos import checker, schedule
from tests.chaos.run import run


def say(line):
    print(f"{time.strftime('%T')} {line}", file=sys.stderr)


def run_and_count(layout, faults, seed, folder):
    evidence = run(layout, schedule.plan(layout, faults, seed), folder / layout, seed=seed, report=say)
    violations = checker.check(evidence)
    for name, found in violations.items():
        say("\n  ".join([f"{layout}: VIOLATED {len(found)} times: {name}", *found[:20]]))
    return figures(evidence, violations)


def figures(evidence, violations):
    struck = Counter(fault for outage in evidence.outages for fault in outage.faults)
    delays, paced_delays = (
        [delay for _, _, delay in checker.recoveries(evidence, paced=paced)] or [float("nan")]
        for paced in (False, True)
    )
    deliveries = len(evidence.of("batch"))
    shares = len({(batch["key"], batch["rank"]) for batch in evidence.of("batch")})
    return {
        "faults": struck.total(),
        **{f"- {kind}": struck[kind] or "" for kind in schedule.KINDS},
        "outages": len(evidence.outages),
        "confirmed writes and publishes": len({event["write_id"] for event in evidence.of("confirmed")}),
        "items stored": sum(map(len, evidence.store.values())),
        "MB stored": round(sum(stats["bytes"] for stats in evidence.stats.values()) / 1e6),
        "of those, in the payload store": round(
            sum(one["store_bytes"] for one in evidence.stats.values()) / 1e6
        ),
        "batches and shares read": shares,
        "of those, read again after a kill or a restore": deliveries - shares,
        "slots granted": len(evidence.of("reserved")),
        "late fields set": sum(len(event["values"]) for event in evidence.of("set")),
        "launches": len({event["life"] for event in evidence.of("batch") if event["client"] == "trainer"}),
        "leases lost by live consumers": len(evidence.of("lease_lost")),
        "seconds to resume, median": f"{statistics.median(delays):.1f}",
        "seconds to resume, longest": f"{max(delays):.1f}",
        "the same on the paced buffer, median": f"{statistics.median(paced_delays):.1f}",
        "the same on the paced buffer, longest": f"{max(paced_delays):.1f}",
        "seconds for NATS to elect leaders, longest": f"{max(evidence.elections, default=0):.1f}",
        "violations": sum(map(len, violations.values())),
    }


def table(columns):
    """Markdown, from each heading's figures."""
    rows = [["", *columns], ["---", *["---:"] * len(columns)]]
    rows += [[name, *(column[name] for column in columns.values())] for name in next(iter(columns.values()))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
