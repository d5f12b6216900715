"""Every plan's times from `python -m capsroute tune`, and which plans win."""

import csv
from collections import defaultdict
from pathlib import Path

from benchmarks.report import write_csv
from capsroute.runtime.cache import Record
from capsroute.runtime.plan import PLANS, Plan, plans_for
from capsroute.runtime.trial import winners
from capsroute.runtime.workers import Kind

Rows = list[dict[str, str]]


def form_of(plan: Plan) -> str:
    return getattr(plan, "form", "context")


def rows_of(shape: str, mode: str, kind: Kind, record: Record) -> Rows:
    """A row for each plan and direction, or with the reason why the plan has no time."""
    key, rows = kind.key, []
    by_name = {plan.name: plan for plan in plans_for(key.request)}
    plans = [by_name[name] for name in kind.plans if name in record.passed]
    best = {
        how: dict(zip(("forward", "backward"), found, strict=False))
        for how, in_graph in (("graph", True), ("eager", False))
        for found in [winners(key, plans, record.passed, in_graph) if plans else []]
    }
    for name in kind.plans:
        for direction, timing in record.passed.get(name, {"": None}).items():
            rows.append(
                {
                    "shape": shape,
                    "mode": mode,
                    "dtype": str(key.request.dtype).removeprefix("torch."),
                    "direction": direction,
                    "form": form_of(by_name[name]),
                    "plan": name,
                    "device_us": f"{timing.device * 1e6:.1f}" if timing else "",
                    "host_us": f"{timing.host * 1e6:.1f}" if timing else "",
                    "wins": " ".join(h for h in best if best[h].get(direction) is by_name[name]),
                    "failure": record.failed.get(name, ""),
                }
            )
    return rows


def read_rows(path: Path) -> Rows:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def add_rows(path: Path, rows: Rows, by: tuple[str, ...]) -> None:
    """They replace the rows that agree with them in these columns."""
    new = {tuple(row[name] for name in by) for row in rows}
    kept = [row for row in read_rows(path) if tuple(row[name] for name in by) not in new]
    if rows:
        write_csv(path, kept + rows)


def winners_at(rows: Rows, shape: str | None = None) -> list[str]:
    return sorted({row["plan"] for row in rows if row["wins"] and shape in (None, row["shape"])})


def summary(rows: Rows) -> list[str]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        for how in row["wins"].split():
            host = float(row["host_us"]) * (how == "eager")
            title = "{shape}, {dtype}, {mode}, {direction}".format_map(row)
            cells[title][how] = f"{row['plan']} {max(float(row['device_us']), host):.0f}"
    lines = ["The winner of each row, with its microseconds: in a graph, and eagerly if another."]
    for title, each in sorted(cells.items()):
        graph, eager = each["graph"], each["eager"]
        lines.append(f"  {title}: {graph}" + f"; {eager}" * (eager.split()[0] != graph.split()[0]))

    on_gpu = [p for plans in PLANS.values() for p in plans if not p.name.startswith("cpu")]

    def named(plans: list[Plan]) -> str:
        return ", ".join(sorted(f"{plan.name} ({form_of(plan)})" for plan in plans)) or "none"

    def having(column: str) -> list[Plan]:
        found = {(row["form"], row["plan"]) for row in rows if row[column]}
        return [plan for plan in on_gpu if (form_of(plan), plan.name) in found]

    dtypes = " or ".join(sorted({row["dtype"] for row in rows}))
    kernels, timed = [plan for plan in on_gpu if not plan.is_oracle], having("device_us")
    losers = [plan for plan in kernels if plan in timed and plan not in having("wins")]
    return [
        *lines,
        f"Win no row in {dtypes}: {named(losers)}",
        f"Failed in some row: {named(having('failure'))}",
        f"Were not timed: {named([plan for plan in kernels if plan not in timed])}",
    ]
