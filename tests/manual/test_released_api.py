"""Every call, flag and key of release 76adbda still works. Nothing may rewrite `released_api.jsonl`."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
from pathlib import Path

import pytest

import jaxrl_llm as jrl
from jaxrl_llm import extras
from jaxrl_llm.cli.arguments import make_parser
from jaxrl_llm.launch.config import default_config, flatten, named_configs
from jaxrl_llm.launch.part_text import matches_format_1
from jaxrl_llm.parts import Part
from jaxrl_llm.rollout.episodes import PlayOptions

RELEASED = [json.loads(x) for x in (Path(__file__).parents[1] / "fixtures/released_api.jsonl").read_text().splitlines()]
# These defaults set only speed or layout, and now depend on the model and the devices.
CHOSEN = {"remat", "microbatching", "speed.remat", "mesh.expert", "mesh.sampling_tensor"}


def entries(kind):
    found = [entry for entry in RELEASED if kind in entry]
    assert found
    return found


def resolved(name):
    if name.startswith("jrl.configs."):
        importlib.import_module(name.replace("jrl", "jaxrl_llm").rpartition(".")[0])
    return functools.reduce(getattr, name.split(".")[1:], jrl)


def breaks(released, function):
    """The ways in which a call with the `released` parameters would now fail, or mean something else."""
    function = function.function if isinstance(function, Part) else function
    now = {name: x for name, x in inspect.signature(function).parameters.items() if name not in ("self", "cls")}
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {x.name: x.default_factory for x in fields if x.default_factory is not dataclasses.MISSING}
    for place, (name, kind, *default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
            continue
        if now[name].kind.name.lower() not in (kind, kind.startswith("var") or "positional_or_keyword"):
            yield f"{name} is no longer {kind}"
        if "positional" in kind and [*now].index(name) != place:
            yield f"{name} has moved"
        value = factories[name]() if name in factories else now[name].default
        if default and name not in CHOSEN and not matches_format_1(default[0], value):
            yield f"{name} defaulted to {default[0]}"
    for name in now.keys() - {name for name, *_ in released}:
        if now[name].default is inspect.Parameter.empty and "VAR" not in now[name].kind.name:
            yield f"{name} is now required"


def test_every_released_call_binds_with_the_same_defaults():
    found = {x["name"]: list(breaks(x["parameters"], resolved(x["name"]))) for x in entries("parameters")}
    assert {name: problems for name, problems in found.items() if problems} == {}
    assert list(breaks(entries("play_options")[0]["play_options"], PlayOptions)) == []


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda lower=0.2, high=None: 0, "low is gone"),
        (lambda high=None, low=0.2: 0, "low has moved"),
        (lambda low=0.3, high=None: 0, "low defaulted to 0.2"),
        (lambda low, high=None: 0, "low defaulted to 0.2"),
        (lambda low=0.2, *, high=None: 0, "high is no longer positional_or_keyword"),
        (lambda low=0.2, high=None, *, cap: 0, "cap is now required"),
    ],
)
def test_a_break_is_noticed(changed, problem):
    (clip,) = (x for x in entries("parameters") if x["name"] == "jrl.losses.clip")
    assert problem in breaks(clip["parameters"], changed)


def test_every_released_name_field_and_member_exists():
    for entry in entries("name"):
        found = resolved(entry["name"])
        assert {name: found[name].value for name in entry.get("members", ())} == entry.get("members", {})
        fields = [x.name for x in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else ()
        assert [x for x in entry.get("fields", ()) if x not in fields and not hasattr(found, x)] == [], entry["name"]
    assert {*entries("extras")[0]["extras"]} <= {extras.ANSWER, extras.IS_CHAT, *extras.RESERVED}


def test_every_released_flag_key_and_config_exists_with_its_default():
    (commands,) = (x for x in make_parser()._actions if isinstance(x, argparse._SubParsersAction))
    for entry in entries("flag"):
        actions = commands.choices[entry["command"]]._actions
        defaults = [repr(x.default) for x in actions if entry["flag"] in (*x.option_strings, x.metavar)]
        assert entry["default"] in defaults, entry
    keys = flatten(default_config())
    assert [x for x in entries("key") if repr(keys[x["key"]]) != x["default"] and x["key"] not in CHOSEN] == []
    assert {x["config"] for x in entries("config")} <= named_configs().keys()
