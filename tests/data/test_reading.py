"""Every format reads the same rows, however it was saved."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from jaxrl_llm import UserError
from jaxrl_llm.data import Dataset, json_files, read_examples, text_files, with_responses

EXPECTED = [('Café; "2+2",\nplease?', "4"), ("None?", "0")]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer")):
    return "".join(f"{a}{separator}{b}\n" for a, b in (header, ('"Café; ""2+2"",\nplease?"', 4), ("None?", 0)))


FILES = {
    "a.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS}).encode("utf-16"),
    "lines.json": LINES.encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "no_suffix": LINES.encode(),
    "a.csv": table().encode(),
    "a.CSV.gz": gzip.compress(table().encode("utf-8-sig")),
    "a.tsv": table("\t").encode("utf-16"),
    "a.txt": table("\t").encode(),
    "semicolons.csv": table(";", (" QUESTION ", "Answer")).replace("\n", "\r\n").encode(),
    "spaces.csv": table(", ").encode(),
    "title.csv": f"sep=;\nQuestion\nWeek 1, final;;\n\n{table(';')};\n\n".encode(),
    "fenced.csv": f"```csv\n{table()}```\n".encode(),
    "twice.csv": table().replace("None?", "question,answer\nNone?").encode(),
}


def read(*arguments):
    return [(example.prompt, example.answer) for example in read_examples(*arguments)]


@pytest.mark.parametrize("name", FILES)
def test_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("block", [2, 5, 16])
def test_a_json_list_may_be_cut_anywhere_between_reads(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    (tmp_path / "a.json").write_text(json.dumps([row | {"x": [True, None, -1.5e3]} for row in ROWS * 3], indent=1))
    assert read(tmp_path / "a.json") == EXPECTED * 3
    assert read_examples(tmp_path / "a.json")[2].place.endswith("line 20")


def test_verl_parquet_files_with_different_types(tmp_path):
    chat = [
        {"role": "user", "content": "1-1"},
        {"role": "assistant", "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": "0"},
    ]
    for name, gold, extra in (("a", 0, {"index": 1}), ("b", "0", {"tags": ["x"]})):
        row = {"prompt": chat, "data_source": "mine", "reward_model": {"ground_truth": gold}, "extra_info": extra}
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([row] * 3), tmp_path / f"{name}.parquet", row_group_size=2
        )
    examples = read_examples(f"{tmp_path}/*.parquet")
    assert [example.answer for example in examples] == ["0"] * 6
    assert examples[0].prompt == [chat[0], chat[1] | {"content": None}, chat[2]]
    assert (examples[5].columns["extra_info"], examples[5].place) == ({"tags": ["x"]}, f"{tmp_path}/b.parquet, row 3")


def test_other_columns_can_be_mapped(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "no", "Task": "1+1", "meta": {"gold": 2}, "answer": "no"}')
    (tmp_path / "a.csv").write_text("title\nTask;Gold\n1+1;2")
    assert read(tmp_path / "a.jsonl", "question=task,answer=meta.gold") == [("1+1", "2")]
    assert read(tmp_path / "a.csv", {"question": "task", "answer": "gold"}) == [("1+1", "2")]
    with pytest.raises(UserError, match="line 1: there is no column 'tusk'"):
        read(tmp_path / "a.jsonl", "question=tusk")


def test_what_may_be_a_decimal_comma_is_pointed_out_once(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question;answer\na;1\nb;3,5\nc;4,5")
    assert read(tmp_path / "a.csv")[1] == ("b", "3,5")
    (warning,) = caplog.messages
    assert "line 3: the answer 3,5" in warning


def test_a_table_can_hold_chats_and_scores(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion,label\n"[{""role"": ""user"", ""content"": ""1""}]",[2],FALSE')
    example = with_responses(read_examples(tmp_path / "a.csv")[0])
    assert (example.prompt[0]["content"], example.responses[0].content, example.responses[0].reward) == ("1", "[2]", 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "1,2,3", "line 5: more cells than the 2 columns"),
        ("a.csv", table() + '"open,1\nmore,2', "line 5: unexpected end of data"),
        ("a.csv", table() + ",7", "line 5: no prompt"),
        ("a.csv", table().encode("cp1252"), "line 2: .*Save the file as UTF-8"),
        ("a.csv", "question,Question\n1,2", "line 1: two columns have the same name"),
        ("a.csv", "q,a\n1,2", "no header has a column"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.csv", "question\n" + "x" * 2000, "line 2: the row is over the limit"),
        ("a.jsonl", LINES + json.dumps({"prompt": "x" * 2000}), "line 3: the row is over the limit"),
        ("a.json", json.dumps([{"prompt": "x" * 200_000}]), "line 1: the row is over the limit"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "line 1: the row is nested over the limit"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt":\n}]', "line 4: not valid JSON"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "a"},', "line 1: not valid JSON"),
        ("a.json", '[{"prompt": "a"}, 7]', "found a int"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "more follows the list"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "damaged or cut off"),
        ("a.parquet", "PAR1 and no more", "not valid Parquet"),
        ("a.xlsx", b"PK\3\4", "not a workbook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_reported_with_place_and_cause(tmp_path, monkeypatch, name, content, message):
    for module in (text_files, json_files):
        monkeypatch.setattr(module, "LONGEST_ROW", 1000)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_examples(tmp_path / name)


@pytest.mark.slow
def test_memory_does_not_grow_by_objects_with_the_rows(model, tmp_path):
    def peak(count):
        (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": "{n}", "answer": {n}}}\n' for n in range(count)))
        tracemalloc.start()
        dataset = Dataset(model[0].tokenizer, read_examples(tmp_path / "a.jsonl"))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert dataset.examples[count - 1].answer == str(count - 1)
        return size

    assert (peak(8000) - peak(2000)) / 6000 < 50
