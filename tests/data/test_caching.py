"""A second start finds the rows and their tokens on disk, and any change to what made them is noticed."""

import json
import os
from dataclasses import replace

import pytest

import jaxrl_llm as jrl
from jaxrl_llm.data import caching, formatting, reading
from tests import tiny


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(reading, "LEAST_BYTES_TO_CACHE", 0)
    return tmp_path / "cache" / "jaxrl_llm" / "data"


def write(count=120, start=0, **columns):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, **columns} for n in range(start, start + count)]
    with open("rows.jsonl", "w") as file:
        file.write("\n".join(map(json.dumps, rows)))


def forbid_work(monkeypatch):
    monkeypatch.setattr(reading, "from_row", None)
    monkeypatch.setattr(formatting, "encode_example", None)


def test_a_second_start_reads_no_row_and_says_the_same(command, model_folder, monkeypatch):
    write(story="This is a story that the model does not see.")
    arguments = "check", "grpo", f"--config.model.name={model_folder}", "--config.data.path=rows.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(reading, "LEAST_BYTES_TO_CACHE", 10**9)
        plain = command(*arguments, "--config.eval_every=0"), command(*arguments)
    first = command(*arguments, "--config.eval_every=0"), command(*arguments)
    forbid_work(monkeypatch)
    monkeypatch.setattr("jaxrl_llm.launch.holding_out.content_of", None)
    assert command(*arguments, "--config.eval_every=0") == first[0] == plain[0]
    assert "holds sentences" in first[0].err
    assert "The last 12 rows" in first[1].err
    assert first[1] == plain[1]


def test_whatever_decides_the_tokens_is_part_of_the_key(model, tmp_path):
    tokenizer = model[0].tokenizer
    other = jrl.data.Tokenizer.load(tiny.write_literate(tmp_path / "other"))
    thinking = jrl.data.Tokenizer.load(tiny.write_literate(tmp_path / "thinking", "{{ mode }}" + tiny.CHATML))
    write()
    cases = [
        (tokenizer, {}),
        (tokenizer, dict(formatting=jrl.data.Formatting(system_prompt="1"))),
        (tokenizer, dict(responses=True)),
        (other, {}),
        (replace(other, chat_template=tokenizer.chat_template), {}),
        (thinking.with_template_arguments({"mode": "a"}), {}),
        (thinking.with_template_arguments({"mode": "b"}), {}),
    ]
    found = set()
    for start in (0, 200, 0):
        write(3, start, completion="2")
        for own, options in cases:
            rows = jrl.data.read_examples("rows.jsonl")
            fingerprint = jrl.data.Dataset(own, rows, **options).fingerprint()
            assert fingerprint == jrl.data.Dataset(own, list(rows), **options).fingerprint()
            found.add(fingerprint)
    assert len(found) == 2 * len(cases)
    assert jrl.data.read_examples("rows.jsonl", "answer=completion")[0].answer == "2"


def test_rows_with_images_are_read_anew(folder):
    write(2, image="a.png")
    for seed in (0, 1):
        tiny.noise(8, 8, seed).save("a.png")
        assert jrl.data.read_examples("rows.jsonl").key is None
    assert not any(folder.iterdir())


@pytest.mark.parametrize("size", [0, 5, 900])
def test_an_entry_that_is_cut_short_is_made_again(folder, size):
    write()
    expected = list(jrl.data.read_examples("rows.jsonl"))
    os.truncate(next(folder.iterdir()), size)
    assert list(jrl.data.read_examples("rows.jsonl")) == expected


def test_a_bad_row_or_a_folder_that_cannot_be_made_leaves_nothing(folder, monkeypatch):
    write(question="")
    with pytest.raises(jrl.UserError, match="line 1"):
        jrl.data.read_examples("rows.jsonl")
    assert not any(folder.iterdir())
    write()
    monkeypatch.setenv("XDG_CACHE_HOME", "rows.jsonl")
    assert len(jrl.data.read_examples("rows.jsonl")) == 120


def test_the_entries_that_were_used_longest_ago_make_room(folder, monkeypatch):
    for time, name in enumerate("abc"):
        before = set(folder.glob("*"))
        caching.cached(name, [name * 1000])
        os.utime(*set(folder.iterdir()) - before, (time, time))
    caching.cached("a", [])
    monkeypatch.setattr(caching, "MOST_BYTES", 3900)
    caching.cached("d", ["d" * 1000])
    assert [len(caching.cached(name, [])) for name in "acdb"] == [1, 1, 1, 0]
