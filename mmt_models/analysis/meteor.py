"""METEOR, from the official jar of version 1.5 and from nothing else."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists
from mmt_models.common.writing import write_lines
from mmt_models.data.moses import unescape

VERSION = "1.5"
NORMALISED = (  # the languages for which the jar has -norm
    *("en", "cs", "cz", "fr", "es", "de", "ru"),
    *("english", "czech", "french", "spanish", "german", "russian"),
)
STEM_WEIGHTS = {"de": 0.8, "fr": 0.2}  # the jar's own for each language


@dataclass(frozen=True)
class Meteor:
    jar: Path
    language: str
    paraphrases: bool = True

    def __post_init__(self) -> None:
        check_exists(self.jar)
        if not self.paraphrases and self.language not in STEM_WEIGHTS:
            raise UserError(f"--no-paraphrases is for de and fr, not for {self.language}.")
        if not shutil.which("java"):
            raise UserError("METEOR needs Java, and there is no `java` on the PATH. Install it.")

    @property
    def signature(self) -> str:
        without = "" if self.paraphrases else "|without paraphrases"
        return f"METEOR|version:{VERSION}|language:{self.language}{without}"

    @property
    def can_normalise(self) -> bool:
        return self.language.lower() in NORMALISED

    def score(self, output: Sequence[str], *references: Sequence[str], normalised: bool) -> float:
        """From 0 to 100."""
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "output"), Path(folder, "references")
            in_turn = [line for lines in zip(*references, strict=True) for line in lines]
            for path, lines in zip(files, (output, in_turn), strict=True):
                write_lines(path, map(unescape, lines))
            # The jar prints its numbers in Java's locale.
            java = "java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-jar", self.jar
            several = ["-r", str(len(references))] if len(references) > 1 else []
            options = *several, "-l", self.language, *(["-norm"] if normalised else [])
            if not self.paraphrases:
                options += "-m", "exact stem", "-w", f"1.0 {STEM_WEIGHTS[self.language]}"
            result = subprocess.run(
                [*java, *files, *options], capture_output=True, encoding="utf-8", errors="replace"
            )
        version = re.search(r"^Meteor version: *(\S+)", result.stdout, re.MULTILINE)
        score = re.search(r"^Final score:\s*(\d\S*)", result.stdout, re.MULTILINE)
        if version and version[1] != VERSION:
            raise UserError(
                f"{self.jar} is METEOR {version[1]}. Give the jar of version {VERSION}."
            )
        if result.returncode or not version or not score:
            cause = (result.stderr.strip() or result.stdout.strip()).partition("\n")[0]
            raise UserError(
                f"{self.jar} gave no METEOR score for the language {self.language}: {cause:.300}. "
                f"Give meteor-{VERSION}.jar, with its data folder beside it or --no-paraphrases."
            )
        return 100 * float(score[1])
