"""A program written against a release keeps working. The JSON files record the releases, and are never edited."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def takes_every_call(old, new):
    """Positions, names and defaults stay, and a new parameter is optional."""
    positional = [each for each in old if not each.startswith("*")]
    added = set(new) - set(old)
    is_optional = all("=" in each or each in ("*args", "**kwargs") for each in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and is_optional


def has_every_name(old, new):
    return set(old) <= set(new)


@pytest.mark.parametrize("section", RELEASES["d006d01"])
@pytest.mark.parametrize("release", RELEASES)
def test_all_that_was_public_is_still_there(today, release, section):
    holds = takes_every_call if section == "python" else has_every_name
    then, now = RELEASES[release].get(section, {}), today[section]
    assert {
        name: (old, now.get(name)) for name, old in then.items() if name not in now or not holds(old, now[name])
    } == {}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (["a", "b=1", "c=2", "*k=3", "*more=4"], True),
        (["a", "c=2", "b=1", "*k=3"], False),
        (["a", "b=2", "*k=3"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*k=3", "*needed"], False),
        (["renamed", "b=1", "*k=3"], False),
    ],
)
def test_which_changes_of_a_signature_count_as_breaks(new, is_compatible):
    assert takes_every_call(["a", "b=1", "*k=3"], new) is is_compatible
