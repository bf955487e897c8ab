"""The table of modes claims only what is tested, and what is made from it or from the engines' sources is current."""

import re

import pytest

from kvforensics.engines.modes import Support
from tests.doctor import engine_names, support_tables
from tests.doctor.covering_tests import COVERING_TESTS, RECIPES
from tests.doctor.support_tables import TABLES
from tests.support import ROOT


def exists(engine, test):
    file, _, name = test.partition("[")[0].partition("::")
    path = ROOT / "tests/engines" / engine / file
    return path.exists() and re.search(rf"^def {name}\(", path.read_text(), re.MULTILINE)


@pytest.mark.parametrize("engine", TABLES)
def test_each_row_says_why_or_names_its_tests(engine):
    for mode in TABLES[engine]:
        is_verified = mode.support is Support.VERIFIED
        assert (mode.run and mode.tests and not mode.why) if is_verified else mode.why, mode.name
    assert len({mode.name for mode in TABLES[engine]}) == len(TABLES[engine])


@pytest.mark.parametrize("engine", TABLES)
def test_the_tests_that_rows_and_recipes_name_exist(engine):
    named = [test for mode in TABLES[engine] for test in mode.tests] + [*COVERING_TESTS[engine].values()]
    named += [recipe["test"] for recipe in RECIPES.values() if recipe["engine"] == engine and "test" in recipe]
    assert [test for test in named if not exists(engine, test)] == []


@pytest.mark.parametrize("engine", TABLES)
def test_the_manual_has_the_current_table(engine):
    is_current = support_tables.block(engine) in support_tables.page(engine).read_text()
    assert is_current, "run: python -m tests.doctor.support_tables"


@pytest.mark.engine
@pytest.mark.parametrize("engine", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in TABLES])
def test_the_known_flags_and_architectures_are_those_of_the_tested_releases(engine):
    outdated = [path.name for path, text in engine_names.files(engine).items() if path.read_text() != text]
    assert outdated == [], "run: python -m tests.doctor.engine_names"
