"""From rows that name recordings to clips: recordings that are known by content, and found usable."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etude.addresses import in_three, is_address, public
from etude.data.cache import Cache
from etude.data.columns import Asked, unclear, usual_columns
from etude.data.decoding import Unusable
from etude.data.downloads import address_beside, as_addresses, each_of, local_if_there
from etude.data.features import PRECOMPUTED, Features
from etude.data.rows import RECORDING, Row, brief, is_blank
from etude.data.sound import Extent, Sound, is_sound, measured
from etude.data.tables import read_table_or_lines
from etude.errors import DataError
from etude.files import shown, write_text
from etude.json_files import read_json, write_json
from etude.observer import Observer
from etude.privacy import quoted
from etude.threads import in_parallel

AUDIO = "audio"
_SAMPLED_ROWS = 20
_FAULTS_SHOWN = 20


class Clip(NamedTuple):
    sound: Sound
    digest: str  # of the recording, and for a segment also of where it lies
    extent: Extent

    @property
    def recording(self) -> str:
        """The digest of the whole recording."""
        return self.digest.partition(":")[0]

    def frames(self, features: Features) -> int:
        return self.extent.samples if self.extent.bands else features.frames_in(self.extent.resampled)

    def check_fit(self, features: Features) -> None:
        """A file of precomputed features stands in for the filter bank."""
        if not self.extent.bands and features.kind == PRECOMPUTED:
            raise DataError(f"{self.sound.name} is a recording, but the model reads precomputed features.")
        if self.extent.bands not in (0, features.bands):
            raise DataError(
                f"{self.sound.name} has shape [{self.extent.samples}, {self.extent.bands}], "
                f"but the model reads [frames, {features.bands}]."
            )


class Fault(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} is {self.reason}"


def audio_rows(path: Path, encoding: str | None = None, every_row: bool = False) -> Iterator[Row]:
    """Of a table or a list of paths. A recording is a row by itself, whose folder may be its label."""
    if is_sound(path):
        fields = {AUDIO: as_addresses(shown(path)), "folder": path.absolute().parent.name}
        return iter([Row(path, 1, fields, RECORDING)])
    rows = read_table_or_lines(path, encoding, every_row, AUDIO)
    return (row for row in rows if every_row or not all(map(is_blank, row.fields.values())))


def sounding_columns(rows: Sequence[Row]) -> list[str]:
    """Those that name files of audio, or hold them."""
    some = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    counts = Counter(name for row in some for name, value in row.fields.items() if _sounds(value))
    return [name for name, count in counts.items() if 2 * count > len(some)]


def audio_column(rows: Sequence[Row], asked: Asked) -> str:
    if len(found := usual_columns(rows, asked, [AUDIO]) or sounding_columns(rows)) != 1:
        raise unclear(rows[0], "the audio", asked.key.replace("text", "audio"))
    return found[0]


def sounds_in(rows: Sequence[Row], column: str, key: str) -> list[Sound | Fault]:
    def sound(row: Row) -> Sound | Fault:
        return _sound(row, AUDIO if row.is_recording else column, key)

    some = (row for row in rows[:: max(1, len(rows) // _SAMPLED_ROWS)] if not row.is_recording)
    if any(address_beside(row.path, "") or is_address(row.value(column, key)) for row in some):
        return each_of(sound, rows, "Fetching recordings")
    return list(map(sound, rows))


def digests_of(sounds: Sequence[Sound | Fault], cache: Cache) -> list[str]:
    """Empty for a fault."""
    contents = [sound.content if isinstance(sound, Sound) else b"" for sound in sounds]
    of_files = iter(cache.digests([content for content in contents if isinstance(content, Path)]))
    return [
        next(of_files) if isinstance(content, Path) else hashlib.sha256(content).hexdigest() * bool(content)
        for content in contents
    ]


def clips_of(sounds: Sequence[Sound | Fault], cache: Cache, observer: Observer) -> list[Clip | Fault]:
    """Each is read through once, and what that showed is cached."""
    digests = digests_of(sounds, cache)

    def survey(folder: Path) -> None:
        distinct = dict(zip(contents, sounds, strict=True))  # many segments may share one recording
        found = {}
        for content, each in zip(distinct, in_parallel(_extent_or_reason, distinct.values()), strict=True):
            found[content] = each
            observer.working("Checking recordings", len(found), len(distinct))
        write_json(folder / "extents.json", {"extents": [found[content] for content in contents]})

    precomputed = [isinstance(sound, Sound) and sound.precomputed for sound in sounds]
    contents, key = list(zip(digests, precomputed, strict=True)), [digests, precomputed]
    extents = read_json(cache.entry("recordings", key, survey) / "extents.json", DataError)["extents"]
    return list(map(_clip, sounds, digests, extents))


def fault_report(found: Sequence[Clip | Fault], cache: Cache, others_usable: bool = False) -> str | None:
    """Names and counts the unusable ones. Raises if that is all of them, and there are no others."""
    if not (faults := [each for each in found if isinstance(each, Fault)]):
        return None
    kinds = Counter(fault.reason.partition(":")[0] for fault in faults)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    lines = list(map(str, faults))
    if len(lines) > _FAULTS_SHOWN:
        text = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace").decode()
        listing = cache.entry("unusable", text, lambda to: write_text(to / "files.txt", text)) / "files.txt"
        lines[_FAULTS_SHOWN:] = [f"All of them are in {listing}"]
    report = "\n  ".join([f"{len(faults):,} of {len(found):,} recordings cannot be used ({counts}):", *lines])
    if len(faults) == len(found) and not others_usable:
        raise DataError(report)
    return report


def without_sound(row: Row) -> Row:
    """To write beside an answer: a cell that holds a whole recording keeps only its name."""
    held = {name: value.get("path") for name, value in row.fields.items() if _holds_bytes(value)}
    return Row(row.path, row.number, row.fields | held, row.unit)


def _holds_bytes(value: Any) -> bool:
    """As the `datasets` library saves audio in Parquet."""
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def _sounds(value: Any) -> bool:
    value = value.get("path") if isinstance(value, dict) and not _holds_bytes(value) else value
    value = in_three(value)[1] if is_address(value) else value
    return _holds_bytes(value) or (isinstance(value, str) and is_sound(Path(value.strip())))


def _sound(row: Row, column: str, key: str) -> Sound | Fault:
    value = row.value(column, key)
    if _holds_bytes(value):
        return Sound(row.place, value["bytes"])
    value = value.get("path", value) if isinstance(value, dict) else value
    if is_blank(value):
        return Fault(row.place, "missing: the row names no file")
    if not isinstance(value, str):
        raise row.error(f"{column!r} should name a file of audio, not {brief(value)}")
    for path in [row.path] if row.is_recording else _places(row, value):
        try:
            with path.open("rb"):
                return Sound(shown(path), path)
        except PermissionError as error:
            return Fault(shown(path), f"unreadable: {error.strerror}")
        except (OSError, ValueError):
            continue
    name = public(value) if is_address(value) else value
    return Fault(quoted(name[:200]), "missing" + f": named in {row.place}" * (not row.is_recording))


def _places(row: Row, name: str) -> Iterator[Path]:
    """Beside the table, wherever that came from; then in the working directory."""
    spellings = dict.fromkeys([name, name.strip(), name.strip().replace("\\", "/")])
    yield from (row.path.parent / spelling for spelling in spellings)
    for spelling in spellings:
        address = spelling if is_address(spelling) else address_beside(row.path, spelling)
        if address and (copy := local_if_there(address, row.place)):
            yield copy
    yield from map(Path, spellings)


def _clip(sound: Sound | Fault, digest: str, extent: Any) -> Clip | Fault:
    if isinstance(sound, Fault):
        return sound
    return Fault(sound.name, extent) if isinstance(extent, str) else Clip(sound, digest, Extent(*extent))


def _extent_or_reason(sound: Sound | Fault) -> Extent | str | None:
    try:
        return measured(sound) if isinstance(sound, Sound) else None
    except Unusable as error:
        return str(error)
