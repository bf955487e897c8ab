"""Each published deployment is verified, and an engine test runs each of its modes."""

import pytest

from tests.doctor.covering_tests import COVERING_TESTS, NOT_RUN, RECIPES

NOT_VERIFIED = {
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_verdict_on_each_server_of_a_recipe(ask, name):
    recipe = RECIPES[name]
    for flags in recipe["servers"]:
        answer = ask(recipe["engine"], f"--model {recipe['config']} {flags}")
        assert answer[:2] == ((NOT_VERIFIED[name], 3) if name in NOT_VERIFIED else ("verified", 0)), answer.said
        assert ask(recipe["engine"], f"--model not/here {flags}").verdict != "verified"


@pytest.mark.parametrize("engine", COVERING_TESTS)
def test_each_mode_of_a_verified_recipe_has_a_test_or_is_known_not_to_have_run(engine):
    verified = [recipe for name, recipe in RECIPES.items() if recipe["engine"] == engine and name not in NOT_VERIFIED]
    modes = {mode for recipe in verified for mode in recipe["modes"]}
    assert modes - COVERING_TESTS[engine].keys() == NOT_RUN[engine]
