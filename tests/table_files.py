"""Tables in every format, and what reading them gives."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from etude.assembly.build import open_data
from etude.assembly.resolve import check_config
from etude.config.recipes import read_recipe
from etude.data.io.rows import logging_remarks
from etude.data.io.tables import read_table
from etude.data.text.tokenizer import NoTokenizer

from support import Messages, write

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


class Everything(Messages):
    level = logging.INFO


def grid(rows):
    return [list(rows[0]), *([row[name] for name in rows[0]] for row in rows)]


def as_csv(cells, delimiter=",", end="\n", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end, **options).writerows(cells)
    return file.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def as_workbook(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_xml(workbook, old, new):
    """As another program would have written its first sheet."""
    file, sheet = io.BytesIO(), "xl/worksheets/sheet1.xml"
    with (
        zipfile.ZipFile(io.BytesIO(workbook)) as given,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as made,
    ):
        assert old in given.read(sheet)
        for name in given.namelist():
            made.writestr(name, given.read(name).replace(old, new) if name == sheet else given.read(name))
    return file.getvalue()


def with_shared_text(text):
    """A workbook whose one cell under `text` is in the table of shared strings, where Excel keeps texts."""
    cell = b'<c r="A2" t="n"><v>0</v>'
    workbook = with_xml(as_workbook(Rows=[["text"], [0]]), cell, cell.replace(b'"n"', b'"s"'))
    strings = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{text}</t></si></sst>'
    part = f'<Override PartName="/xl/texts.xml" ContentType="{SHARED_STRINGS}"/><Override'.encode()
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as given, zipfile.ZipFile(file, "w") as made:
        for name in given.namelist():
            made.writestr(name, given.read(name).replace(b"<Override", part, 1))
        made.writestr("xl/texts.xml", strings)
    return file.getvalue()


def read(name, content):
    """The rows' fields, and the warnings."""
    with Messages() as messages, logging_remarks():
        rows = [row.fields for row in read_table(write(name, content))]
    return rows, messages.warnings


def records(recipe, train, **settings):
    """Each split's rows, as that recipe would train on them."""
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    given = {"data.train": train, "data.valid": 0, "model.pretrained": "unread"} | settings
    files = open_data(check_config(read_recipe(recipe, given).config()))
    splits = files.tokenize(NoTokenizer()).splits
    return {split: [own for part in parts.values() for own in part] for split, parts in splits.items()}
