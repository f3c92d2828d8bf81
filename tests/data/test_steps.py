import numpy as np
import pytest

from jaxrl_llm import Batch, UserError, data, masked
from jaxrl_llm.extras import STEP_LABELS
from jaxrl_llm.responses import stored_rollout
from jaxrl_llm.transforms.segments import steps_of
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.write_sentencepiece(folder := tmp_path_factory.mktemp("pieces"))
    return data.Tokenizer.load(folder)


def encode(tokenizer, steps, labels):
    return data.encode(tokenizer, [{"prompt": "What is 2?", "completions": steps, "labels": labels}], responses=True)


def test_labels_fall_where_a_process_reward_is_later_read(tokenizer):
    prompts = encode(tokenizer, ["It is 1.", "It is 1.", "é + 1 ", "2"], [True, None, 0.25, False])
    found, labels = stored_rollout(prompts), prompts.extras[STEP_LABELS]
    batch = Batch(prompts, found.tokens, found.length, found.written)
    ends = masked.segment_ends(batch.mask, steps_of("\n", tokenizer.token_bytes, batch))
    np.testing.assert_array_equal(labels[ends], [1, np.nan, 0.25, 0])
    assert np.isnan(labels[~ends]).all()
    assert prompts.stored.rewards["reward"] == 0


def test_a_step_may_have_several_lines(tokenizer):
    prompts = encode(tokenizer, ["1\n2", "3"], [True, True])
    first, last = np.flatnonzero(prompts.extras[STEP_LABELS][0, 0] == 1)
    assert tokenizer.decode(prompts.stored.tokens[0, 0, : first + 1]) == "1\n2\n"
    assert prompts.stored.tokens[0, 0, last] == tokenizer.eos_id


@pytest.mark.parametrize(
    ("steps", "labels", "message"),
    [(["1", "2"], [True], "2 'completions', but 1"), (["1"], [-1], "from 0 to 1"), ([" ", "1"], [1, 1], "is blank")],
)
def test_bad_steps_are_refused(tokenizer, steps, labels, message):
    with pytest.raises(UserError, match=f"row 1.*{message}"):
        encode(tokenizer, steps, labels)
