"""Markdown tables."""


def table_row(cells: list[str]) -> str:
    def escaped(cell: str) -> str:
        pieces = cell.replace("|", r"\|").split("`")
        return "`".join(
            x if place % 2 else x.replace("<", "&lt;").replace("*", r"\*") for place, x in enumerate(pieces)
        )

    return f"| {' | '.join(map(escaped, cells))} |"
