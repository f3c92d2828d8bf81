"""A conversation with a user whom another model plays."""

import math

from jaxrl_llm import chat
from jaxrl_llm.chat.base import as_messages
from jaxrl_llm.chat.naming import Named
from jaxrl_llm.data import Example
from jaxrl_llm.data.messages import Messages
from jaxrl_llm.rewards.hosted import cell
from jaxrl_llm.rollout import Environment, Feedback
from jaxrl_llm.verifiers.reader import after_thinking

_END = "[END]"
_ROLE = "You play the user in this conversation with an assistant."
_REQUEST = f"Write only the user's next message. If the user has what they came for, or gives up, write {_END}"


class SimulatedUser(Environment):
    """An environment in which `model` plays the user. The row's prompt opens the conversation, and the model writes the
    later messages until it ends it.

    The user alone knows `persona` and the row's `column`, and sees neither the system message nor the policy's
    reasoning. If the model fails or says nothing, the episode is unscored.
    """

    measures = ("ended_by_user",)

    def __init__(
        self,
        model: Named = None,
        persona: str = "",
        column: str = "goal",
        max_tokens: int = 128,
        temperature: float = 0.0,
    ) -> None:
        self._model, self._persona, self._column = chat.resolve(model), persona, column
        self._max_tokens, self._temperature = max_tokens, temperature

    def reset(self, example: Example) -> str | Messages:
        self._model.check()
        goal = cell(example, self._column)
        self._brief = [f"{_ROLE} {self._persona}".strip(), *([] if goal is None else [chat.quoted("goal", str(goal))])]
        self._history = [message for message in as_messages(example.prompt) if message["role"] != "system"]
        return example.prompt

    def step(self, message: dict[str, str]) -> Feedback:
        self._history.append({"role": "assistant", "content": after_thinking(message["content"]).strip()})
        request = "\n\n".join([*self._brief, chat.quoted("conversation", self._history), _REQUEST])
        (reply,) = self._model.replies([request], self._max_tokens, self._temperature)
        if reply is None or not (text := after_thinking(reply.text).strip()):
            return Feedback(reward=math.nan, done=True)
        if _END in text:
            return Feedback(done=True, measures={"ended_by_user": 1})
        self._history.append({"role": "user", "content": text})
        return Feedback(f"\n{text}\n")
