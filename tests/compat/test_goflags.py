import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint._util.errors import ConfigError
from hardpoint._util.gosyntax import boolean
from hardpoint.cli.compat.goflags import Flag, integer, parse
from hardpoint.cli.compat.programs import PROGRAMS

KNOWN = {"n": Flag(convert=integer), "on": Flag(convert=boolean), "text": Flag(), "each": Flag(repeats=True)}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("line", "flags", "arguments"),
    [
        ("-n=5", {"n": 5}, []),
        ("--n 5 -n -6", {"n": -6}, []),
        ("-on", {"on": True}, []),
        ("--on=F", {"on": False}, []),
        ("-on false -n 1", {"on": True}, ["false", "-n", "1"]),
        ("-text -on", {"text": "-on"}, []),
        ("-text -- -on", {"text": "--", "on": True}, []),
        ("-text=a=b", {"text": "a=b"}, []),
        ("-text= word", {"text": ""}, ["word"]),
        ("-each a --each=b", {"each": ["a", "b"]}, []),
        ("-- -on", {}, ["-on"]),
        ("- -on", {}, ["-", "-on"]),
    ],
)
def test_go_syntax(line, flags, arguments):
    assert parse(line.split(), KNOWN) == (flags, arguments)


def test_interspersed_flags_go_on_after_a_word():
    assert parse(["a", "-on", "b", "--", "-n"], KNOWN, interspersed=True) == ({"on": True}, ["a", "b", "-n"])


@pytest.mark.parametrize(
    ("text", "value"),
    [("0", 0), ("010", 8), ("0o10", 8), ("0X1f", 31), ("0b11", 3), ("1_000", 1000), ("+2", 2), ("0_7", 7)],
)
def test_integers_have_gos_bases(text, value):
    assert integer(text) == value


@pytest.mark.parametrize(
    "text", ["", " 1", "1\n", "08", "1.0", "1e3", "_1", "1_", "0x", "\u0663", "9" * 5000]
)
def test_what_go_does_not_call_an_integer(text):
    with pytest.raises(ValueError, match="whole number"):
        integer(text)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("-txt=1", "-txt: unknown flag; did you mean --text?"),
        ("---on", "---on: unknown flag"),
        ("-=1", "-: unknown flag"),
        ("-n", "-n needs a value"),
        ("-on=yes", "'yes' will not do; write true or false"),
    ],
)
def test_mistakes_name_the_flag(word, message):
    with pytest.raises(ConfigError) as caught:
        parse([word], KNOWN)
    assert message in str(caught.value)


@seeded
@given(
    st.fixed_dictionaries(
        {}, optional={"n": st.integers(-(2**63), 2**63), "on": st.booleans(), "text": st.text()}
    ),
    st.lists(st.text()),
    st.randoms(),
)
def test_every_spelling_gives_the_same_values(values, arguments, random):
    words = []
    for name, value in random.sample(list(values.items()), len(values)):
        flag = random.choice(["-", "--"]) + name
        text = random.choice([str, hex, oct, bin])(value) if name == "n" else str(value)
        if value is True:
            words += random.choice([[flag], [f"{flag}={text}"]])
        else:
            words += [f"{flag}={text}"] if value is False or random.random() < 0.5 else [flag, text]
    assert parse([*words, "--", *arguments], KNOWN) == (values, arguments)


@pytest.mark.parametrize("name", PROGRAMS)
@seeded
@given(st.data())
def test_any_command_line_is_understood_or_refused_with_a_message(name, data):
    program = PROGRAMS[name]
    flags = st.sampled_from([f"-{flag}" for flag in (*program.flags, *program.own) if flag != "config"])
    values = st.text(max_size=8) | st.sampled_from(
        ["1", "-1", "true", "--", "{name: ab}", "[", "\udcff", ":1"]
    )
    word = st.builds("{}={}".format, flags, values) | flags | values
    try:
        prepared = program.prepare(program.read(data.draw(st.lists(word, max_size=7)), {}))
        assert "listen" in prepared if isinstance(prepared, dict) else prepared.load().options
    except ConfigError as error:
        assert str(error)
