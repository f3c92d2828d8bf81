"""Rows from Arrow, which Parquet files and Hugging Face's data sets are read as. Two of its habits are undone."""

from typing import Any

_PADDED = ("tools", "tool_calls", "arguments")


def rows_of(table: Any) -> list[dict[str, Any]]:
    """The rows of a record batch or a table. A float32 has the value that it prints as, so a gold of 0.1 stays 0.1."""
    import pyarrow

    def retyped(number: Any) -> Any:
        return pyarrow.schema([field.with_type(_with_float32_as(number, field.type)) for field in table.schema])

    if retyped(pyarrow.float64()) != retyped(pyarrow.float32()):
        table = table.cast(retyped(pyarrow.string())).cast(retyped(pyarrow.float64()))
    rows = table.to_pylist(maps_as_pydicts="lossy")
    has_calls = any(name in str(field) for field in table.schema for name in _PADDED)
    return [without_padding(row) for row in rows] if has_calls else rows


def without_padding(value: Any, is_within: bool = False) -> Any:
    """Arrow gives each dictionary of a column the keys of all, with nulls. Those in tools and calls are removed."""
    if isinstance(value, list):
        return [without_padding(item, is_within) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or not is_within}
    return {key: without_padding(item, is_within or key in _PADDED) for key, item in kept.items()}


def _with_float32_as(number: Any, kind: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_with_float32_as(number, field.type)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_with_float32_as(number, kind.value_type)))
    return number if pyarrow.types.is_float32(kind) else kind
