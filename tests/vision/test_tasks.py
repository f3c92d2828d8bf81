"""Generated tasks, the tools that look closer, and the methods' own formulas."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxrl_llm as jrl
from jaxrl_llm import envs, losses, recipes, verifiers
from jaxrl_llm.core.gradient import Learner
from jaxrl_llm.core.prepare import ModelProbe
from jaxrl_llm.data.attachments import MARK, images_of
from jaxrl_llm.envs.pictures import states_number
from jaxrl_llm.envs.puzzles import _landscape, solves_puzzle
from jaxrl_llm.rewards import Completion
from tests import tiny

TASKS = "count_shapes locate_box read_chart boxes_and_charts click_button fine_print flashed_number rotation jigsaw"


def pixels(example):
    return np.asarray(images_of(example.prompt)[0].open())


@pytest.mark.parametrize("name", TASKS.split())
def test_a_task_is_seeded_and_its_checker_takes_only_the_right_answer(name):
    task = envs.task(name, 1 if name == "rotation" else 2)
    rows, held = task.examples(12), task.examples(12, held_out=True)
    assert rows == task.examples(12) != task.examples(12, 1)
    assert not {repr(x.columns["puzzle"]) for x in rows} & {repr(x.columns["puzzle"]) for x in held}
    others = [next(y for y in held if y.answer != x.answer) for x in rows]
    right, wrong = (
        task.reward.of_text([Completion(x, y.solution) for x, y in zip(rows, said, strict=True)])["reward"]
        for said in (rows, others)
    )
    assert right.min() >= 1
    assert np.mean(wrong < right) > 0.8


def test_the_pictures_show_what_the_answers_say():
    for example in envs.count_shapes(20):
        assert ndimage.label((pixels(example) < 255).any(axis=-1))[1] == int(example.answer)
    for example in envs.locate_box(20, difficulty=3):
        found = ndimage.find_objects(ndimage.label((pixels(example) < 255).any(axis=-1))[0])
        boxes = [[x.start, y.start, x.stop, y.stop] for y, x in found]
        assert all(gold["bbox_2d"] in boxes for gold in json.loads(example.answer))
    for example in envs.read_chart(20):
        column = 40 + 48 * "ABCD".index(example.columns["question"][16])
        assert (pixels(example)[:, column] == (0x1F, 0x5F, 0xD6)).all(axis=-1).sum() // 20 == int(example.answer)
    for example in envs.rotation(8):
        upright = np.rot90(pixels(example), int(example.answer) // 90)
        np.testing.assert_array_equal(upright, _landscape(example.columns["puzzle"]))
    for example in envs.jigsaw(8, difficulty=2):
        tiles = pixels(example).reshape(2, 112, 2, 112, 3).swapaxes(1, 2).reshape(4, 112, 112, 3)
        solved = tiles[np.argsort(json.loads(f"[{example.answer}]"))].reshape(2, 2, 112, 112, 3).swapaxes(1, 2)
        np.testing.assert_array_equal(solved.reshape(224, 224, 3), _landscape(example.columns["puzzle"]))


def test_puzzles_from_a_folder_hold_files_out(tmp_path):
    for number in range(12):
        tiny.noise(10, 8, number).save(tmp_path / f"{number}.png")
    task = envs.task("jigsaw", images=f"{tmp_path}/*.png")
    own, held = ({x.columns["puzzle"] for x in task.examples(60, held_out=side)} for side in (False, True))
    assert len(own) + len(held) == len(own | held) == 12
    with pytest.raises(jrl.UserError, match="matches 0 files"):
        envs.rotation(1, images=f"{tmp_path}/*.jpg")


def test_checkers():
    assert [states_number(x, "3") for x in ("3.", "There are three.", "3 or 4", "<answer>3</answer>", "")] == [
        1,
        1,
        0,
        1,
        0,
    ]
    assert solves_puzzle("2,1,3,4", "1, 2, 3, 4") == {"reward": 0.5, "correct": 0, "order": 7}
    assert solves_puzzle("1, 1, 1, 1", "1, 2, 3, 4") == {"reward": 0, "correct": 0, "order": 0}
    assert solves_puzzle("90", "90") == {"reward": 1, "correct": 1, "order": -1}


def test_vision_r1_rewards_format_recall_and_precision_and_tightens():
    gold = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]
    boxes = [0, 0, 10, 8], [20, 0, 30, 6], [70, 0, 80, 10], [90, 0, 99, 10]  # IoUs of 0.8, 0.6, 0 and 0.
    said = json.dumps([{"bbox_2d": box, "label": "x"} for box in boxes])
    late = SimpleNamespace(global_step=5, max_steps=10)
    assert verifiers.detection(said, gold)["reward"] == pytest.approx(1 + 2 / 3 + (1 + 0.6) / 4)
    assert verifiers.detection(said, gold, late)["reward"] == pytest.approx(1 + 0 + 0.8 / 4)
    assert verifiers.detection(str(gold), gold) == {"reward": 2, "correct": 1, "recall": 1, "precision": 1}


def test_pc_grpo_weighs_a_jigsaw_by_its_distinct_orders():
    orders, right = jnp.array([[3, 3, 5, 0], [3, 3, 3, 3], [-1] * 4]), jnp.array([[0, 0, 0, 0], [0] * 4, [1, 0, 1, 0]])
    batch = jrl.Batch(None, None, None, None, jrl.Score.of(right), {"puzzle/order": jrl.Score.of(orders)})
    found = losses.medium_difficulty(answers="puzzle/order")({}, batch)
    np.testing.assert_allclose(found.ravel(), [7.2 * 2 / 9, 0, 1.8], rtol=1e-6)


def test_papo_moves_away_from_the_policy_on_a_black_image(seeing_folders):
    policy, params = tiny.load(seeing_folders["idefics3"])
    shown, black = (
        jrl.data.encode(policy.tokenizer, [{"question": "What?", "image": image}])
        for image in (tiny.noise(8, 8), np.zeros((8, 8, 3), np.uint8))
    )
    batch = jrl.Batch(shown, jnp.array([[[5, 6, 7], [8, 9, 4]]]), jnp.array([[3, 3]]), jnp.ones((1, 2, 3), bool))
    own, masked = (
        jax.jit(tiny.dense_logprobs, static_argnums=0)(policy, params, replace(batch, prompts=x))
        for x in (shown, black)
    )
    batch = replace(batch, key=jax.random.key(0), advantages=jnp.zeros((1, 2, 3)), old_logprobs=own)
    loss = recipes.papo(0.5, share=1.0, entropy_coef=0.1, kl_coef=0).objective
    (read,) = loss.transforms
    value, _ = loss({"logprobs": own}, jax.jit(lambda x: read(x, ModelProbe(Learner(policy), params, {})))(batch))
    divergence = jnp.mean(jnp.exp(masked - own) - (masked - own) - 1)
    assert divergence > 0.01
    np.testing.assert_allclose(value, -0.5 * divergence - 0.1 * own.mean(), rtol=1e-4)


def test_zoom_crops_the_full_image_and_frames_finds_the_number():
    (example,), tools = envs.fine_print(1), recipes.mgpo().episodes.environment
    tools.reset(example)
    feedback = tools.step({"content": "<zoom>250, 500, 500, 1000</zoom>"})
    assert feedback.observation == f"\n<result>{MARK}</result>\n"
    np.testing.assert_array_equal(feedback.images[0].open(), pixels(example)[224:, 112:224])
    assert "left < right" in tools.step({"content": "<zoom>9, 9, 1, 1</zoom>"}).observation

    (example,), tools = envs.flashed_number(1), envs.Tools([envs.tools.frames(3)], form="hermes")
    tools.reset(example)
    frame = example.columns["puzzle"][1]
    call = {"name": "frames", "arguments": {"span": f"{frame} to {frame}"}}
    (message,) = tools.step({"content": f"<tool_call>{json.dumps(call)}</tool_call>"}).observation
    assert message["content"] == f"Frame {frame}:{MARK}\n"
    assert len(message["images"][0].open().getcolors()) > 1

    (tools := recipes.framethinker(frames=3).episodes.environment).reset(example)
    assert len(tools.step({"content": "<frames>0 to 7</frames>"}).images) == 3
