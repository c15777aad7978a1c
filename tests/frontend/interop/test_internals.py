"""These tests check the list of Paddle's private names, and what each hook needs of it."""

import importlib
import pkgutil

import pytest

from paddle_bridge.frontend import hooks
from paddle_bridge.frontend.hooks.install import HOOKS
from paddle_bridge.frontend.interop import internals
from paddle_bridge.frontend.interop.internals import Fields, Members

GROUPS = {name: group for name, group in vars(internals).items() if isinstance(group, Members)}
INSTALLED = ["paddle_flags", *HOOKS]


def hook(name):
    return importlib.import_module(f"{hooks.__name__}.{name}")


def test_this_paddle_lacks_no_name():
    assert GROUPS and internals.missing(GROUPS.values()) == []


def test_every_group_of_names_is_probed_by_some_hook():
    needed = [group for name in INSTALLED for group in hook(name).NEEDS]
    assert [name for name, group in GROUPS.items() if group not in needed] == []


def test_every_hook_is_installed_and_says_what_is_lost_without_it():
    modules = (module.name for module in pkgutil.iter_modules(hooks.__path__))
    assert {name for name in modules if hasattr(hook(name), "NEEDS")} == set(INSTALLED)
    assert len({hook(name).LOSS for name in INSTALLED}) == len(INSTALLED)


def test_a_name_that_is_not_listed_is_refused_though_paddle_has_it():
    import paddle

    assert internals.core.Scope is paddle.base.core.Scope and paddle.base.core.CPUPlace
    with pytest.raises(AttributeError, match=r"does not list CPUPlace for paddle\.base\.core"):
        _ = internals.core.CPUPlace


@pytest.mark.parametrize(
    ("group", "missing"),
    [
        (Members("paddle.base.core", "Scope _gone"), "paddle.base.core._gone"),
        (Members("paddle.base.core", "", alias="gone"), "paddle.base.core.gone"),
        (Members("paddle.base.core:Gone", "method"), "paddle.base.core:Gone"),
        (Members("paddle.gone", "function"), "paddle.gone"),
        (Fields("textwrap:TextWrapper", "width _gone"), "textwrap:TextWrapper._gone"),
    ],
    ids=["member", "renamed member", "class", "module", "field"],
)
def test_what_is_missing_is_named_once(group, missing):
    assert internals.missing([group, group]) == [missing]
