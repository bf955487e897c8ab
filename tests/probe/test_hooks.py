"""Each form of hook sees the call, and none changes it."""

from types import SimpleNamespace

import pytest

from kvforensics.probe import hooks


def before(session, engine, a, b):
    session.see(a, b)


@hooks.after
def after(session, engine, a, b, result):
    session.see(a, b, result)


def around(session, engine, a, b):
    session.see(a, b)
    session.see((yield))


def around_if_odd(session, engine, a, b):
    return around(session, engine, a, b) if a % 2 else None


@pytest.fixture
def rig(monkeypatch):
    seen = []
    gaps = []
    source = SimpleNamespace(link=SimpleNamespace(open=True), fail=gaps.append)
    session = SimpleNamespace(source=source, see=lambda *values: seen.append(values))
    monkeypatch.setattr(hooks, "open_links", {1})

    class Engine:
        def divide(self, a, b=1, unwatched=0):
            seen.append("engine")
            return a // b + unwatched

    def attach(watch):
        hooks.attach(Engine, hooks.Hook("Engine", "divide", ("a", "b"), watch), lambda _: session)
        return Engine()

    return SimpleNamespace(attach=attach, session=session, seen=seen, gaps=gaps)


@pytest.mark.parametrize(
    ("watch", "a", "expected"),
    [
        (before, 7, [(7, 2), "engine"]),
        (after, 7, ["engine", (7, 2, 3)]),
        (around, 7, [(7, 2), "engine", (3,)]),
        (around_if_odd, 7, [(7, 2), "engine", (3,)]),
        (around_if_odd, 6, ["engine"]),
    ],
)
def test_a_hook_runs_on_its_side_of_the_method(rig, watch, a, expected):
    assert rig.attach(watch).divide(a, 2) == 3
    assert (rig.seen, rig.gaps) == (expected, [])


def test_a_hook_gets_its_parameters_however_they_are_passed(rig):
    engine = rig.attach(after)
    assert [engine.divide(4), engine.divide(b=2, a=4), engine.divide(4, 2, 5)] == [4, 2, 7]
    assert rig.seen[1::2] == [(4, 1, 4), (4, 2, 2), (4, 2, 7)]


@pytest.mark.parametrize("watch", [before, after, around])
def test_a_hook_that_fails_is_a_gap(rig, watch):
    rig.session.see = None
    assert rig.attach(watch).divide(7, 2) == 3
    assert ["the hook on divide failed" in gap for gap in rig.gaps] == [True]


@pytest.mark.parametrize("watch", [before, after, around])
def test_the_engines_error_is_a_gap_and_reaches_its_caller(rig, watch):
    with pytest.raises(ZeroDivisionError):
        rig.attach(watch).divide(7, 0)
    assert rig.seen[-1] == "engine"
    assert ["the engine raised ZeroDivisionError" in gap for gap in rig.gaps] == [True]
