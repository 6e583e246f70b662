import csv
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from steadyloop.datasets import csv_table, read_series
from steadyloop.errors import DataError, UsageError

STEEL = Path(__file__).parents[3] / "shared" / "data" / "steel-load.csv"
TIMES = [datetime(2024, 1, 11) + timedelta(hours=6 * i) for i in range(12)]
VALUES = [1234.5, -7.25, 0.0, 12.0, 1234567.75, 3.5, 0.125, 88.0, -2000.5, 5.0, 6.5, 7.0]
GERMAN = str.maketrans(",.", ".,")


def table(when="%Y-%m-%d %H:%M", number=str, sep=",", header=("date", "load"), order=1):
    rows = [f"{time.strftime(when)}{sep}{number(value)}" for time, value in zip(TIMES, VALUES, strict=True)]
    return "\n".join([sep.join(header), *rows[::order]]) + "\n"


def rows(*times, header="date,load"):
    return "\n".join([header, *(f"{time},{i}" for i, time in enumerate(times))])


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        path = tmp_path / "series.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_series(path, **settings)

    return read


SPELLINGS = {
    "plain": table(),
    "bom and crlf": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": table().replace("\n", "\r"),
    "utf-16 and tabs": table(sep="\t").encode("utf-16"),
    "cp1252": ("Zähler Süd\n" + table()).encode("cp1252"),
    "decimal commas": table("%d.%m.%Y %H:%M", lambda v: f"{v:,}".translate(GERMAN), ";"),
    "quoted decimal commas": table(number=lambda v: f'"{v}"'.translate(GERMAN)),
    "thousands": table(number=lambda v: f'"{v:,}"'),
    "spaced thousands": table(number=lambda v: f"{v:,}".replace(",", "\u202f").replace(".", ","), sep=";"),
    "swiss thousands": table(number=lambda v: f"{v:,}".replace(",", "'"), sep="|"),
    "accounting": table(number=lambda v: f"(${-v})" if v < 0 else f"${v}"),
    "unit": table(number=lambda v: f"{v} kWh".replace("-", "\u2212")),
    "exponents": table(number=lambda v: f"{v:.9E}"),
    "blank rows": "\n" + table().replace("\n", "\n\n,\n"),
    "titles": "Load report, January 2024\nExported,2024-02-01\n\n" + table(),
    "a date as title": "January 2024\n" + table(),
    "metadata": "latitude,longitude,height\n52.5,13.4,38\n\n" + table(),
    "sep line": "sep=;\n" + table(sep=";"),
    "comments": "# from meter 7\n" + table().replace("\n", "\n# checked\n", 3),
    "footer": table() + "Total,1233917.125\nSource: the meter\n",
    "joined files": table().replace("2024-01-13 00", "date,load\n2024-01-13 00"),
    "no header": table().split("\n", 1)[1],
    "padded header": table(sep=" , ", header=(" DATE", "Load ")),
    "pandas header": table(header=("", "0")),
    "trailing separators": table().replace("\n", ",,\n"),
    "row numbers": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(table().splitlines())),
    "newest first": table(order=-1),
    "date and time": table("%d/%m/%Y,%H:%M:%S", header=("Date", "Time", "load")),
    "calendar columns": table("%Y,%m,%d,%H", header=("year", "month", "day", "hour", "load")),
    "iso utc": table("%Y-%m-%dT%H:%M:%S.000Z"),
    "offset": table("%Y-%m-%d %H:%M:%S-05:00"),
    "zone name": table("%Y/%m/%d %H:%M JST"),
    "american": table("%m/%d/%y %I:%M %p"),
    "month names": table('"%A, %B %dth, %Y at %I%p"'),
    "short month names": table("%d-%b-%y %H.%M"),
    "http": table('"%a, %d %b %Y %H:%M:%S GMT"'),
    "ctime": table("%a %b %d %H:%M:%S %Y"),
    "hours only": table("%Y-%m-%d %H"),
    "compact": table("%Y%m%d%H%M"),
    "compact iso": table("%Y%m%dT%H%M%SZ"),
    "bare midnights": table().replace(" 00:00", ""),
    "mixed spellings": table().replace("2024-01-12", "12 Jan 2024"),
    "day numbers": "Date,load\n" + "".join(f"{45302 + i / 4},{v}\n" for i, v in enumerate(VALUES)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_series_reads_the_same_however_it_is_spelled(read, name):
    series = read(SPELLINGS[name])
    assert series.times.dtype == "datetime64[ns]"
    assert series.times.astype("datetime64[us]").tolist() == TIMES
    assert (series.values.tolist(), series.step, series.gaps) == (VALUES, np.timedelta64(6, "h"), ())
    assert series.name.lower() == {"no header": "column 2", "pandas header": "0"}.get(name, "load")


@pytest.mark.skipif(not STEEL.exists(), reason="needs ../shared/data/steel-load.csv")
def test_the_steel_plant_reads_as_a_whole_year_with_no_setting():
    series = read_series(STEEL)
    with STEEL.open(encoding="utf-8-sig") as file:
        assert series.values.tolist() == [float(row["Usage_kWh"]) for row in csv.DictReader(file)]
    assert np.array_equal(series.times, np.datetime64("2018-01-01T00:15") + 15 * np.arange(35_040))
    assert (series.step, series.gaps, series.name) == (np.timedelta64(15, "m"), (), "Usage_kWh")
    assert re.fullmatch("365 .*line 97.*24:00.", *series.notes)


@pytest.mark.parametrize("midnight", ["00:00", "24:00"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_midnight_that_closes_its_day_is_the_start_of_the_next(read, midnight, order):
    times = [f"2024-01-{day} {clock}" for day in (10, 11, 12) for clock in ("08:00", "16:00", midnight)][2:]
    series = read(rows(*times[::order]))
    assert np.array_equal(series.times, np.datetime64("2024-01-11T00") + 8 * np.arange(7))
    assert series.values.tolist() == list(range(7))[::order]


def test_midnights_close_their_days_also_when_the_days_are_out_of_order(read):
    times = [f"2024-01-{day} {hour % 24:02}:00" for day in (12, 10, 11) for hour in range(1, 25)]
    series = read(rows(*times))
    assert series.times[0] == np.datetime64("2024-01-10T01")
    assert series.values.tolist() == [*range(24, 72), *range(24)]


def test_midnights_close_their_days_also_in_a_spreadsheets_day_numbers(read):
    series = read(rows(*(day + part for day in (45302, 45303) for part in (0.25, 0.5, 0.75, 0))))
    assert np.array_equal(series.times, np.datetime64("2024-01-11T06") + 6 * np.arange(8))
    assert series.values.tolist() == list(range(8))


@pytest.mark.parametrize("when", ["%d %B %Y", "%B %d %Y", "%d-%b-%y", "%d/%m/%y", "%m/%d/%y"])
def test_every_month_is_read_by_its_name_or_with_a_short_year(read, when):
    days = [datetime(year, month, 15) for year in (2018, 2019, 2020) for month in range(1, 13)]
    assert read(rows(*(day.strftime(when) for day in days))).times.astype("datetime64[us]").tolist() == days


def test_day_first_settles_that_a_short_year_comes_last(read):
    series = read(rows("24-01-13", "24-01-14"), day_first=True)
    assert series.times.astype("datetime64[us]").tolist() == [datetime(2013, 1, 24), datetime(2014, 1, 24)]


def test_shuffled_rows_are_sorted_and_their_midnights_left_alone(read):
    header, *lines = table().splitlines()
    for seed in range(20):
        series = read("\n".join([header, *np.random.default_rng(seed).permutation(lines)]))
        assert series.values.tolist() == VALUES
        assert "out of order" in series.notes[0]


@pytest.mark.parametrize(("winter", "summer"), [("+01:00", "+02:00"), (" CET", " CEST")])
def test_summer_time_makes_neither_a_gap_nor_a_repeat(read, winter, summer):
    clocks = [f"01:00{summer}", f"02:00{summer}", f"02:00{winter}", f"03:00{winter}"]
    hourly = read(rows(*(f"2023-10-29 {clock}" for clock in clocks)))
    assert np.array_equal(hourly.times, np.datetime64("2023-10-29T01") + np.arange(4))
    daily = read(rows(f"2023-10-28 00:00{summer}", f"2023-10-29 00:00{summer}", f"2023-10-30 00:00{winter}"))
    assert np.array_equal(daily.times, np.datetime64("2023-10-28") + np.arange(3))


def test_missing_rows_and_empty_cells_are_reported_as_gaps(read):
    series = read("date,load\n2024-01-01,\n2024-01-02,2\n2024-01-03,3\n2024-01-05,N/A\n2024-01-06,6\n2024-01-07,7")
    np.testing.assert_array_equal(series.values, [np.nan, 2, 3, np.nan, np.nan, 6, 7])
    assert series.gaps == ((np.datetime64("2024-01-01"), 1), (np.datetime64("2024-01-04"), 2))
    assert series.notes == ("3 of 7 readings are missing, in 2 gap(s): 2 from 2024-01-04, 1 from 2024-01-01.",)


@pytest.mark.parametrize(
    ("times", "months", "expected"),
    [
        (["2023-12", "2024-01", "2024-03"], 1, ["2023-12-01", "2024-01-01", "2024-02-01", "2024-03-01"]),
        (["2023-12-31", "2024-01-31", "2024-03-31"], 1, ["2023-12-31", "2024-01-31", "2024-02-29", "2024-03-31"]),
        (["Dec-23", "Jan-24"], 1, ["2023-12-01", "2024-01-01"]),
        (["202312", "202401"], 1, ["2023-12-01", "2024-01-01"]),
        (["2023Q4", "2024Q1"], 3, ["2023-10-01", "2024-01-01"]),
        (["1700-07-01", "2100-07-01"], 4800, ["1700-07-01", "2100-07-01"]),
    ],
)
def test_months_quarters_and_years_are_regular_steps(read, times, months, expected):
    series = read(rows(*times))
    assert series.step == np.timedelta64(months, "M")
    assert np.array_equal(series.times, np.array(expected, "datetime64[ns]"))


def test_plain_numbers_make_a_numeric_grid(read):
    series = read(rows(0.1, 0.2, 0.3, 0.5, 0.6, header="t (s),y"))
    assert series.step == 0.1
    np.testing.assert_allclose(series.times, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    assert series.gaps == ((pytest.approx(0.4), 1),)
    assert read("day,sales\n1,200101\n2,200203").values.tolist() == [200101, 200203]
    frames = read(rows(*(f"{i / 30:.4f}" for i in range(900)), header="x,y"))
    assert (frames.step, frames.values.tolist()) == (pytest.approx(1 / 30, rel=1e-3), list(range(900)))


def test_without_times_the_rows_are_the_steps(read):
    series = read('load\n1,5\n""\n2,25\n\n3\n4,5\n')
    np.testing.assert_array_equal(series.values, [1.5, np.nan, 2.25, 3, 4.5])
    assert (series.times.tolist(), series.step) == ([0, 1, 2, 3, 4], 1)
    assert "first line 5" in series.notes[1]
    assert read(rows("2024-01-01", "2024-01-01", "soon", "2024-01-09"), time="none").values.tolist() == [0, 1, 2, 3]


def test_a_wavering_clock_is_moved_onto_the_grid_with_a_note(read):
    late = np.random.default_rng(0).integers(-20, 20, 300)
    series = read(rows(*(np.datetime64("2024-01-01T12:00:00") + 900 * np.arange(300) + late)))
    assert (series.step, series.values.tolist()) == (np.timedelta64(15, "m"), list(range(300)))
    assert "moved onto the grid of 15 minutes" in series.notes[0]


def test_whatever_is_left_out_is_noted(read):
    series = read("date,load\n,kWh\n2024-01-01,1\n2024-01-01,1\n2024-01-02,2\n2024-01-03,2\n2024-01-04,2\nTotal,8\n")
    assert (series.name, series.values.tolist()) == ("load", [1, 2, 2, 2])
    assert [re.search(r"line \d", note)[0] for note in series.notes] == ["line 2", "line 8", "line 4"]


def test_the_settings_settle_what_the_file_cannot(read):
    dates = rows("01/02/2024", "01/03/2024")
    assert read(dates, day_first=True).times[0] == np.datetime64("2024-02-01")
    assert read(dates, day_first=False).times[0] == np.datetime64("2024-01-02")
    numbers = "t;y\n1;1.234\n2;15"
    assert [read(numbers, decimal=mark).values[0] for mark in ".,"] == [1.234, 1234]
    wide = "start,end,Net Load,price\n2024-01-01,2024-01-02,1,5\n2024-01-02,2024-01-03,2,6"
    series = read(wide, time="END", value="net_load")
    assert (series.times[0], series.values.tolist()) == (np.datetime64("2024-01-02"), [1, 2])
    assert read(wide, time="1", value="4").values.tolist() == [5, 6]
    shifts = "day,from,to,y\n2024-01-01,08:00,09:00,1\n2024-01-01,09:00,10:00,2"
    assert read(shifts, time="day+to").times[0] == np.datetime64("2024-01-01T09")
    with pytest.raises(UsageError, match="--decimal"):
        read(numbers, decimal="comma")


def test_the_rest_of_the_file_can_settle_the_decimal_mark(read):
    assert read("t;y;z\n1;1.234;0,5\n2;15;1", value="y").values.tolist() == [1234, 15]
    series = read("t,y\n1,1.234\n2,1.500")
    assert series.values.tolist() == [1.234, 1.5]
    assert "--decimal" in series.notes[0]


DAYS = [f"2024-01-{day}" for day in range(10, 20)]
REFUSALS = [
    (
        rows("01/01/2024", "02/01/2024"),
        {},
        "ambiguous: '02/01/2024' on line 3 may be 2024-01-02 or 2024-02.*--day-first",
    ),
    (rows("13/01/2024", "01/14/2024"), {}, "line 2 has the day first, but .* line 3 has the month first"),
    (rows("12/01/2024", "13/01/2024"), {"day_first": False}, "'13/01/2024' on line 3 .*--day-first"),
    (rows("24-01-13", "24-01-14"), {}, "'24-01-13' on line 2 may be 2024-01-13 or 2013-01-24.*--day-first true"),
    (table(sep=" "), {}, "no column of readings.*commas, semicolons or tabs"),
    (rows("31/12/68", "01/01/69"), {}, "four-digit years"),
    ("t;y\n1;15\n2;1.234", {}, "'1.234' on line 3 may be 1.234 or 1234.*--decimal"),
    ('t,y\n1,15\n2,"1,234"', {}, "'1,234' on line 3 may be 1234 or 1.234"),
    ("t;y\n1;1,5\n2;2.5", {}, "'1,5' on line 2 .*'2.5' on line 3"),
    ("t;y\n1;1,5\n2;2", {"decimal": "."}, "'1,5' on line 2 .*--decimal"),
    ("t,y\n1,900\n2,1.2k\n3,5", {}, "differ in their unit"),
    ("t,y\n1,1\n2,1e999", {}, "line 3 is too large"),
    (table().replace("1234.5", "broken"), {}, "'broken' on line 2 is not a number"),
    (table().replace("-7.25", "-7,25"), {}, "Line 3 .* has 3 fields"),
    (table().replace("-7.25", '"-7.25'), {}, "line 3 .* quote"),
    ('t,y,remark\n1,5,\n2,6,\n3,7,"odd\n4,8,\n', {}, "line 4 .* quote"),
    (table(), {"value": "usage"}, "no column named 'usage'.*--value.*'date'.*'load'"),
    (table(), {"time": "when"}, "no column named 'when'.*--time"),
    ("t,y,y\n1,2,3\n2,3,4", {"value": "y"}, "2 columns named 'y'"),
    ("t,a,b\n1,2,3\n2,3,4", {}, r"several columns of numbers: 'a' \('2' on line 2\), 'b'.*--value"),
    ("a,b,y\n2024-01-01,2024-01-02,1\n2024-01-02,2024-01-03,2", {}, "may be the time: 'a'.*'b'.*--time"),
    ("a,b\n5,1\n3,2\n4,3", {}, "no column of times.*--time"),
    ("date\n2024-01-01\n2024-01-02", {}, "no column of readings.*--value"),
    (rows("soon", *DAYS), {}, "'soon' on line 2 is not a date"),
    (rows(*DAYS[:3], "", *DAYS[4:]), {}, "'' on line 5 is not a date"),
    (rows(*DAYS, "2024-02-30"), {}, "'2024-02-30' on line 12 is not a date"),
    (rows(*DAYS, "9999-12-31"), {}, "'9999-12-31' on line 12 is not a date"),
    (rows("2024-01-01 23:00", "2024-01-01 25:00"), {}, "line 3 is not a time of day"),
    (rows("2024-01-01 10:00Z", "2024-01-01 11:00"), {}, "time zone of .* line 3 is missing"),
    (rows(*DAYS, DAYS[3]), {}, "line 12 repeats the time of line 5 with another value"),
    (rows(*DAYS, "2024-01-13 09:00"), {}, "1 day apart, but 1 lie off that grid, first '2024-01-13 09:00' on line 12"),
    (rows(*DAYS, "2024-01-13 00:01"), {}, "off that grid, first '2024-01-13 00:01' on line 12"),
    (rows(*(f"2024-01-01 00:00:0{i}" for i in range(5)), "2204-01-01"), {}, "jump .* to '2204-01-01' on line 7"),
    (rows(1, 2, 3, 1e18, header="t,y"), {}, "jump .* on line 5"),
    (rows(DAYS[0]), {}, "fewer than two readings"),
    ("date,load\n", {}, "no column of dates or numbers"),
    ("", {}, "empty"),
    (b"PK\x03\x04\x00\x00", {}, "save its table as CSV"),
]


@pytest.mark.parametrize(("content", "settings", "message"), REFUSALS, ids=[message[:40] for *_, message in REFUSALS])
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_its_cause(read, content, settings, message):
    with pytest.raises(DataError, match=message):
        read(content, **settings)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"absent\.csv: No such file"):
        read_series(tmp_path / "absent.csv")
    monkeypatch.setattr(csv_table, "MOST_BYTES", 100)
    with pytest.raises(DataError, match="is larger than"):
        read(table())
