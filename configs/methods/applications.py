"""Papers that apply existing parts to a field. Each config has the paper's stages and reward, on a generated task.

They follow the papers' abstracts. Sizes and weights are ours, and the papers' data is not included.
"""

from typing import Any

from jaxrl_llm.configs.methods import Method

FAMILY = "application"

_SEES = {"model.name": "HuggingFaceTB/SmolVLM-256M-Instruct", "model.image_size": 512}


def _after_sft(settings: dict[str, Any], **first: Any) -> dict[str, Any]:
    return {"recipe": "grpo", "stages": [{"recipe": "sft", "steps": 50, **first}, {}]} | settings


METHODS = dict(
    acereason=Method(
        "Mathematics under a growing token limit, and then programs.",
        "AceReason-Nemotron: Advancing Math and Code Reasoning through Reinforcement Learning",
        {
            "recipe": "grpo",
            "algorithm.reduce": "token_mean",
            "stages": [{"steps": 150}, {"steps": 150, "max_new_tokens": 512}, {"data.task": "programs"}],
        },
    ),
    alphamed=Method(
        "Multiple choice with no SFT, on questions that are neither always nor never solved.",
        "Beyond Distillation: Pushing the Limits of Medical LLM Reasoning with Minimalist Rule-Based RL",
        {"recipe": "difficulty_filter", "data.task": "arithmetic_choices", "reward": "multiple_choice"},
    ),
    cold_start=Method(
        "SFT on worked answers, and then GRPO on answer and format.",
        "Reasoning Like an Economist: Post-Training on Economic Problems Induces Strategic Generalization in LLMs",
        _after_sft({"reward": "auto + 0.1 * format"}),
    ),
    deepsport=Method(
        "SFT on looking at frames, and then a bonus for looking that only a right answer earns.",
        "DeepSport: A Multimodal Large Language Model for Comprehensive Sports Video Reasoning via Agentic "
        "Reinforcement Learning",
        _after_sft(
            _SEES
            | {"recipe": "framethinker", "data.task": "flashed_number", "max_new_tokens": 2048}
            | {"reward": "gated(auto, 0.1 * episode('calls/frames', most=1))", "eval_reward": "auto"},
            **{"algorithm.environment": "Tools([frames])"},
        ),
    ),
    erank=Method(
        "SFT on scores for single passages, and then a reward for how they rank together.",
        "ERank: Fusing Supervised Fine-Tuning and Reinforcement Learning for Effective and Efficient Text Reranking",
        _after_sft({"data.task": "relevance", "data.checker": "relevance", "data.bundle": 4}),
    ),
    grouprank=Method(
        "SFT, and then rewards for the ranking and the spread of a group's scores.",
        "GroupRank: A Groupwise Reranking Paradigm Driven by Reinforcement Learning",
        _after_sft({"data.task": "passage_scores", "data.checker": "passage_scores"}),
    ),
    metis_rise=Method(
        "GRPO first, and then SFT on the policy's own right responses and on an expert's where it has none.",
        "Metis-RISE: RL Incentivizes and SFT Enhances Multimodal Reasoning Model Learning",
        _SEES
        | {"recipe": "grpo", "data.task": "read_chart"}
        | {
            "stages": [
                {"steps": 400},
                {
                    "algorithm.loss": "likelihood",
                    "algorithm.filters": "any_of(right, from_data)",
                    "algorithm.responses": "sampled + demonstration",
                    "algorithm.transforms": "failures_demonstrated(4)",
                },
            ]
        },
    ),
    mt_r1_zero=Method(
        "No SFT; a reward for the form, and then for the translation's chrF.",
        "MT-R1-Zero: Advancing LLM-based Machine Translation via R1-Zero-like Reinforcement Learning",
        {"recipe": "grpo", "data.task": "translation", "data.checker": "translation"},
    ),
    reasonrank=Method(
        "SFT, and then a reward of three ranking metrics.",
        "ReasonRank: Empowering Passage Ranking with Strong Reasoning Ability",
        _after_sft({"data.task": "ranking", "data.checker": "ranking"}),
    ),
    think2sql=Method(
        "SFT, and then partial credit for a query's cells and rows.",
        "Think2SQL: Reinforce LLM Reasoning Capabilities for Text2SQL",
        _after_sft({"data.task": "shop", "reward": "sql(credit='think2sql')"}),
    ),
    wethink=Method(
        "Rules check some rows and a judge the others.",
        "WeThink: Toward General-purpose Vision-Language Reasoning via Reinforcement Learning",
        _SEES
        | {"recipe": "grpo", "data.task": "boxes_and_charts", "eval_reward": "auto"}
        | {"reward": "routed({boxes: boxes, '*': judge_reference(soft=true)}) + 0.1 * format"},
    ),
)
