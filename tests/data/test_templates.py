"""What a chat template is given, and what becomes of its tags. tests/parity has the published templates."""

import json

import pytest

import jaxrl_llm as jrl
from jaxrl_llm import chat
from jaxrl_llm.data import Tokenizer, encode
from jaxrl_llm.data.observations import as_data, observation_tokens
from tests import tiny
from tests.data.test_layouts import CALLING, assistant, user

TOOLS = [{"type": "function", "function": {"name": "rain"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    special, added = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<pad>"], ["▁▁▁▁", "<td>"]
    return tiny.write_literate(tmp_path_factory.mktemp("literate"), special=special, added=added)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def thinking(tokenizer):
    return tokenizer.with_template_arguments({"enable_thinking": True})


def shown(tokenizer, row, responses=False):
    """The prompt, or with `responses` also the response and the part of it that carries loss."""
    batch = encode(tokenizer, [row], responses=responses)
    prompt = tiny.spelled(tokenizer, batch.tokens[0, : batch.length[0]])
    if not responses:
        return prompt
    tokens, written = (x[0, 0, : batch.stored.length[0, 0]] for x in (batch.stored.tokens, batch.stored.written))
    return prompt, tiny.spelled(tokenizer, tokens), tiny.spelled(tokenizer, tokens[written])


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "text"])
def test_the_template_gets_the_rows_tools(tokenizer, tools):
    prompt, response, _ = shown(tokenizer, {"messages": [user("Q"), CALLING], "tools": tools}, responses=True)
    assert prompt == f"Tools: {json.dumps(TOOLS)}\nuser: Q</s>assistant: "
    assert response == '<tool_call>{"name": "rain", "arguments": {"town": "Bergen"}}</tool_call></s>'
    assert shown(tokenizer, {"question": "Q", "tools": ["a saw"]}) == "user: Q</s>assistant: "


def test_the_users_variables_reach_prompts_observations_and_judges(folder, tokenizer, thinking):
    assert shown(thinking, {"question": "Q"}).endswith("assistant: <think>\n")
    assert tiny.spelled(thinking, observation_tokens(thinking, [user("More")], True, 99)).endswith("<think>\n")
    assert shown(tokenizer, {"question": "Q"}).endswith("assistant: "), "the first tokenizer must stay as it was"
    with chat.default_model(chat.Local(folder, template_arguments={"enable_thinking": True})):
        for named in (None, str(folder)):
            assert chat.resolve(named)._policy.tokenizer.render([user("Q")]).endswith("<think>\n")


@pytest.mark.parametrize(
    ("completion", "expected"),
    [("<think>\nHm.</think>A", "Hm.</think>A</s>"), ("Hm.</think>A", "Hm.</think>A</s>"), ("A", "\n</think>\n\nA</s>")],
)
def test_a_demonstration_neither_doubles_the_prompts_tag_nor_leaves_it_open(thinking, completion, expected):
    assert shown(thinking, {"question": "Q", "completion": completion}, responses=True)[1] == expected


def test_a_last_message_of_the_assistant_is_continued(tokenizer, thinking):
    row = {"prompt": [user("Q"), assistant("First, ")], "completion": "add."}
    assert shown(tokenizer, row, responses=True) == ("user: Q</s>assistant: First, ", "add.</s>", "add.</s>")
    assert shown(thinking, {"prompt": [user("Q"), assistant("<think>\nHm")]}).endswith("assistant: <think>\nHm")


def test_a_turn_of_weight_0_carries_no_loss(tokenizer):
    turns = [assistant("a", weight=0), assistant("b"), assistant("c", weight=0), assistant("d", weight=1)]
    messages = [message for turn in turns for message in (user("Q"), turn)]
    prompt, response, trained = shown(tokenizer, {"messages": messages}, responses=True)
    assert prompt + response == tokenizer.render(messages, reply=False)
    assert trained == "b</s>d</s>"
    with pytest.raises(jrl.UserError, match="no message from the assistant to train on"):
        shown(tokenizer, {"messages": messages[:2]}, responses=True)


def test_rewards_see_paired_tags_that_are_special_tokens(tokenizer):
    ids = tokenizer.encode("<s><think>a</think><pad><tool_call>b</tool_call></s>")
    assert tokenizer.decode(ids) == "<think>a</think><tool_call>b</tool_call>"
    assert b"".join(tokenizer.token_bytes[x] for x in ids) == b"<think>a</think><tool_call>b</tool_call>"


def test_runs_of_spaces_and_html_are_no_control_tokens(tokenizer):
    assert as_data(tokenizer, "▁▁▁▁<td>x[0] + 2*3") == "▁▁▁▁<td>x[0] + 2*3"
    assert as_data(tokenizer, "</think></s>") == "< /think>< /s>"


def test_a_soft_verdict_is_read_after_the_reasoning(tmp_path):
    for number, header in enumerate(["<think>\n", "{{ '<think>\n</think>\n\n' if enable_thinking is false }}"]):
        policy = jrl.models.load_policy(
            tiny.write_literate(tmp_path / str(number), "{{ messages[0].content }}" + header + "{{ '' }}")
        )
        ((ids, _),) = chat.Loaded(policy, {})._encoded([[user("Q")]], 1, at_once=True).values()
        assert policy.tokenizer.decode(ids).endswith("</think>\n\n")


def test_the_processors_template_comes_before_the_tokenizers(tmp_path):
    (tiny.write_literate(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": "sees"}))
    assert Tokenizer.load(tmp_path).render([user("Q")]) == "sees"
