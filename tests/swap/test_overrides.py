"""The mechanism, on a toy upstream."""

import functools
import inspect
import pickle
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_devicefix.swap import StandIn, adds, fix, fix_function
from torchrl_devicefix.swap.gate import stand_ins_of
from torchrl_devicefix.swap.overrides import overrides_of


def make_toy():
    class Base:
        def inherited(self):
            return ["base"]

    class Upstream(Base):
        def method(self, word="stock"):
            """Upstream's documentation."""
            return [word]

        @property
        def value(self):
            return [vars(self).get("stored", "stock")]

        @value.setter
        def value(self, new):
            self.stored = new

        @classmethod
        def build(cls):
            return [cls.__name__]

        @staticmethod
        def helper(word):
            return [word]

    class Child(Upstream):
        def method(self, word="stock"):
            return [*super().method(word), "child"]

    stock = dict(vars(Upstream))

    class First(Upstream):
        @fix("toy.first")
        def method(self, upstream, *args, **kwargs):
            return [*upstream(*args, **kwargs), "first"]

        @fix("toy.first")
        def inherited(self, upstream):
            return [*upstream(), "first"]

        @fix("toy.first")
        def value(self, upstream):
            return [*upstream(), "first"]

        @fix("toy.first")
        def build(cls, upstream):
            return [*upstream(), "first"]

        @fix("toy.first")
        def helper(upstream, word):
            return [*upstream(word), "first"]

        @adds("toy.first")
        def added(self):
            return ["added"]

    class Second(Upstream):
        @fix("toy.second")
        def method(self, upstream, *args, **kwargs):
            return [*upstream(*args, **kwargs), "second"]

    class DropIn(First, Second):
        pass

    overrides = {name: overrides_of.pop(f"toy.{name}") for name in ("first", "second")}

    def switch(name, live):
        for override in overrides[name]:
            override.switch(live)

    return SimpleNamespace(Upstream=Upstream, Child=Child, DropIn=DropIn, switch=switch, stock=stock)


@given(st.lists(st.tuples(st.sampled_from(["first", "second"]), st.booleans()), max_size=12))
def test_any_sequence_of_switches_runs_each_live_fix_once_and_undoes_cleanly(switches):
    toy, live = make_toy(), set()
    for name, on in switches:
        toy.switch(name, on)
        live = live | {name} if on else live - {name}
        assert sorted(toy.Upstream().method()) == sorted(["stock", *live])
        assert sorted(toy.Child().method()) == sorted(["stock", "child", *live])
        assert sorted(toy.DropIn().method()) == ["first", "second", "stock"]
    toy.switch("first", False)
    toy.switch("second", False)
    assert dict(vars(toy.Upstream)) == toy.stock


@pytest.mark.parametrize(("kind", "live"), [("Upstream", True), ("DropIn", True), ("DropIn", False)])
def test_every_kind_of_attribute(kind, live):
    toy = make_toy()
    toy.switch("first", live)
    cls = getattr(toy, kind)
    obj = cls()
    obj.value = "set"
    assert obj.value == ["set", "first"]
    assert obj.inherited() == ["base", "first"]
    assert cls.build() == [kind, "first"]
    assert cls.helper("a") == obj.helper("a") == ["a", "first"]
    assert obj.added() == ["added"]
    assert cls.method.__doc__ == "Upstream's documentation."
    assert str(inspect.signature(cls.method)) == "(self, word='stock')"


def test_a_wrapper_that_someone_puts_on_top_survives_the_undo():
    toy = make_toy()
    toy.switch("first", True)
    ours = toy.Upstream.method
    toy.Upstream.method = functools.wraps(ours)(lambda self: [*ours(self), "theirs"])
    toy.switch("first", False)
    assert toy.Upstream().method() == ["stock", "theirs"]
    toy.switch("first", True)
    assert toy.Upstream().method() == ["stock", "first", "theirs"]


@pytest.mark.parametrize("name", ["method", "inherited"])
def test_switching_on_again_mends_what_the_end_of_a_monkey_patch_took_off(name):
    toy = make_toy()
    with mock.patch.object(toy.Upstream, name, lambda self: ["theirs"]):
        toy.switch("first", True)
        toy.switch("second", True)
    toy.switch("first", True)
    toy.switch("second", True)
    assert (toy.Upstream().method(), toy.Upstream().inherited()) == (["stock", "first", "second"], ["base", "first"])
    toy.switch("first", False)
    toy.switch("second", False)
    assert dict(vars(toy.Upstream)) == toy.stock


def test_a_module_function_is_wrapped_and_restored():
    module = ModuleType("toy")
    module.double = original = lambda x: 2 * x
    fix_function("toy.function", "double", module)(lambda upstream, x: upstream(x) + 1)
    (override,) = overrides_of.pop("toy.function")
    override.switch(True)
    assert module.double(2) == 5
    override.switch(False)
    assert module.double is original


class Layer(torch.nn.Module):
    def forward(self, x):
        return x + 1


def test_a_swapped_method_compiles_whole_and_pickles_under_upstreams_name():
    class Fixed(Layer):
        @fix("toy.layer")
        def forward(self, upstream, x):
            return 2 * upstream(x)

    (override,) = overrides_of.pop("toy.layer")
    override.switch(True)
    try:
        assert torch.compile(Layer(), fullgraph=True, backend="eager")(torch.ones(())) == 4
        assert b"devicefix" not in pickle.dumps((Layer.forward, Layer().forward))
    finally:
        override.switch(False)


def test_a_stand_in_notices_subclasses_instances_and_monkey_patches_but_not_our_own_fixes():
    toy = make_toy()
    guard = StandIn("toy.fast", toy.Upstream, "method", "inherited")
    del stand_ins_of["toy.fast"]
    toy.switch("first", True)
    obj = toy.Upstream()
    assert guard.holds(obj)
    assert guard.holds(toy.DropIn())
    assert not guard.holds(toy.Child())
    obj.method = list
    assert not guard.holds(obj)
    toy.Upstream.inherited = lambda self: []
    assert not guard.holds(toy.Upstream())
