"""Each published deployment is verified, and an engine test runs each of its modes."""

import pytest

from tests.doctor.covering_tests import COVERING_TESTS, NOT_RUN, RECIPES


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_each_server_of_a_recipe_is_verified_but_not_without_its_config(ask, name):
    recipe = RECIPES[name]
    for flags in recipe["servers"]:
        answer = ask(recipe["engine"], f"--model {recipe['config']} {flags}")
        assert answer[:2] == ("verified", 0), answer.said
        assert ask(recipe["engine"], f"--model not/here {flags}").verdict != "verified"


@pytest.mark.parametrize("engine", COVERING_TESTS)
def test_each_mode_of_a_recipe_has_a_test_or_is_known_not_to_have_run(engine):
    modes = {mode for recipe in RECIPES.values() if recipe["engine"] == engine for mode in recipe["modes"]}
    assert modes - COVERING_TESTS[engine].keys() == NOT_RUN[engine]
