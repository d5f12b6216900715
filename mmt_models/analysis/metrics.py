"""BLEU, chrF and TER through sacrebleu, and a paired test between systems."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest

from mmt_models.errors import UserError
from mmt_models.files import align, read_lines

RESAMPLES = 1_000


@dataclass(frozen=True)
class Scores:
    hyp: str
    bleu: float
    chrf: float
    ter: float
    p_value: float | None  # of the difference in BLEU from the first system


def bleu(output: Sequence[str], references: Sequence[str]) -> float:
    """Of tokenised text."""
    return BLEU(tokenize="none", force=True).corpus_score(output, [references]).score


def score(
    systems: Sequence[tuple[str, list[str]]], references: list[str], tokenize: str = "none"
) -> tuple[list[Scores], list[str]]:
    """Each named system's scores, and the metrics' signatures."""
    tested = BLEU(tokenize=tokenize, force=True, references=[references])
    metrics = {
        "BLEU": tested,
        "chrF": CHRF(references=[references]),
        "TER": TER(references=[references]),
    }
    rows = []
    for place, (name, output) in enumerate(systems):
        in_bleu, in_chrf, in_ter = (m.corpus_score(output, None).score for m in metrics.values())
        p_value = _paired_bootstrap(systems[0][1], output, tested) if place else None
        rows.append(Scores(name, in_bleu, in_chrf, in_ter, p_value))
    return rows, [f"{name}|{metric.get_signature()}" for name, metric in metrics.items()]


def _paired_bootstrap(baseline: list[str], output: list[str], metric: BLEU) -> float:
    def statistics(lines: list[str]) -> object:
        return metric._extract_corpus_statistics(lines, None)

    # sacrebleu does not count ties, so it calls outputs that BLEU cannot tell apart different.
    if statistics(output) == statistics(baseline):
        return 1.0
    test = PairedTest(
        [("baseline", baseline), ("system", output)], {"BLEU": metric}, None, "bs", RESAMPLES
    )
    results: Any = test()[1]
    return float(results["BLEU"][1].p_value)


def evaluate(
    reference: Path, hypotheses: Sequence[Path], tokenize: str
) -> tuple[list[Scores], list[str]]:
    files = {str(path): read_lines(path) for path in (reference, *hypotheses)}
    if not any(files[str(reference)]):
        raise UserError(f"{reference} holds no sentences.")
    lines = dict(zip(files, align(files), strict=True))
    systems = [(str(path), lines[str(path)]) for path in hypotheses]
    return score(systems, lines[str(reference)], tokenize)


def format_table(rows: Sequence[Scores], signatures: Sequence[str]) -> str:
    width = max(len(row.hyp) for row in rows)
    has_test = any(row.p_value is not None for row in rows)
    lines = [f"{'':{width}}   BLEU   chrF    TER" + ("  p (BLEU, against the first)" * has_test)]
    for row in rows:
        p_value = "" if row.p_value is None else f"  {row.p_value:.3f}"
        lines.append(f"{row.hyp:{width}} {row.bleu:6.2f} {row.chrf:6.2f} {row.ter:6.2f}{p_value}")
    return "\n".join([*lines, "", *signatures])
