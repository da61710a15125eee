"""Tables of text, numbers and media."""

import html
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec

from mlx_report.runs.media.audio import Audio
from mlx_report.runs.media.base import Media, MediaFiles, Text
from mlx_report.runs.media.images import Image, Video, is_image_object, render_thumbnail
from mlx_report.runs.media.sdk_objects import wrap_sdk_object
from mlx_report.utils.config import to_json_number
from mlx_report.utils.formatting import escape_surrogates, format_number
from mlx_report.utils.limits import MAX_CELLS, MAX_DEPTH
from mlx_report.utils.messages import warn_caller

PlainCell = str | float | bool | None
MediaCell = Image | Video | Audio
Cell = PlainCell | MediaCell
_ColumnsAndRows = tuple[list[Any], list[Any]]

_MEDIA_CELLS: dict[str, type[MediaCell]] = {"image": Image, "video": Video, "audio": Audio}
_MAX_INLINE_BYTES = 2**16  # of a video or a sound in a cell of the page
_MAX_ROWS_SHOWN = 50
_MAX_CHARACTERS_SHOWN = 300


class Table(Media):
    """A table, from rows, dicts, a dict of columns, a 2-D array or a DataFrame.

    A cell of `rows` is text, a number, a bool, None, or an `Image`, `Video` or `Audio`. In a
    `heat_map`, numbers are shaded.
    """

    kind = "table"

    def __init__(
        self, data: Any, columns: Iterable[Any] | None = None, *, heat_map: bool = False
    ) -> None:
        names, rows = _extract_columns_and_rows(data, None if columns is None else list(columns))
        if len(rows) * len(names) > MAX_CELLS:
            raise ValueError(f"a table may have at most {MAX_CELLS:,} cells")
        for row in rows:
            if len(row) != len(names):
                raise ValueError(f"a row has {len(row)} cells, and there are {len(names)} columns")
        self.columns = _make_unique(names)
        self.rows = [[_to_cell(value) for value in row] for row in rows]
        self.heat_map = heat_map
        self._media_files: dict[tuple[int, int], str] = {}  # by row and column, once it is stored

    @classmethod
    def confusion_matrix(cls, actual: Any, predicted: Any, labels: Sequence[Any] = ()) -> Self:
        """Count the predictions in a heat map, with a row for each actual class.

        Args:
            labels: The names of the classes 0, 1 and so on, or the classes in the order to show.
        """
        pairs = list(zip(_to_flat_list(actual), _to_flat_list(predicted), strict=True))
        observed = {label for pair in pairs for label in pair}
        unlisted = observed - set(labels)
        if unlisted and observed <= set(range(len(labels))):  # The classes index the labels.
            classes = list(range(len(labels)))
            names = list(map(str, labels))
        else:
            classes = [*labels, *sorted(unlisted)]
            names = list(map(str, classes))
        if len(classes) ** 2 > MAX_CELLS:
            raise ValueError(f"{len(classes):,} classes need more than {MAX_CELLS:,} cells")
        counts = Counter(pairs)
        rows = [
            [name, *(counts[actual_class, predicted_class] for predicted_class in classes)]
            for name, actual_class in zip(names, classes, strict=True)
        ]
        return cls(rows, ["actual \\ predicted", *names], heat_map=True)

    def plain_rows(self) -> list[list[PlainCell]]:
        """Return the rows with each image, video or sound replaced by the name of its file."""
        return [
            [self._to_plain_cell(cell, row, column) for column, cell in enumerate(cells)]
            for row, cells in enumerate(self.rows)
        ]

    def _to_plain_cell(self, cell: Cell, row: int, column: int) -> PlainCell:
        if isinstance(cell, MediaCell):
            return self._media_files.get((row, column), cell.kind)
        return cell

    def as_json(self) -> bytes:
        """Return the plain rows in the form that pandas calls "split"."""
        return msgspec.json.encode({"columns": self.columns, "data": self.plain_rows()})

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        media_cells = []
        for row, cells in enumerate(self.rows):
            for column, cell in enumerate(cells):
                if isinstance(cell, MediaCell):
                    fields = cell.to_journal(files)
                    self._media_files[row, column] = fields["file"]
                    media_cells.append({"row": row, "column": column, "kind": cell.kind, **fields})
        description = {"file": files.add(self.as_json(), "json"), "heat_map": self.heat_map}
        if media_cells:
            description["media_file"] = files.add(msgspec.json.encode(media_cells), "json")
        return description

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        stored = msgspec.json.decode(files.read(fields["file"]))
        table = cls(stored["data"], stored["columns"], heat_map=bool(fields["heat_map"]))
        if "media_file" in fields:
            for cell in msgspec.json.decode(files.read(fields["media_file"])):
                row = cell["row"]
                column = cell["column"]
                if not (0 <= row < len(table.rows) and 0 <= column < len(table.columns)):
                    raise ValueError("it has media outside its rows and columns")
                table.rows[row][column] = _MEDIA_CELLS[cell["kind"]].from_journal(cell, files)
                table._media_files[row, column] = cell["file"]
        return table

    def _repr_html_(self) -> str:
        sizes = (abs(cell) for row in self.rows for cell in row if isinstance(cell, int | float))
        largest = max(sizes, default=0) if self.heat_map else 0
        head = "".join(f"<th>{html.escape(name)}</th>" for name in self.columns)
        body = "".join(
            f"<tr>{''.join(_render_cell(cell, largest) for cell in row)}</tr>"
            for row in self.rows[:_MAX_ROWS_SHOWN]
        )
        footer = ""
        if len(self.rows) > _MAX_ROWS_SHOWN:
            footer = f"<div>{_MAX_ROWS_SHOWN} of {len(self.rows):,} rows</div>"
        return f"<table><tr>{head}</tr>{body}</table>{footer}"


def is_data_frame(value: Any) -> bool:
    """Return whether a value is a pandas or polars DataFrame, without importing either."""
    return type(value).__name__ == "DataFrame" and hasattr(value, "columns")


def _extract_columns_and_rows(data: Any, columns: list[Any] | None) -> _ColumnsAndRows:
    """Convert anything that `Table` accepts to its column names and its rows."""
    if isinstance(data, str | bytes):
        raise TypeError("Table takes rows, not text")
    if is_data_frame(data):
        return _extract_from_data_frame(data, columns)
    if isinstance(data, Mapping):
        return _extract_from_mapping(data, columns)
    rows = _to_list(data)
    if not rows:
        return columns or [], []
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(name for row in rows for name in row)
        names = _select_columns(columns, list(keys))
        return names, [[row.get(name) for name in names] for row in rows]
    if not all(isinstance(row, list | tuple) or hasattr(row, "tolist") for row in rows):
        raise TypeError("each table row must be a list or a dict")
    rows = [_to_list(row) for row in rows]
    return columns or list(range(len(rows[0]))), rows


def _extract_from_data_frame(frame: Any, columns: list[Any] | None) -> _ColumnsAndRows:
    """Read a DataFrame. A pandas index becomes a column, unless it only counts the rows."""
    index = getattr(frame, "index", None)
    if index is None:  # polars
        rows = frame.iter_rows()
    else:
        if type(index).__name__ != "RangeIndex":
            frame = frame.reset_index()
        rows = frame.itertuples(index=False)
    return columns or list(frame.columns), list(map(list, rows))


def _extract_from_mapping(data: Mapping[Any, Any], columns: list[Any] | None) -> _ColumnsAndRows:
    """Read a dict of columns, or a single row if any value is a string or a scalar."""
    names = _select_columns(columns, list(data))
    values = [data[name] for name in names]
    if any(isinstance(value, str) or not hasattr(value, "__len__") for value in values):
        return names, [values]
    if len(set(map(len, values))) > 1:
        raise ValueError("all table columns must have the same length")
    return names, list(zip(*map(_to_list, values), strict=True))


def _select_columns(requested: list[Any] | None, available: list[Any]) -> list[Any]:
    """Return the requested columns, or all if none are. Raise ValueError if one is missing."""
    for name in requested or ():
        if name not in available:
            raise ValueError(f"the data has no column named {name!r}")
    return requested or available


def _make_unique(names: list[Any]) -> list[str]:
    """Add apostrophes to repeated column names, since trackers know a column by its name."""
    unique: list[str] = []
    for name in names:
        text = escape_surrogates(str(name))
        while text in unique:
            text += "'"
        unique.append(text)
    return unique


def _to_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _to_flat_list(values: Any) -> list[Any]:
    return _to_list(values.reshape(-1) if hasattr(values, "reshape") else values)


def _to_cell(value: Any) -> Cell:
    """Convert a value to one that a cell can hold: media, a JSON scalar or text."""
    sdk_object = None if isinstance(value, str | int | float) else wrap_sdk_object(value)
    if sdk_object is not None:
        value = sdk_object.copy
    if isinstance(value, MediaCell):
        return value
    if isinstance(value, Text):
        return value.text
    if is_image_object(value) or _is_list_of_images(value):
        return Image(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return to_json_number(value)
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if not _has_text_form(value):
        name = type(value).__name__
        warn_caller(
            f"a table cell cannot hold a value of type {name}, so only the type's name is stored"
        )
        return f"<{name}>"
    return escape_surrogates(str(value))


def _is_list_of_images(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Image) or is_image_object(item) for item in value)


def _has_text_form(value: Any, depth: int = 0) -> bool:
    """Return whether `str(value)` gives its contents, and not an object's address."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return depth < MAX_DEPTH and all(_has_text_form(item, depth + 1) for item in value)
    if is_image_object(value):
        return False
    kind: Any = type(value)
    return kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__


def _render_cell(cell: Cell, largest: float) -> str:
    """Return a cell's HTML. A number is shaded by its share of `largest`, unless that is 0."""
    if isinstance(cell, MediaCell):
        return f"<td>{_render_media(cell)}</td>"
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        text = "" if cell is None else str(cell)
        if len(text) > _MAX_CHARACTERS_SHOWN:
            text = f"{text[:_MAX_CHARACTERS_SHOWN]}…"
        return f"<td>{html.escape(text)}</td>"
    shade = ""
    if largest:
        shade = f"; background: rgb(76 130 240 / {0.7 * abs(cell) / largest:.2f})"
    number = cell if isinstance(cell, int) else format_number(cell)
    return f'<td style="text-align: right{shade}">{number}</td>'


def _render_media(media: MediaCell) -> str:
    if isinstance(media, Image):
        return render_thumbnail(media)
    if len(media.data) > _MAX_INLINE_BYTES:
        return f"{media.kind}, in the run's folder"
    return media._repr_html_()
