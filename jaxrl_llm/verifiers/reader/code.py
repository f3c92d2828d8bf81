"""The program in a response. A Markdown parser finds the fenced blocks."""

import ast
import functools
import itertools
import re
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrl_llm.verifiers.reader.reasoning import answer_part

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_SPELLINGS = {
    "python": "py python3 py3",
    "cpp": "c++ cc cxx",
    "javascript": "js node",
    "bash": "sh shell",
    "sql": "sqlite",
}
_LANGUAGES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_MOST_BLOCKS = 8
_NO_PROGRAMS = ("text", "txt", "plaintext", "output", "input", "console", "bash", "pycon")
# Models put a fence on the line of a sentence or of code, where Markdown has none.
_OPENS_AFTER_TEXT = re.compile(r"^([ \t]*(?:[-*]|\d+\.) +)?[^`\n]*[^`\s][ \t]*(?=```[\w+#-]*[ \t]*$)", re.MULTILINE)
_CLOSES_BEFORE_TEXT = re.compile(r"^([ \t]*```)(?= +\S+ +\S|[.,;<])", re.MULTILINE)


class _Block(NamedTuple):
    language: str
    code: str


def last_code(completion: str, language: str = "") -> str | None:
    """The program after the reasoning: the last block in `language`, or else one that names none.

    A block that only shows how to use an earlier one, or what it prints, is passed over.
    """
    blocks = _blocks(answer_part(completion))
    if language:
        named = [block.code for block in blocks if block.language == _LANGUAGES.get(language, language)]
    else:
        named = [block.code for block in blocks if block.language and block.language not in _NO_PROGRAMS]
    unnamed = [block.code for block in blocks if not block.language]
    candidates = named or unnamed or [block.code for block in blocks if not language]
    if not candidates:
        return None
    if language == "python":
        earlier = itertools.takewhile(lambda block: block.language != "python", blocks[-_MOST_BLOCKS:] if named else ())
        defining = [x.code for x in earlier if not x.language and (tree := parsed(x.code)) and names_defined(tree)]
        return _python_program([*defining, *candidates][-_MOST_BLOCKS:], is_named=bool(named))
    return candidates[-1] if named or language in ("", "sql") else max(reversed(candidates), key=len)


def parsed(source: object) -> ast.Module | None:
    """None unless it is Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source) if isinstance(source, str) else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def names_defined(tree: ast.Module) -> set[str]:
    """Its functions and classes."""
    return {x.name for x in tree.body if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}


def _blocks(text: str) -> list[_Block]:
    if "```" not in text and "~~~" not in text:
        return []
    text = text.replace("\r\n", "\n")
    text = _OPENS_AFTER_TEXT.sub(lambda line: f"{line[0]}\n{' ' * len(line[1] or '')}", text)
    text = re.sub(r"^([ \t]*)([-*]|\d+\.)\s*\n(?=```)", lambda x: f"\n{' ' * (len(x[1] + x[2]) + 1)}", text, flags=re.M)
    fences = (token for token in _parser().parse(_CLOSES_BEFORE_TEXT.sub("\\1\n", text)) if token.type == "fence")
    named = (("".join(fence.info.lower().split()[:1]), fence.content) for fence in fences)
    return [_Block(_LANGUAGES.get(name, name), code) for name, code in named if code.strip()]


@functools.cache
def _parser() -> "MarkdownIt":
    """It knows only fences, so no list, quotation or HTML round one can hide it."""
    from markdown_it import MarkdownIt

    def skip_line(state: Any, line: int, end: int, silent: bool) -> bool:
        state.line = line + 1
        return True

    parser = MarkdownIt("zero").enable("fence").disable("inline")
    parser.block.ruler.at("paragraph", skip_line)  # A paragraph would take in an indented fence that follows it.
    return parser


def _python_program(blocks: list[str], is_named: bool) -> str:
    """The last block that is neither a usage nor an output, after any earlier ones whose definitions it needs."""
    trees = [parsed(block) for block in blocks]
    for place in reversed(range(len(blocks))):
        tree = trees[place]
        if tree is None:
            if place == 0 or (is_named and not blocks[place].lstrip().startswith(">>>")):
                return blocks[place]
            continue
        used = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}
        missing = used - names_defined(tree)
        needed = [blocks[n] for n, x in enumerate(trees[:place]) if x and names_defined(x) & missing]
        acts = any(isinstance(x, ast.Call | ast.Assign) for x in ast.walk(tree))
        reads_input = "input" in used or "stdin" in blocks[place]
        if names_defined(tree) or place == 0 or (acts and (reads_input or not needed)):
            return "\n".join([*needed, blocks[place]])
    return blocks[0]
