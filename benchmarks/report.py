"""Results as Markdown tables and a chart."""

import statistics

PEER = "torch-checkpointing"
CONTENDERS = ("ours", "stock", "DCP", "OLMo-core", PEER, "raw")
ROWS = (
    "full state dict",
    "full state dict, after idling",
    "save",
    "load, warm cache",
    "load, cold cache",
    "background stall",
)
# Workload, our row, what it is set against, and the goal: a speed-up of at least this, or over raw a ratio of at most.
GOALS = [
    ("large", "save", ("save", "raw"), 1.15),
    ("large", "background stall", ("background stall", "raw"), 1.5),
    ("large", "full state dict", ("full state dict", "stock"), 3),
    ("large", "full state dict, after idling", ("full state dict, after idling", "stock"), 3),
    ("large", "load, cold cache", ("load, cold cache", "raw"), 1.5),
    ("large", "load, cold cache", ("load, cold cache", "stock"), 1),
    ("many", "save", ("save", "stock"), 5),
    ("many", "background stall", ("save", "stock"), 20),
    ("many", "full state dict", ("full state dict", "stock"), 7),
    ("many", "full state dict, after idling", ("full state dict, after idling", "stock"), 7),
    ("many", "load, warm cache", ("load, warm cache", "stock"), 5),
]


def table(header, rows):
    def cell(value):
        if not isinstance(value, int | float):
            return value or ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (header, ["---"] * len(header), *rows))


def speed(results):
    verdicts = {}
    for workload, row, (other_row, other), goal in GOALS:
        ours, theirs = results[workload][row]["ours"], results[workload][other_row][other]
        if other == "raw":
            verdict, met = f"{ours / theirs:.2f}x raw (at most {goal})", ours / theirs <= goal
        else:
            verdict, met = f"{theirs / ours:.2f}x faster than stock (at least {goal})", theirs / ours >= goal
        verdicts.setdefault((workload, row), []).append(verdict + ", **missed**" * (not met))
    rows = [
        [
            f"{workload}: {row}",
            *(times[row].get(name) for name in CONTENDERS),
            "; ".join(verdicts.get((workload, row), ())),
        ]
        for workload, times in results.items()
        for row in ROWS
    ]
    return table(["Seconds", *CONTENDERS, "Ratio (goal)"], rows)


def memory(results):
    rows = [
        [row, *(" / ".join(f"{peak:.0f}" for peak in peaks.get(name, ())) for name in ("ours", "stock"))]
        for row, peaks in results["rows"].items()
    ]
    sizes = f"A rank's shards are {results['shards']:.0f} MiB, of which {results['weights']:.0f} MiB are weights."
    return f"{sizes}\n\n{table(['Extra peak MiB on each rank', 'ours', 'stock'], rows)}"


def _verdict(row, goal, measured, most):
    return [row, goal, f"{measured:.2f}", "met" if measured <= most else "**missed**"]


def _seconds(times):
    return _by_column("Seconds", times)


def exports(results):
    times = results["seconds"]
    rows = [_verdict(row, "within 1.3x raw", each["ours"] / each["raw"], 1.3) for row, each in times.items()]
    rows += [_verdict(row, "no rank writes over 0.65", share, 0.65) for row, share in results["shares"].items()]
    allowed = results["allowed MiB"]
    rows += [
        _verdict(row, f"within {allowed:.0f} MiB", max(peaks), allowed) for row, peaks in results["memory"].items()
    ]
    return f"{table(['Step', 'Goal', 'Measured', 'Result'], rows)}\n\n{_seconds(times)}"


def native(results):
    return f"The weights are {results['weights']:.0f} MiB.\n\n{_by_column('Call', results['rows'])}"


def start(results):
    def column(name):
        return {
            case: {who: each[name] for who, each in found.items() if name in each} for case, found in results.items()
        }

    rows = []
    for case, found in results.items():
        ours, times = found["ours"], column("seconds")[case]
        if case == "resumed":
            rows.append(_verdict(case, "within 0.5x stock's time", ours["seconds"] / times["stock"], 0.5))
            continue
        peer = min(each for who, each in times.items() if who not in ("ours", "raw"))
        rows += [
            _verdict(case, "a peak of 0.45 models", ours["peak"], 0.45),
            _verdict(case, "under 0.01 models sent", ours["received"], 0.01),
            _verdict(case, "within 1.5x a raw read", ours["seconds"] / times["raw"], 1.5),
            _verdict(case, "within the faster peer's time", ours["seconds"] / peer, 1),
        ]
    labels = {"peak": "Peak private memory, in models", "received": "Models sent between ranks", "seconds": "Seconds"}
    tables = [_by_column(label, column(name)) for name, label in labels.items()]
    return "\n\n".join([table(["Start", "Goal", "Measured", "Result"], rows), *tables])


def remote(results):
    times = results["seconds"]
    goals = [
        ("upload", "raw", 1.25),
        ("download", "raw", 1.25),
        ("save to a URL", "DCP", 1),
        ("load from a URL", "DCP", 1),
    ]
    goals.append(("background stall", "without remote", 1))
    rows = [
        _verdict(row, f"within {most}x {other}", times[row]["ours"] / times[row][other], most)
        if other in times[row]
        else [row, f"within {most}x {other}", "", "not measured: s3torchconnector is not installed"]
        for row, other, most in goals
    ]
    rows.append(_verdict("a helper process, whole", "within 256 MiB", results["helper MiB"], 256))
    return f"{table(['Step', 'Goal', 'Measured', 'Result'], rows)}\n\n{_seconds(times)}"


def gpu(results):
    failures = [f"**{contender} failed.**" for contender, result in results.items() if result is None]
    results = {contender: result for contender, result in results.items() if result is not None}
    saves = {contender: dict(result["save"]) for contender, result in results.items() if contender != "raw"}
    for save in saves.values():
        save["later saves"] = statistics.median(save["later saves"])
    operations = {
        f"{operation}: {contender}": results[contender][operation]
        for operation in ("copy", "save", "start", "resume", "export")
        for contender in ("foreground", "stock", "raw")
        if "seconds" in results.get(contender, {}).get(operation, ())
    }
    tables = [_by_column("Seconds lost", saves), _by_column("Operation", operations)]
    return "\n\n".join([*tables, *(failures or [_format_gpu_goals(saves, operations)])])


def _format_gpu_goals(saves, operations):
    """A loss below the noise counts as the noise, so that drift cannot meet a goal."""
    lost = {contender: max(save["later saves"], save["noise"]) for contender, save in saves.items()}
    seconds = {name: result["seconds"] for name, result in operations.items()}
    best_dcp = min(lost["DCP-thread"], lost["DCP-process"])
    first_save = max(saves["background"]["first save"], saves["background"]["noise"])
    goals = [
        ("background save", "the best DCP", lost["background"] / best_dcp, 0.5),
        ("background save", "a raw pinned copy", lost["background"] / seconds["copy: raw"], 0.5),
        ("first background save", "a later one", first_save / lost["background"], 2),
        ("foreground save", "a raw write", lost["foreground"] / seconds["save: raw"], 1.15),
        ("verified resume", "a raw read", seconds["resume: foreground"] / seconds["resume: raw"], 1.5),
    ]
    rows = [_verdict(name, f"within {limit}x {reference}", ratio, limit) for name, reference, ratio, limit in goals]
    return table(["Operation", "Goal", "Measured", "Result"], rows)


def history(results):
    few, *_ = results.values()
    return table(["Checkpoints kept", "Seconds a save", "Ratio"], [[*each, each[1] / few] for each in results.items()])


def record(results):
    return _by_column("Batch", results)


def paper(results):
    return _by_column("Replicas x shards (on paper)", results["rows"])


def soak(results):
    return table(["Soak", "Result"], [[name, str(value)] for name, value in results.items()])


def _by_column(label, results):
    columns = list(dict.fromkeys(column for found in results.values() for column in found))
    return table([label, *columns], [[str(name), *map(found.get, columns)] for name, found in results.items()])


def growth(results):
    return _by_column("Workload", results)


def scale(results):
    exported = {
        size: dict(list(found.items())[list(found).index("export: files") :][:5]) for size, found in results.items()
    }
    saved = {
        size: {key: each for key, each in found.items() if key not in exported[size]} for size, found in results.items()
    }
    return "\n\n".join(_by_column("Ranks (simulated)", each) for each in (saved, exported))


def traffic(results):
    return "\n\n".join(_by_column(f"Replicas x shards ({kind})", found) for kind, found in results.items())
