"""The summary is the report as the few lines of text that `FLAGS_bridge_report=1` prints."""

from collections import Counter, defaultdict
from typing import Any

LISTED = 8  # of each kind of entry, for dygraph


def summary(full: dict[str, Any]) -> str:
    lines = [
        "Paddle Bridge: {ops_offloaded} of {ops_total} ops offloaded, "
        "{engine_runs} engine runs".format(**full)
    ]
    for number, program in enumerate(full["programs"], 1):
        kernels = Counter(k["kernel"] for s in program["segments"] for k in s["kernels"])
        lines.append(
            "  program {0} ({entry_point}): {ops_offloaded} of {ops_total} ops in {1} segment(s), "
            "{threads} thread(s), compiled in {compile_seconds:.2f} s".format(
                number, len(program["segments"]), **program
            )
        )
        if kernels:
            lines.append("    kernels: " + ", ".join(f"{n} {k}" for k, n in kernels.most_common()))
        if "flushes" in program:
            lines += _dygraph_summary(program)
            continue
        fallbacks = Counter((f["op"], f["reason"]) for f in program["fallbacks"])
        lines += [
            f"    left to Paddle: {n} x {op}: {why}" for (op, why), n in fallbacks.most_common()
        ]
    return "\n".join(lines)


def _dygraph_summary(program: dict[str, Any]) -> list[str]:
    lines = ["    {engine_seconds:.2f} s in the engine, {paddle_seconds:.2f} s in Paddle's kernels"]
    lines[0] = lines[0].format(**program)
    by_reason = defaultdict[str, Counter[str]](Counter)
    for fallback in program["fallbacks"]:
        by_reason[fallback["reason"]][fallback["op"]] += fallback["count"]
    for reason, ops in sorted(by_reason.items(), key=lambda item: -item[1].total()):
        names = [op for op, _ in ops.most_common(LISTED)] + ["others"] * (len(ops) > LISTED)
        lines.append(f"    left to Paddle: {ops.total()} x {', '.join(names)}: {reason}")
    for key, label in (("flushes", "flushed"), ("recompilations", "recompiled")):
        for entry in program[key][:LISTED]:
            place = f" ({entry['source']})" if entry["source"] else ""
            lines.append(f"    {label}: {entry['count']} x {entry['cause']}{place}")
    return lines
