"""Short rows, blank rows, ambiguous numbers and numeric headers: nothing is guessed."""

import json
import random

import pytest

from clickmill.config.recipe import Recipe, form_settings, reading_config
from clickmill.core.errors import UserError
from clickmill.data.readers.reader import open_any, open_log
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.export.description import describe_inputs
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import known_fingerprints
from tests.data.logs import line, read, rows_of, simple_hash, simple_number, simple_parser

pytestmark = pytest.mark.usefixtures("small_pieces")
NAMES = ["label", "price", "user", "item", "city"]
OWN = ['data.numbers=["price"]', 'data.categories=["user", "item", "city"]']


def shop(rows, without_city=0.0, seed=0):
    draw = random.Random(seed)
    return [
        [
            *(draw.choice("01"), f"{draw.uniform(1, 99):.2f}", f"u{draw.randrange(900)}"),
            str(draw.randrange(1000, 1050)),
            "" if draw.random() < without_city else draw.choice(["Lyon", "Köln", "New York"]),
        ]
        for _ in range(rows)
    ]


def expected(rows):
    return [[int(row[0]), simple_number(row[1]), *map(simple_hash, row[2:])] for row in rows]


def write(path, rows, separator="\t", strip=False):
    lines = (separator.join(row) for row in rows)
    path.write_text("".join(f"{each.rstrip(separator) if strip else each}\n" for each in lines))
    return path


def parse(path, *settings, training=True, config=None):
    """A file's good rows, and the lines of its bad ones."""
    config, rows, bad = config or load_recipe(None, (), settings).data, [], []
    with open_log(str(path), path.name, config, config.columns, training) as log:
        start = log.parser.layout.top + 1
        for piece, _ in log.pieces:
            parsed = log.parser.parse(piece)
            rows += rows_of(parsed.batch)
            bad += [start + reject.line for reject in parsed.rejects]
            start += parsed.lines
    return rows, bad


def sample(path, *settings):
    """A file's columns as `init` sees them."""
    with open_any(str(path), path.name, load_recipe(None, (), settings).data) as log:
        tables = [log.parser.fields(piece).table.to_pydict() for piece, _ in log.pieces]
    return {name: [cell for table in tables for cell in table[name]] for name in tables[0]}


def lose(rows, numbers, place):
    return [row[:place] + row[place + 1 :] if n in numbers else row for n, row in enumerate(rows)]


@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize(("rows", "lost"), [(8, 2), (300, 4), (300, 40), (300, 200)])
def test_rows_that_lost_a_field_do_not_make_a_file_look_stripped(tmp_path, place, rows, lost):
    numbers, whole = sorted(random.Random(0).sample(range(rows), lost)), shop(rows)
    path = write(tmp_path / "day", [NAMES, *lose(whole, numbers, place)])
    good = [row for n, row in enumerate(whole) if n not in numbers]
    assert parse(path, *OWN) == (expected(good), [n + 2 for n in numbers])


@pytest.mark.parametrize("share", [0.03, 0.4, 0.9])
@pytest.mark.parametrize("place", [1, 2, 3])
def test_in_a_stripped_file_only_the_rows_that_lost_a_field_are_bad(tmp_path, share, place):
    whole = shop(1500, share)
    numbers = [n for n, row in enumerate(whole) if row[-1]][::400]
    numbers.append(max(n for n, row in enumerate(whole) if row[-1]))
    path = write(tmp_path / "day", [NAMES, *lose(whole, numbers, place)], strip=True)
    good = [row for n, row in enumerate(whole) if n not in numbers]
    assert parse(path, *OWN) == (expected(good), [n + 2 for n in numbers])
    assert sample(path)["city"] == [row[-1] for row in good]


def test_short_rows_may_have_a_value_of_their_own(tmp_path):
    rows = [row if row[-1] else [*row[:3], "unknown", ""] for row in shop(300, 0.2)]
    assert parse(write(tmp_path / "day", [NAMES, *rows], strip=True), *OWN) == (expected(rows), [])


def test_columns_that_look_alike_are_padded_only_if_many_rows_are_short(tmp_path):
    draw = random.Random(0)
    whole = [["1", "2", *(f"{draw.getrandbits(48):012x}" for _ in "abc")] for _ in range(300)]
    path = write(tmp_path / "day", [NAMES, *lose(whole, range(0, 300, 50), 2)])
    assert parse(path, *OWN)[1] == [*range(2, 302, 50)]
    rows = [row if n % 3 else [*row[:-1], ""] for n, row in enumerate(whole)]
    assert parse(write(path, [NAMES, *rows], strip=True), *OWN) == (expected(rows), [])


def test_a_criteo_row_that_lost_a_field_is_bad_among_stripped_ones(tmp_path):
    write_criteo(path := tmp_path / "day", 400)
    whole = [each.split("\t") for each in path.read_text().splitlines()]
    rows = [row[:n] + row[n + 1 :] if n in (3, 12, 20) else row for n, row in enumerate(whole)]
    good = "\n".join("\t".join(row) for row in rows if len(row) == 40)
    assert parse(write(path, rows, strip=True)) == (simple_parser(good), [4, 13, 21])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("blank", [",,,,", '"","","","",""', " , , , , ", ",,"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_row_of_separators_is_a_blank_line(tmp_path, training, blank, ending):
    rows = shop(100)
    lines = [",".join(row[not training :]) for row in [NAMES, *rows]]
    blank = blank if training else blank.partition(",")[2]
    (path := tmp_path / "day").write_bytes(
        ending.join([blank, *lines[:50], blank, *lines[50:], blank]).encode()
    )
    found, bad = parse(path, *OWN, training=training)
    assert ([row[1:] for row in found], bad) == ([row[1:] for row in expected(rows)], [])


def test_a_row_of_separators_is_not_scored_as_criteo_s(tmp_path):
    (path := tmp_path / "day").write_text(line()[2:] + "\t" * 38 + "\n" + line()[2:])
    assert read(path, training=False) == [[-1, *simple_parser(line())[0][1:]]] * 2


def test_a_row_with_any_value_is_scored(tmp_path):
    (path := tmp_path / "day").write_text("note,price\nx,\n,\n,2\n")
    assert read(path, False, numbers=["price"]) == [[-1, None], [-1, 2]]
    path.write_text('price\n1\n""\n2\n')
    assert read(path, False, numbers=["price"]) == [[-1, 1], [-1, None], [-1, 2]]


@pytest.mark.parametrize("before", [0, 1500])
@pytest.mark.parametrize("role", ['numbers=["views"]', "weight=views"])
def test_points_among_semicolons_are_refused_until_a_setting_settles_them(tmp_path, before, role):
    values = ["7"] * before + ["999", "1.234", "12.500"]
    rows = [["label", "views", "price"], *(["1", value, "2"] for value in values)]
    path, settings = write(tmp_path / "day", rows, ";"), ['data.numbers=["price"]', f"data.{role}"]
    message = r"day, column views: '1\.234' is ambiguous.*data\.decimal"
    with pytest.raises(UserError, match=message):
        parse(path, *settings, "data.max_bad_rows=9")
    with pytest.raises(UserError, match=message):
        sample(path)
    for mark, last in ((",", [999, 1234, 12500]), (".", [999, 1.234, 12.5])):
        found = parse(path, *settings, f"data.decimal={mark}")[0]
        assert [row[-1] for row in found[-3:]] == pytest.approx(last)
        assert [*map(float, sample(path, f"data.decimal={mark}")["views"][-3:])] == last


def test_the_setting_outlasts_every_way_of_storing_a_recipe(tmp_path):
    path = write(tmp_path / "day", [["label", "n"], ["1", "1.500"]], ";")
    for given, value in (([], None), (["data.decimal=."], 1.5), (["data.decimal=,"], 1500)):
        recipe = load_recipe(None, (), ['data.numbers=["n"]', *given])
        (tmp_path / "stored.toml").write_text(recipe.to_toml())
        files = json.loads(json.dumps(describe_inputs(recipe.columns, recipe.data)))["files"]
        for config in (
            Recipe.model_validate_json(recipe.model_dump_json()).data,
            load_recipe(str(tmp_path / "stored.toml"), (), ()).data,
            reading_config(recipe.columns, files),
        ):
            if value:
                assert parse(path, config=config) == ([[1, value]], [])
            else:
                with pytest.raises(UserError, match="is ambiguous"):
                    parse(path, config=config)
        for mark, other in ((".", 1.5), (",", 1500)):
            config = reading_config(recipe.columns, files, form_settings([f"data.decimal={mark}"]))
            assert parse(path, config=config) == ([[1, other]], [])
    with pytest.raises(UserError, match="is ambiguous"):
        parse(path, config=reading_config(recipe.columns, {"decimal": "."}))


@pytest.mark.parametrize(
    ("separator", "other"), [(";", "0.125"), (";", "2.5"), (",", "9"), ("\t", "9")]
)
def test_evident_fractions_need_no_setting(tmp_path, separator, other):
    rows = [
        ["label", "n", "ip"],
        ["1", other, "10.200.100.101"],
        *[["0", "1.125", "1.2.3.4"]] * 999,
    ]
    path = write(tmp_path / "day", rows, separator)
    assert read(path, numbers=["n"]) == [[1, float(other)], *[[0, 1.125]] * 999]
    assert sample(path)["ip"][0] == "10.200.100.101"


def test_a_recipe_that_spells_out_the_decimal_point_is_the_same_recipe():
    given = ([], ["data.decimal=."], ["data.decimal=,"])
    unset, point, comma = (known_fingerprints(load_recipe(None, (), each)) for each in given)
    assert unset == point != comma


def test_points_among_whole_numbers_are_refused_with_tabs_too(tmp_path):
    values = ["7", "81", "999", "1.234", "12.500", "28.092"]
    path = write(tmp_path / "day", [["label", "n"], *(["1", value] for value in values)])
    with pytest.raises(UserError, match=r"is ambiguous\. If it is 1234, set data\.decimal"):
        read(path, numbers=["n"])
    found = read(path, numbers=["n"], decimal=",", thousands=".")
    assert [row[1] for row in found] == [7, 81, 999, 1234, 12500, 28092]


def test_commas_between_thousands_are_read_by_their_setting(tmp_path):
    rows = [["label", "n", "items"], ["1", "999", "101"], ["0", "1,234", "101,205"]]
    path = write(tmp_path / "day", [*rows, ["0", "-2,000,000.5", "307"]])
    for attempt in (lambda: read(path, numbers=["n"]), lambda: sample(path)):
        with pytest.raises(UserError, match=r"column n: '1,234' is ambiguous.*data\.thousands"):
            attempt()
    assert read(path, numbers=["n"], thousands=",") == [[1, 999], [0, 1234], [0, -2000000.5]]
    assert sample(path, "data.thousands=,")["items"] == ["101", "101,205", "307"]


def test_criteo_s_fast_path_refuses_an_ambiguous_number_too(tmp_path):
    (path := tmp_path / "day").write_text((line() * 9 + line(f2="1.234")).replace("\t", ";"))
    with pytest.raises(UserError, match=r"column I2: '1.234' is ambiguous"):
        read(path)


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        (["click", "301", "302", "415"], "01"),
        (["click", "3", "1", "2"], "01"),
        (["click", "0.5", "1.5", "2.5"], "01"),
        (["stars", "301", "302", "415"], "12345"),
        (["event", "301", "302", "415"], ["view", "click"]),
        (["100", "301", "302", "415"], "01"),
    ],
)
def test_names_may_be_numbers(tmp_path, header, labels):
    draw = random.Random(0)
    rows = [[draw.choice(labels), *(str(draw.randrange(5)) for _ in "abc")] for _ in range(300)]
    path = write(tmp_path / "day", [header, *rows], ",")
    assert sample(path) == dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
    settings = [f"data.label={header[0]}", f"data.numbers=[{', '.join(header[1:])}]"]
    settings.append(f'data.positive=["{labels[1]}"]')
    values = [[*map(float, row[1:])] for row in rows]
    assert [row[1:4] for row in parse(path, *settings)[0]] == values
    unlabelled = write(tmp_path / "new", [row[1:] for row in [header, *rows]], ",")
    assert [row[1:] for row in parse(unlabelled, *settings, training=False)[0]] == values

    assert [*sample(write(path, rows, ","))] == [f"column_{n}" for n in (1, 2, 3, 4)]
    found = parse(path, *settings, f"data.column_names={json.dumps(header)}")[0]
    assert [row[1:4] for row in found] == values


@pytest.mark.parametrize("first", [["1", "?", "u9", "7"], ["yes", "NA", "u1", "Lyon"]])
def test_an_odd_first_row_is_no_header(tmp_path, first):
    rows = [[first[0] if n % 2 else "0", str(n), f"u{n % 5}", "Lyon"] for n in range(40)]
    assert sample(write(tmp_path / "day", [first, *rows], ","))["column_3"][0] == first[2]
