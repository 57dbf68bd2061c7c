"""CSV as people save it: each file gives the clean result, or an error that names the cause."""

import csv
import io
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modalbridge as mb
from tests.plugins.readers.reading import open_logs, read_pairs

START = datetime(2026, 1, 31, 23, 59, 58, tzinfo=UTC)
DATE_FORMATS = [
    lambda date: date.isoformat(),
    lambda date: date.astimezone(timezone(timedelta(hours=-5))).isoformat(" "),
    lambda date: date.strftime("%d.%m.%Y %H:%M:%S,%f"),
    lambda date: date.strftime("%d/%m/%y %H:%M:%S.%f"),
    lambda date: date.strftime("%m/%d/%Y %I:%M:%S.%f %p"),
    lambda date: date.strftime("%Y/%m/%d %H:%M:%S.%f UTC"),
    lambda date: (date + timedelta(hours=2)).strftime("%d %b %Y %H:%M:%S.%f UTC+2"),
]


def read_csv(content, sensor="log", **reader):
    """Return the sensor's rows, and its times in seconds or None."""
    Path("log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    logs = open_logs("log.csv", [sensor], {"type": "files", **reader})
    stream = logs.recordings[0].arrays[sensor].stream
    times = stream.timestamps
    if times is not None and times.dtype.kind == "m":
        times = times / np.timedelta64(1, "s")
    return stream.open(None)(np.arange(stream.shape[0])), None if times is None else times.tolist()


@settings(max_examples=120)
@given(
    values=st.lists(st.tuples(*[st.integers(-(10**7), 10**7) | st.none()] * 2), max_size=4),
    delimiter=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    grouping=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([["time", "a", "b"], ["TIMESTAMP", "A", "B (°C)"], ["# t", " a", "b "]]),
    titles=st.sampled_from([[], [["Rover 2, run 7"], []], [["Rate", "4", ""], ["Date", "1.2.26"]]]),
    units=st.sampled_from([[], [["s", "m/s²", "°C"]], [["", "[g]", ""]]]),
    empty_rows=st.sampled_from([[], [[]], [["", "", ""]]]),
    missing=st.sampled_from(["", "NaN", "#N/A", "null"]),
    format_date=st.sampled_from([None, *DATE_FORMATS]),
)
def test_every_dialect_gives_the_same_values_and_times(values, decimal, grouping, **style):
    def format_number(value):
        if np.isnan(value):
            return style["missing"]
        text = f"{value:,.2f}" if grouping else f"{value:.2f}"
        return text.translate(str.maketrans(".,", ",.")) if decimal == "," else text

    expected = np.array([(50, -125), *values], float) / 100
    seconds, rows = np.arange(len(expected)) * 0.75, []
    for time, row in zip(seconds, expected, strict=True):
        date = style["format_date"] and style["format_date"](START + timedelta(seconds=time))
        rows += [[date or format_number(time), *map(format_number, row)], *style["empty_rows"]]
    dialect = {"delimiter": style["delimiter"], "quoting": style["quoting"]}
    writer = csv.writer(file := io.StringIO(), lineterminator=style["newline"], **dialect)
    writer.writerows([*style["titles"], style["header"], *style["units"], *rows])

    actual, times = read_csv(file.getvalue().encode(style["encoding"]))
    np.testing.assert_array_equal(actual, expected)
    offset = START.timestamp() if style["format_date"] else 0
    assert times == pytest.approx(seconds + offset, abs=1e-6, rel=0)


@pytest.mark.parametrize(
    ("content", "seconds"),
    [
        ("Time (ms),x\n0,1\n250,2", [0, 0.25]),
        ("time_us,x\n0,1\n250000,2", [0, 0.25]),
        ("time,x\nms,V\n0,1\n250,2", [0, 0.25]),
        ("timestamp,x\n1700000000000,1\n1700000000250,2", [1.7e9, 1.7e9 + 0.25]),
        ("time,x\n00:00.0,1\n00:00.5,2", [0, 0.5]),
        ("time,x\n23:59:59,1\n00:00:01,2", [86_399, 86_401]),
        ("Date,Time,x\n1970-01-01,23:59:59,1\n1970-01-02,00:00:01,2", [86_399, 86_401]),
        (",time,x,notes,\n0,0.0,1,,\n1,,7,,\n2,0.5,2,,", [0, 0.5]),
        ("sep=;\ntime;x;label\n0.0;1;up\n# pause\n0.5;2;down", [0, 0.5]),
        ("# t,x\n0.0e+00,1.0e+00\n5.0e-01,2.0e+00", [0, 0.5]),
        ("sensor_time_ms,x\n0,1\n250,2", [0, 0.25]),
        ("%time,field.header.stamp,x\n0.0,7,1\n0.5,8,2", [0, 0.5]),
        ("Zeitpunkt;x\n02.01.1970 00:00:00;1\n02.01.1970 00:00:01;2", [86_400, 86_401]),
        ("time,0\n0.0,1\n0.5,2", [0, 0.5]),
        ("No,x\n,1\n,2", None),
        ("x\n1,0\n2,0", None),
        ("Weights\n\nx\n1\n2", None),
    ],
)
def test_time_column_spellings(content, seconds):
    values, times = read_csv(content)
    assert (values.tolist(), times) == ([[1], [2]], seconds and pytest.approx(seconds, abs=1e-6))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;5", "line 2, column 'a': '1,234' .* Set reader.decimal"),
        ("a;b\n1.234;5", "'1.234' .* Set reader.decimal"),
        ("a;b\n0,5;1\n0.5;2", "line 3.* lacks the decimal separator ','"),
        ("time,a\n01/02/2026 10:00:00,1", "Set reader.day_first"),
        ("time,a\n2026-01-02 10:00:00 IST,1", "time zone IST"),
        ("time,a\n2026-01-02 10:00Z,1\n2026-01-02 10:01,1", "line 3.* UTC offset"),
        ("time,a\n12:30,1", "not a time such as"),
        ("time,a\n46000.5,1\n46000.50001,1", "serial date"),
        ("time (d),a\n1,1", "unknown unit 'd'"),
        ("time,a\n0.0,1\n0.1,2\nTotal,3", "line 4, column 'time': 'Total' is not a number"),
        ("a,b\n1,2\n3,error\n5,6", "line 3, column 'b': 'error' is not a number"),
        ("a,b\n1,2\n#DIV/0!,4\n5,6", "line 3, column 'a': '#DIV/0!' is not a number"),
        ("a,b\n1,5 m\n2,6 m", "'5 m' is not a number"),
        ("a,b\n1,2\n3,4\n5", "line 4 has 1 cells, but the header has 2"),
        ("a,b\n1,2\n1,2\n3,4,5", "line 4 has 3 cells"),
        ("a,A\n1,2", "several columns named 'a'"),
        ("1,2\n3,4", "no header row"),
        ("", "no header row"),
        ('a,b\n1,2\n3,"4', "cannot be read"),
        ("a,é\n1,2".encode("cp1252"), "Save it as CSV in UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
    ],
)
def test_ambiguous_or_invalid_file_is_an_error(content, message):
    with pytest.raises(mb.InputError, match=rf"log\.csv.*{message}"):
        read_csv(content)


def test_missing_first_row_and_durations_are_data():
    values, times = read_csv("exposure_time,b\nNaN,NaN\n3,1\n2,1\n3,1")
    np.testing.assert_array_equal(values, [[np.nan, np.nan], [3, 1], [2, 1], [3, 1]])
    assert times is None


def test_reader_keys_resolve_ambiguity():
    content = "time;a\n01/02/1970 00:00:00;1,234"
    values, times = read_csv(content, decimal=",", day_first=True)
    assert (values.tolist(), times) == ([[1.234]], [31 * 86_400])
    values, times = read_csv(content, decimal=".", day_first=False)
    assert (values.tolist(), times) == ([[1234]], [86_400])


def test_columns_are_sensors_actions_and_episode_markers():
    rows = ["0,0.0,1,2,5,1,9", "0,0.1,3,4,,0,9", "1,0.0,5,6,7,1,9", "1,0.1,7,8,8,1,9"]
    Path("log.csv").write_text(
        "\n".join(["Episode,Time,Accel X,Accel Y,Load,Action,Reward", *rows])
    )
    pairs, summary = read_pairs("log.csv", "log", "log.accel", "log.Load")
    assert pairs.features["log"][0].tolist() == [1, 2, 5]
    assert pairs.features["log.accel"].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert summary.masked == {"log": 1, "log.Load": 1, "log.accel": 0}
    assert pairs.starts.tolist() == [True, False, True, False]
    assert pairs.previous_actions.tolist() == [0, 1, 0, 1]


def test_columns_match_by_name_across_episodes():
    Path("run1.csv").write_text("a,b\n1,2")
    Path("run2.csv").write_text("B;A\n4;3")
    assert read_pairs(".", "table")[0].features["table"].tolist() == [[1, 2], [3, 4]]
    Path("run3.csv").write_text("a\n5")
    with pytest.raises(mb.InputError, match=r"run3\.csv lacks the column 'b'"):
        read_pairs(".", "table")
