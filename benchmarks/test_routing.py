"""Every back end beside the best plain PyTorch. A wrong result fails; a time never does."""

from statistics import median

import capsroute
from benchmarks.measure import measure_hardware, peak_bytes
from benchmarks.report import Row
from capsroute.runtime.backends import BACKENDS

SECONDS_EACH, SECONDS_IN_A_SWEEP = 2, 0.6


def test_routing(benchmark, contest, contender, rows, pytestconfig):
    name, contest = contest
    results = contest.contender(contender)
    if contender != "attention":
        contest.check(contender, results)
    baseline_name, baseline = contest.baseline
    before = capsroute.calls_by_plan()
    timed = contest.timed(results)
    # A graph may take another plan than the warm-up before it, which makes fewer calls.
    plans = [plan for plan, _ in (capsroute.calls_by_plan() - before).most_common(1)]

    # The baseline runs before each round, so both sides meet the same noise.
    baseline_times = []
    round_seconds = timed.seconds() * timed.calls + baseline.seconds() * baseline.calls
    seconds = SECONDS_IN_A_SWEEP if pytestconfig.option.sweep else SECONDS_EACH
    benchmark.pedantic(
        timed.run,
        setup=lambda: baseline_times.append(baseline.seconds()),
        rounds=max(
            15 if contender in ("auto", *BACKENDS) else 3,
            min(100, int(seconds / round_seconds)),
        ),
    )
    if benchmark.stats:
        rows.append(
            Row(
                name,
                contest.mode,
                contender,
                "".join(plans),
                contest.shape.rows,
                benchmark.stats["median"] / timed.calls,
                benchmark.stats["iqr"] / timed.calls,
                baseline_name,
                median(baseline_times),
                measure_hardware(contest.device, contest.dtype).limit(
                    contest.shape, contest.mode, contest.iterations
                ),
                peak_bytes(results, contest.device),
                contest.baseline_bytes,
            )
        )
