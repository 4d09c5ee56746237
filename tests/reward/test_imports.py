"""Which module a function's path names, and which ones its imports resolve to."""

from contextlib import closing
from pathlib import Path

import pytest

from reward.errors import RewardError
from reward.functions.path import COHORT_PACKAGES, source_file
from reward.functions.source import FunctionReward
from tests.reward.examples import make_samples, values

SHADOW = "raise SystemExit(f'{__file__} was imported')"


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def at(cleanup):
    def at(path):
        reward = FunctionReward(path, "compute_score", {}, batched=False, num_workers=1, timeout=60)
        return cleanup.enter_context(closing(reward))

    return at


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def scoring(imports, expression):
    return f"{imports}\ndef compute_score(solution_str, **_): return {expression}"


@pytest.mark.parametrize(
    "path",
    ["pkg://scorers.mine", "pkg://scorers/mine", "file://scorers/mine.py", "file://{}/scorers/mine.py"],
)
def test_each_spelling_loads_and_keeps_the_text_that_it_started_with(at, tmp_path, path):
    mine = scoring("import os\nfrom scorers.units import UNIT", "2 * UNIT if solution_str else os._exit(1)")
    write({"scorers/__init__.py": "", "scorers/units.py": "UNIT = 1", "scorers/mine.py": mine})
    reward = at(path := path.format(tmp_path))
    assert source_file(path) == tmp_path / "scorers/mine.py"
    write({"scorers/units.py": "UNIT = 100", "scorers/mine.py": scoring("", "-1")})
    assert values(reward.score(make_samples("a", "", "b"))) == [2, None, 2]


@pytest.mark.parametrize("package", ["scorers", "reward", "trainer"])
def test_a_package_needs_no_init_file_and_may_have_one_of_our_names(at, tmp_path, package):
    write(
        {
            f"{package}/a/units.py": "UNIT = 3",
            f"{package}/a/mine.py": scoring("from .units import UNIT", "UNIT"),
        }
    )
    assert source_file(f"pkg://{package}.a.mine") == tmp_path / package / "a/mine.py"
    assert values(at(f"pkg://{package}.a.mine").score(make_samples("a"))) == [3]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("pkg://absent.mine", "No module named 'absent'"),
        ("pkg://mine.py", "'mine' is not a package"),
        ("pkg://", "Empty module name"),
        ("pkg://broken", r"broken\.py, line 2.*ZeroDivisionError"),
        ("file://absent.py", r"There is no file .*absent\.py"),
    ],
)
def test_a_path_that_names_nothing_usable_is_refused(at, path, message):
    write({"mine.py": "", "broken.py": "\n1 / 0"})
    with pytest.raises(RewardError, match=message):
        at(path)


@pytest.mark.parametrize("folder", ["scorers", "."])
def test_nothing_in_the_folder_shadows_a_library_not_even_the_file_itself(at, folder):
    names = ["math", "json", "random", "re", "statistics", "fractions", "psutil"]
    write({f"{folder}/{name}.py": SHADOW for name in names} | {f"{folder}/helper.py": "ONE = 1"})
    imports = f"import {', '.join(names)}, helper, yaml"
    write({f"{folder}/yaml.py": scoring(imports, "yaml.safe_load('2') + statistics.mean([helper.ONE])")})
    assert values(at(f"{folder}/yaml.py").score(make_samples("a"))) == [3]


def test_the_users_modules_may_have_our_names_beside_the_file_or_in_the_working_folder(at):
    names = [*COHORT_PACKAGES, "utils"]
    write({f"{'scorers' if n % 2 else '.'}/{name}.py": "ONE = 1" for n, name in enumerate(names)})
    write({"scorers/mine.py": scoring(f"import {', '.join(names)}", "+".join(f"{n}.ONE" for n in names))})
    assert values(at("scorers/mine.py").score(make_samples("a"))) == [len(names)]


@pytest.mark.parametrize(
    ("start", "value"),
    [
        ("", 11),
        ("sys.path.append('lib')", 21),
        ("if (here := os.path.dirname(__file__)) not in sys.path: sys.path.insert(0, here)", 12),
        ("sys.meta_path.append(Editable)", 21),
    ],
)
def test_a_sibling_comes_after_all_that_verl_would_find(at, start, value):
    write(
        {"utils.py": "N = 1", "scorers/utils.py": "N = 2", "scorers/far.py": "N = 10", "lib/far.py": "N = 20"}
    )
    editable = "class Editable: find_spec = lambda name, *_: PathFinder.find_spec(name, ['lib'])"
    imports = (
        f"import os, sys\nfrom importlib.machinery import PathFinder\n{editable}\n{start}\nimport utils, far"
    )
    write({"scorers/mine.py": scoring(imports, "utils.N + far.N")})
    assert values(at("scorers/mine.py").score(make_samples("a"))) == [value]


def test_a_linked_file_knows_where_the_link_is_and_imports_what_lies_beside_its_target(at, tmp_path):
    mine = scoring(
        "import pathlib, helper", "helper.N + int(pathlib.Path(__file__).with_name('n').read_text())"
    )
    write({"store/blob": mine, "store/helper.py": "N = 1", "scorers/n": "10"})
    Path("scorers/mine.py").symlink_to(tmp_path / "store/blob")
    assert values(at("scorers/mine.py").score(make_samples("a"))) == [11]


@pytest.mark.parametrize("name", ["utils", "reward"])
def test_a_sibling_yields_to_a_folder_of_code_but_not_to_one_of_data(at, name):
    write({f"{name}/grading.py": "N = 1", f"rw/{name}.py": SHADOW})
    write({"tables/rows.csv": "", "rw/tables.py": "N = 10", "both/a.py": "", "rw/both/b.py": ""})
    imports = f"from {name}.grading import N\nimport tables, both.a, both.b"
    write({"rw/f.py": scoring(imports, "N + tables.N")})
    assert values(at("rw/f.py").score(make_samples("a"))) == [11]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_process_imports_what_its_parent_does(at, method):
    imports = f"""
import multiprocessing, reward, trainer
from concurrent.futures import ProcessPoolExecutor
def total(): return reward.N + trainer.N
def in_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
        return pool.submit(total).result()
"""
    write({"rw/reward.py": "N = 1", "rw/trainer.py": "N = 10", "rw/f.py": scoring(imports, "in_child()")})
    assert values(at("rw/f.py").score(make_samples("a"))) == [11]
