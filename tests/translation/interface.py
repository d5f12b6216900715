"""What a script can see of `mmt`. Run in a release, it prints that release's fixture."""

import contextlib
import io
import json
import re
from pathlib import Path

from mmt_models.tools.cli import main

SMALL = "--recipe demo --seeds 1 --set max_steps=1 --set layers=1 --set width=8 --set beam=1"
TABLE = f"--corpus corpus --features grid --out tables {SMALL} --set max_output_length=4"
JSON_COMMANDS = (  # They run in a copy of tests/fixtures/format-2-systems.
    "test masked --split val",
    "evaluate --ref corpus/val.de --hyp corpus/val.de --system b text/other.de --source text/val.en"
    " --differences 1",
    "probe masked --split val",
    "probe g+o-avg --split val",
    "contrast masked --data . --features grid",
    f"reproduce --table published.toml {TABLE}",
    f"reproduce --table masking.toml --contrast . {TABLE}",
)


def output(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        assert main(line.split()) == 0
    return out.getvalue()


def flags():
    """Each command's flags, with the choices of those that have some."""
    commands = re.findall(r"(?m)^    (\w+) ", output("--help"))
    pattern = r"(?m)^  (--[\w-]+)(?: \{(\S+)\})?"
    return {name: dict(re.findall(pattern, output(f"{name} --help"))) for name in commands}


def settings():
    """For each system and recipe, the values that `mmt list` shows."""

    def rows(line):
        _, rule, *lines = output(line).partition("\n\n")[0].splitlines()
        spans = [found.span() for found in re.finditer("-+", rule)]
        return [[text[start:end].strip() for start, end in spans] for text in lines]

    return {
        f"{model} {recipe}": " ".join(
            f"{key}={value}" for key, _, value, _ in rows(f"list {model} --recipe {recipe}")
        )
        for model, *_, recipes in rows("list")
        for recipe in recipes.split(", ")
    }


def paths(value, above=""):
    if isinstance(value, dict):
        return {
            x for key in value for x in (f"{above}/{key}", *paths(value[key], f"{above}/{key}"))
        }
    return {x for item in value for x in paths(item, above)} if isinstance(value, list) else set()


def json_keys(line):
    return sorted(paths(json.loads(output(f"{line} --json"))))


if __name__ == "__main__":
    assert Path("commands.txt").exists(), "Run it in a copy of tests/fixtures/format-2-systems."
    keys = {line: json_keys(line) for line in JSON_COMMANDS}
    print(json.dumps({"flags": flags(), "settings": settings(), "json": keys}, indent=1))
