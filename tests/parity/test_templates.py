"""The published chat templates of Qwen3, R1-Distill, Llama 3, Gemma 3 and others, as TRL's package has them."""

import importlib.util
from pathlib import Path

import pytest
import transformers

import jaxrl_llm as jrl
from jaxrl_llm.data.observations import observation_tokens
from jaxrl_llm.rollout.environment_threads import act
from jaxrl_llm.rollout.transcripts import Turn
from tests import tiny
from tests.data.test_layouts import CALLING, assistant, user
from tests.data.test_templates import shown

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
BAR, GAP = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
R1 = [
    "end of sentence",
    "User",
    "Assistant",
    "tool calls begin",
    "tool call begin",
    "tool sep",
    "tool call end",
    "tool calls end",
]
# The token that ends a turn comes first.
SPECIAL = {
    "qwen3": ["<|im_end|>", "<|im_start|>", "<think>", "</think>"],
    "qwen3_thinking_2507": ["<|im_end|>", "<|im_start|>", "<think>", "</think>"],
    "deepseek_r1_distill": [f"<{BAR}{name.replace(' ', GAP)}{BAR}>" for name in R1],
    "llama3_1": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
}
# Of these only the prompts and the tool calls are checked.
OTHERS = {
    "olmo3_instruct": ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<function_calls>", "</function_calls>"],
    "olmo3_think": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_5_nothink": ["<|im_end|>"],
    "phi3_5": ["<|end|>"],
    "phi4": ["<|im_end|>"],
    "phi4_mini": ["<|end|>"],
    "glm4moe": ["<|observation|>", "<|user|>", "<tool_call>", "</tool_call>"],
    "mistral_medium_3_5": ["</s>", "[INST]", "[TOOL_CALLS]", "[ARGS]"],
}
THINKING = ["qwen3_thinking_2507", "deepseek_r1_distill"]
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "Says if it rains.", "parameters": PARAMETERS}}
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def write(name):
        special = (SPECIAL | OTHERS)[name]
        folder = tiny.write_literate(tmp_path_factory.mktemp(name), (FOLDER / f"{name}.jinja").read_text(), special)
        settings = folder / "tokenizer_config.json"
        settings.write_text(settings.read_text().replace('"eos_token": "</s>"', f'"eos_token": "{special[0]}"'))
        return folder

    return {name: write(name) for name in SPECIAL | OTHERS}


@pytest.mark.parametrize("name", SPECIAL | OTHERS)
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}])
def test_a_prompt_with_tools_and_variables_is_that_of_transformers(folders, name, arguments):
    chat = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello"), user("Rain?")]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folders[name])
    expected = theirs.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False, **arguments)
    tokenizer = jrl.models.load_policy(folders[name], template_arguments=arguments).tokenizer
    assert shown(tokenizer, {"messages": chat, "tools": TOOLS}) == expected
    assert ("Says if it rains." in expected) == tokenizer.chat_template.reads("tools")


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("completion", ["<think>\nHm.\n</think>\n\nYes.", "Yes."])
def test_a_demonstration_has_each_tag_at_most_once(folders, name, completion):
    tokenizer = jrl.data.Tokenizer.load(folders[name])
    prompt, response, trained = shown(tokenizer, {"question": "Rain?", "completion": completion}, responses=True)
    assert (prompt + response).count("<think>") == (prompt + response).count("</think>") <= 1
    assert trained == response
    assert response.endswith(f"Yes.{SPECIAL[name][0]}")
    assert ("Hm." in response) == ("Hm." in completion)


@pytest.mark.parametrize("name", ["qwen3", *THINKING, "llama3_1"])
def test_a_demonstrated_call_is_trained_on(folders, name):
    row = {"messages": [user("Rain?"), CALLING], "tools": TOOLS}
    assert '"town": "Bergen"' in shown(jrl.data.Tokenizer.load(folders[name]), row, responses=True)[2]


def forecast(town: str, days: int, metric: bool, hours: list[int], note: float | None = 1.0) -> str:
    """Says if it rains."""
    return repr((town, days, metric, hours, note))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3_5_nothink", "qwen3_5"),
        ("glm4moe", "glm"),
        ("mistral_medium_3_5", "mistral"),
        ("olmo3_instruct", "olmo3"),
    ],
)
def test_the_calls_that_a_template_writes_are_run_and_answered_in_its_own_frame(folders, name, form):
    tokenizer, environment = jrl.data.Tokenizer.load(folders[name]), jrl.envs.Tools([forecast], form)
    (example,) = environment.prompted(jrl.data.to_examples([{"question": "Rain?"}]))
    environment.reset(example.source)
    batch = jrl.data.Dataset(tokenizer, [example]).batch([0])
    prompt = tiny.spelled(tokenizer, batch.tokens[0, : batch.length[0]])
    assert '{"type": "function", "function": {"name": "forecast", "description": "Says if it rains."' in prompt

    given = [dict(town=town, days=3, metric=True, hours=[6, 18], note=None) for town in ('Ber"\ngen ', "12")]
    calls = [{"type": "function", "function": {"name": "forecast", "arguments": x}} for x in given]
    results = [{"role": "tool", "content": forecast(**x)} for x in given]
    whole = tokenizer.render([*example.prompt, assistant("Wait.") | {"tool_calls": calls}, *results])
    said, stop, after = whole[whole.index("Wait.") :].partition(OTHERS[name][0])
    turn = Turn(tokenizer, tuple(tokenizer.vocabulary.encode(said + stop, add_special=False)))
    reply = act(jrl.rollout.Episodes(environment), environment, turn, is_closed=True, is_chat=True)
    assert tiny.spelled(tokenizer, reply.tokens) == after


def test_a_template_that_drops_calls_is_named(folders, caplog):
    jrl.data.Tokenizer.load(folders["gemma3"]).render([user("Rain?"), CALLING, user("Well?")])
    assert "does not show 'tool_calls'" in caplog.text


@pytest.mark.parametrize("name", THINKING)
def test_a_guess_within_the_reasoning_earns_nothing(folders, name):
    tokenizer = jrl.data.Tokenizer.load(folders[name])
    (example,) = jrl.data.to_examples([{"question": "3 + 4?", "answer": "7"}])
    end = tokenizer.decode_end(tokenizer.encode([user("3 + 4?")]))
    texts = [tokenizer.decode(tokenizer.encode(x)) for x in ("Maybe \\boxed{7}", "Hm.</think>\\boxed{7}")]
    said = [jrl.rewards.Completion(example, text, prompt_end=end) for text in texts]
    assert jrl.rewards.math().of_text(said)["reward"].tolist() == [0, 1]


def test_qwen3_stays_without_thinking_in_later_turns_and_as_a_soft_judge(folders):
    closed = "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    policy = jrl.models.load_policy(folders["qwen3"])
    tokenizer = policy.tokenizer.with_template_arguments({"enable_thinking": False})
    assert tiny.spelled(tokenizer, observation_tokens(tokenizer, [user("More")], True, 99)).endswith(closed)
    ((ids, _),) = jrl.chat.Loaded(policy, {})._encoded([[user("Q")]], 1, at_once=True).values()
    assert tiny.spelled(tokenizer, ids).endswith(closed)
