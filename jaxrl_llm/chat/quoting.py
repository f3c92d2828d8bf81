"""Putting text that nobody vouches for into a prompt."""

import re
from collections.abc import Iterable
from typing import Any

from jaxrl_llm.chat.base import Chat, as_messages
from jaxrl_llm.data import Image
from jaxrl_llm.data.attachments import MARK, images_of, pieces

# Tags, and the control tokens of the common templates: <|im_end|>, </s>, <start_of_turn>, [INST]. The wide forms are
# there because some tokenizers normalise them.
_OPENS_TAG = re.compile(r"[<\uff1c\ufe64](?=\s*[/|\uff0f\uff5c]|\s*[^\W\d][^\s<>]{0,40}\s*[>\uff1e\ufe65])")
_OPENS_MARK = re.compile(r"[\[\uff3b](?=/?[A-Z][A-Z_]{2,40}[\]\uff3d])")


def escaped(text: str) -> str:
    """`text` with the opening of each tag and control token written as in HTML, so `</a>` is `&lt;/a>`."""
    return _OPENS_MARK.sub("&#91;", _OPENS_TAG.sub("&lt;", text.encode(errors="replace").decode()))


class Quotation(str):
    """A text with a mark for each of its images. `showing` makes a chat that has those."""

    images: tuple[Image, ...] = ()


def quoted(tag: str, content: Chat) -> Quotation:
    """A text or a conversation between tags that it cannot close, for putting untrusted text in a prompt."""

    def said(message: dict[str, Any]) -> str:
        return "".join(escaped(x.replace(MARK, "")) if isinstance(x, str) else MARK for x in pieces(message))

    messages = as_messages(content)
    turns = (f"<{x}>\n{said(y)}\n</{x}>" for y in messages for x in [re.sub(r"\W", "_", y["role"])])
    found = Quotation("\n".join([f"<{tag}>", *([said(messages[0])] if len(messages) == 1 else turns), f"</{tag}>"]))
    found.images = images_of(messages)
    return found


def showing(text: str, quotations: Iterable[str]) -> Chat:
    """A chat that says `text`, with the images of the `quotations` in it. The text must hold those in order."""
    images = [image for x in quotations if isinstance(x, Quotation) for image in x.images]
    return [{"role": "user", "content": text, "images": images}] if images else text
