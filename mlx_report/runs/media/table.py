"""Rows and columns."""

import html
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec

from mlx_report.runs.media.audio import Audio
from mlx_report.runs.media.base import Media, MediaFiles, Text
from mlx_report.runs.media.images import Image, Video, is_picture, thumbnail_html
from mlx_report.utils.config import to_json_number
from mlx_report.utils.formatting import escape_surrogates, format_number
from mlx_report.utils.limits import MAX_CELLS, MAX_DEPTH
from mlx_report.utils.messages import warn_caller

PlainCell = str | float | bool | None
MediaCell = Image | Video | Audio
Cell = PlainCell | MediaCell

_MEDIA_CELLS: dict[str, type[MediaCell]] = {"image": Image, "video": Video, "audio": Audio}
_MAX_INLINE_BYTES = 2**16  # of a video or a sound in a cell of the page
_ROWS_SHOWN = 50
_CHARACTERS_SHOWN = 300


class Table(Media):
    """From rows, dicts, a dict of columns, a 2-D array or a DataFrame.

    A cell of `rows` is text, a number, a bool, None, or an `Image`, `Video` or `Audio`. In a
    `heat_map`, numbers are shaded.
    """

    kind = "table"

    def __init__(
        self, data: Any, columns: Iterable[Any] | None = None, *, heat_map: bool = False
    ) -> None:
        names, rows = _names_and_rows(data, None if columns is None else list(columns))
        if len(rows) * len(names) > MAX_CELLS:
            raise ValueError(f"a table may have at most {MAX_CELLS:,} cells")
        if (odd := next((row for row in rows if len(row) != len(names)), None)) is not None:
            raise ValueError(f"a row has {len(odd)} cells, and there are {len(names)} columns")
        self.columns: list[str] = []
        for name in (escape_surrogates(str(name)) for name in names):
            while name in self.columns:  # Trackers know a column by its name.
                name += "'"
            self.columns.append(name)
        self.rows = [[_cell(value) for value in row] for row in rows]
        self.heat_map = heat_map
        self._media_files: dict[tuple[int, int], str] = {}  # by row and column, once it is stored

    @classmethod
    def confusion_matrix(cls, actual: Any, predicted: Any, labels: Sequence[Any] = ()) -> Self:
        """Counts, as a heat map with a row for each actual class. `labels` name classes 0, 1, …"""
        pairs = list(zip(_flat(actual), _flat(predicted), strict=True))
        seen = {each for pair in pairs for each in pair}
        is_numbered = not seen <= {*labels} and seen <= set(range(len(labels)))
        classes = list(range(len(labels))) if is_numbered else [*labels, *sorted(seen - {*labels})]
        if len(classes) ** 2 > MAX_CELLS:
            raise ValueError(f"{len(classes):,} classes need more than {MAX_CELLS:,} cells")
        names, counts = [str(each) for each in (labels if is_numbered else classes)], Counter(pairs)
        rows = [
            [name, *(counts[one, other] for other in classes)]
            for name, one in zip(names, classes, strict=True)
        ]
        return cls(rows, ["actual \\ predicted", *names], heat_map=True)

    def plain_rows(self) -> list[list[PlainCell]]:
        """Return the rows with each image, video or sound replaced by the name of its file."""
        return [
            [self._plain_cell(cell, row, column) for column, cell in enumerate(cells)]
            for row, cells in enumerate(self.rows)
        ]

    def _plain_cell(self, cell: Cell, row: int, column: int) -> PlainCell:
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
                row, column = cell["row"], cell["column"]
                if not (0 <= row < len(table.rows) and 0 <= column < len(table.columns)):
                    raise ValueError("it has media outside its rows and columns")
                table.rows[row][column] = _MEDIA_CELLS[cell["kind"]].from_journal(cell, files)
                table._media_files[row, column] = cell["file"]
        return table

    def _repr_html_(self) -> str:
        sizes = (abs(cell) for row in self.rows for cell in row if isinstance(cell, int | float))
        most = max(sizes, default=0) if self.heat_map else 0
        head = "".join(f"<th>{html.escape(name)}</th>" for name in self.columns)
        body = "".join(
            f"<tr>{''.join(_cell_html(cell, most) for cell in row)}</tr>"
            for row in self.rows[:_ROWS_SHOWN]
        )
        count = len(self.rows)
        more = f"<div>{_ROWS_SHOWN} of {count:,} rows</div>" if count > _ROWS_SHOWN else ""
        return f"<table><tr>{head}</tr>{body}</table>{more}"


def is_data_frame(value: Any) -> bool:
    """Of pandas or polars."""
    return type(value).__name__ == "DataFrame" and hasattr(value, "columns")


def _names_and_rows(data: Any, columns: list[Any] | None) -> tuple[list[Any], list[Any]]:
    if isinstance(data, str | bytes):
        raise TypeError("Table takes rows, not text")
    if is_data_frame(data):
        index = getattr(data, "index", None)
        has_labels = index is not None and type(index).__name__ != "RangeIndex"
        data = data.reset_index() if has_labels else data
        rows = data.itertuples(index=False) if index is not None else data.iter_rows()
        return columns or list(data.columns), list(map(list, rows))
    if isinstance(data, Mapping):
        names = _chosen(columns, list(data))
        if any(isinstance(data[name], str) or not hasattr(data[name], "__len__") for name in names):
            return names, [[data[name] for name in names]]  # one row
        if len({len(data[name]) for name in names}) > 1:
            raise ValueError("a table's columns must all be of one length")
        return names, list(zip(*(_listed(data[name]) for name in names), strict=True))
    rows = _listed(data)
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = _chosen(columns, list(dict.fromkeys(name for row in rows for name in row)))
        return names, [[row.get(name) for name in names] for row in rows]
    if not all(isinstance(row, list | tuple) or hasattr(row, "tolist") for row in rows):
        raise TypeError("each of a table's rows is a list or a dict")
    rows = [_listed(row) for row in rows]
    return columns or list(range(len(rows[0]) if rows else 0)), rows


def _chosen(columns: list[Any] | None, present: list[Any]) -> list[Any]:
    if missing := [name for name in columns or () if name not in present]:
        raise ValueError(f"the data have no column named {missing[0]!r}")
    return columns or present


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _flat(values: Any) -> list[Any]:
    return _listed(values.reshape(-1) if hasattr(values, "reshape") else values)


def _cell(value: Any) -> Cell:
    if isinstance(value, MediaCell):
        return value
    if isinstance(value, Text):
        return value.text
    if is_picture(value) or _is_list_of_pictures(value):
        return Image(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float):
        return to_json_number(value)
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if not _has_text_form(value):
        name = type(value).__name__
        warn_caller(f"a table's cell cannot hold this {name}, so it has only the name of the type")
        return f"<{name}>"
    return escape_surrogates(str(value))


def _is_list_of_pictures(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Image) or is_picture(item) for item in value)


def _has_text_form(value: Any, depth: int = 0) -> bool:
    """Return whether `str(value)` gives its contents, and not an object's address."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return depth < MAX_DEPTH and all(_has_text_form(item, depth + 1) for item in value)
    if is_picture(value):
        return False
    kind: Any = type(value)
    return kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__


def _cell_html(cell: Cell, most: float) -> str:
    """A number is shaded by its share of `most`, unless that is 0."""
    if isinstance(cell, MediaCell):
        return f"<td>{_media_html(cell)}</td>"
    if isinstance(cell, bool) or not isinstance(cell, int | float):
        text = "" if cell is None else str(cell)
        text = f"{text[:_CHARACTERS_SHOWN]}…" if len(text) > _CHARACTERS_SHOWN else text
        return f"<td>{html.escape(text)}</td>"
    shade = f"; background: rgb(76 130 240 / {0.7 * abs(cell) / most:.2f})" if most else ""
    shown = cell if isinstance(cell, int) else format_number(cell)
    return f'<td style="text-align: right{shade}">{shown}</td>'


def _media_html(media: MediaCell) -> str:
    if isinstance(media, Image):
        return thumbnail_html(media)
    if len(media.data) > _MAX_INLINE_BYTES:
        return f"{media.kind}, in the run's folder"
    return media._repr_html_()
