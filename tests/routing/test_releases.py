"""The `state_dict`s and programs of each release give the numbers that they gave then."""

import pytest
from safetensors.torch import load_file

from tests.programs import ROOT
from tests.routing.cases import is_near
from tests.routing.releases import PROGRAMS, run

RELEASES = {p.stem: load_file(p) for p in sorted(ROOT.glob("tests/fixtures/routing/*"))}
CASES = [(key, name) for key, x in RELEASES.items() for name in PROGRAMS if f"{name}.results" in x]


@pytest.mark.parametrize("name_of_backend", ["reference", "auto"])
@pytest.mark.parametrize(("release", "program"), CASES)
def test_the_same_numbers(release, program, name_of_backend):
    found = run(program, RELEASES[release], name_of_backend)
    assert is_near(found, RELEASES[release][f"{program}.results"])
