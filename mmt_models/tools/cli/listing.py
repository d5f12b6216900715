"""The tables of `mmt list`."""

import json

from mmt_models.engine.settings import Recipe
from mmt_models.engine.systems import SYSTEMS, choose_settings, find_system
from mmt_models.models.settings import keys_of
from mmt_models.tools.analysis.report import Table


def list_systems() -> Table:
    rows = [
        [name, ", ".join(system.reads), system.starts_from or "", ", ".join(system.recipes)]
        for name, system in SYSTEMS.items()
    ]
    note = "`mmt list MODEL` shows a system's settings, with their defaults."
    return Table(["model", "features", "starts from", "recipes"], rows, [note])


def list_settings(model: str, recipe: str | None) -> Table:
    system = find_system(model)
    values = choose_settings(system, system.recipe(recipe) if recipe else Recipe(""), {})
    keys, rows = keys_of(*system.sections(values)), []
    for name, value in values.items():
        shown = [system.preset.get(name, keys[name].default), *([value] if recipe else [])]
        rows.append([name, *(json.dumps(x).strip('"') for x in shown), keys[name].describe()])
    return Table(["setting", "default", *([recipe] if recipe else []), "takes"], rows)
