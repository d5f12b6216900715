"""Each way of installing works from outside the checkout."""

import shutil
import tomllib

import pytest

from tests.programs import NO_NVCC, ROOT, copy_sources, python, run

CHECK = """
import sys, torch, capsroute
assert capsroute.__file__.startswith(sys.argv[1]), capsroute.__file__
module = capsroute.ContextRouting(8, 8, bias=False)
x, u = torch.randn(2, 3, 8), torch.randn(2, 5, 8)
module(x, u)
found, backend = module(x, u), module.prepare(u).backend
assert torch.allclose(found.double(), module.double()(x.double(), u.double()), atol=1e-5)
print(backend)
"""


def install(source, tmp_path, **environment):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source, **environment)
    assert (site / "capsroute/py.typed").exists() and (site / "bin/mmt").exists()
    return site


def check(site):
    return python("-W", "always", "-c", CHECK, site, cwd=site.parent, PYTHONPATH=str(site))


def assert_t5_example_runs(site):
    example = shutil.copy(ROOT / "examples/t5_adapter.py", site.parent)
    out = python(example, "t5", "--steps=2", cwd=site.parent, PYTHONPATH=str(site)).stdout
    assert out.endswith("routed by cpu\n")


@pytest.mark.slow
def test_the_source_archive_and_the_wheel_built_from_it(tmp_path):
    python("-m", "build", "--outdir", tmp_path / "dist", copy_sources(tmp_path / "clone"))
    site = install(next((tmp_path / "dist").glob("*.whl")), tmp_path)
    assert check(site).stdout == "cpu\n"
    assert (site / "mmt_models/tools/analysis/page.html").exists()
    assert (site / "mmt_models/recipes/transformer/quick.toml").exists()
    assert (site / "mmt_experiments/tables/lin-1.toml").exists()
    command = python("-m", "mmt_models", "reproduce", "-h", cwd=site.parent, PYTHONPATH=str(site))
    assert "--table" in command.stdout
    assert any(site.glob("capsroute-*.dist-info/licenses/LICENSE"))

    assert_t5_example_runs(site)

    tests = tmp_path / "outside"
    for name in ("tests", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, tests / name)
    suite = "tests/routing", "tests/test_public_surface.py", "--ignore=tests/routing/test_huge.py"
    options = "-qx", "--backends=reference,cpu", "--long"
    python("-m", "pytest", *options, *suite, cwd=tests, PYTHONPATH=str(site))


@pytest.mark.slow
def test_from_git(tmp_path):
    clone = copy_sources(tmp_path / "clone")
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *command, cwd=clone)
    site = install(f"git+{clone.as_uri()}", tmp_path, **NO_NVCC)
    assert check(site).stdout == "cpu\n"
    assert_t5_example_runs(site)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_working_compiler(tmp_path, compiler):
    site = install(copy_sources(tmp_path / "clone"), tmp_path, CXX=compiler)
    result = check(site)
    assert result.stdout == "reference\n" and result.stderr.count("slower reference") == 1
    report = python("-m", "capsroute", cwd=tmp_path, PYTHONPATH=str(site)).stdout
    assert "failed to build" in report and "Install GCC or Clang" in report
    assert compiler in (site / "capsroute/_native/cpu.log").read_text()


def test_the_core_requires_only_torch_and_numpy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == ["torch>=2.11", "numpy"]


@pytest.mark.parametrize(
    ("hidden", "command", "extra"),
    [
        ("sacrebleu", "evaluate --ref a --hyp b", "capsroute[mmt]"),
        ("timm", "features --images a --kind grid --out b", "capsroute[vision]"),
    ],
)
def test_a_command_that_lacks_an_extra_says_what_to_install(hidden, command, extra):
    program = f"import sys; sys.modules[{hidden!r}] = None; import mmt_models.__main__"
    result = python("-c", program, *command.split(), check=False)
    assert result.returncode == 1 and extra in result.stderr and "Traceback" not in result.stderr
