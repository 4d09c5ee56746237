"""The cache of token ids changes no prompt, and is never trusted when stale or damaged."""

import os
import pickle
import zlib
from array import array
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pytest

from tests.full_disk import files_limited_to
from tests.runs import chat_row, write_rows
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer
from tests.trainer.prompts.chats import prompts_of
from tests.trainer.test_config import loaded
from trainer.base import progress
from trainer.base.errors import UserError
from trainer.data import rendering, token_cache, tokenising
from trainer.data.rendering import Renderer
from trainer.data.token_cache import Entry, Tokens

ONE_STEP = "trainer.total_training_steps=1"
DATED = (
    "{% if date is not defined and '7' in messages[0].content %}{{ strftime_now('%d %b') }}{% endif %}"
    + CHAT_TEMPLATE
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "_CACHED_FROM_ROWS", 5)
    return tmp_path / "cache"


@pytest.fixture
def load(tmp_path, cache):
    rows = [chat_row(index, other=f"Text {index}") for index in range(12)]
    usual = loaded(f"data.cache_dir={cache}").config.data

    def load(rows=rows, tokenizer=None, variables=None, samples=-1, seed=0, **keys):
        files = [write_rows(tmp_path / "rows.jsonl", rows)]
        renderer = Renderer(
            tokenizer or tiny_tokenizer(), variables or {}, None, keys.get("skip_prompt_checks", ())
        )
        return prompts_of(files, usual.model_copy(update=keys), renderer, samples=samples, seed=seed)

    return load


def is_cached(result):
    return "from the cache" in result.describe()


def test_a_restart_tokenises_no_row_and_trains_alike(train, cache, monkeypatch):
    first = train(ONE_STEP)
    assert f"token ids now cached in {cache}" in first.out
    monkeypatch.setattr(Renderer, "encode", lambda *_: pytest.fail("tokenised again"))
    second = train(ONE_STEP)
    assert f"token ids from the cache in {cache}" in second.out
    assert (second.results, second.dump(1)) == (first.results, first.dump(1))


@pytest.mark.parametrize(
    "keys", [{"filter_overlong_prompts": True}, {"truncation": "left"}, {"truncation": "middle"}]
)
def test_one_entry_serves_every_length_limit(load, keys):
    whole = list(load().prompts)
    limit = len(whole[5].token_ids)
    result = load(max_prompt_length=limit, **keys)
    assert is_cached(result)
    cut = Renderer(tiny_tokenizer(), {}).truncate
    expected = [list(prompt.token_ids) for prompt in whole[:6]]
    if "truncation" in keys:
        expected += [
            cut(list(prompt.token_ids), [], limit, keys["truncation"], prompt.data_row)[0]
            for prompt in whole[6:]
        ]
    assert [list(prompt.token_ids) for prompt in result.prompts] == expected
    longest, highest = result.prompts.extremes
    assert (len(longest.token_ids), max(highest.token_ids)) == (limit, max(map(max, expected)))
    assert list(load().prompts) == whole


def test_the_fault_of_a_dropped_row_is_found_by_a_run_that_keeps_it(load):
    rows = [chat_row(index, "x" * 99 + "</s>" if index == 6 else "Hi") for index in range(12)]
    dropping = {"filter_overlong_prompts": True, "max_prompt_length": 64}
    first, second = load(rows, **dropping), load(rows, **dropping)
    assert is_cached(second) and len(second.prompts) == 11 and list(second.prompts) == list(first.prompts)
    for keys in (dropping | {"max_prompt_length": 200}, {"max_prompt_length": 64, "truncation": "left"}):
        with pytest.raises(UserError, match=r"line 7: .* holds </s>"):
            load(rows, **keys)


def test_the_fingerprint_is_the_one_that_checkpoints_hold(load):
    result, checksum = load(), 0
    for index, prompt in enumerate(result.prompts):
        told = ascii(("toy", str(index), {"index": index})).encode()
        checksum = zlib.crc32(array("i", [-1, *prompt.token_ids]).tobytes() + told, checksum)
    assert result.fingerprint == f"{checksum:08x}"


def test_whatever_decides_the_ids_has_its_own_entry(load, monkeypatch):
    extended = tiny_tokenizer()
    extended.add_tokens(["Question"])
    with_tools = tiny_tokenizer("{{ tools | tojson }}" + CHAT_TEMPLATE)
    load()
    for change in (
        {"rows": [chat_row(index, "Other" if index == 6 else None) for index in range(12)]},
        {"prompt_key": "other"},
        {"prompt_key": "other", "tokenizer": tiny_tokenizer(adds_bos=False)},
        {"tokenizer": extended},
        {"tokenizer": tiny_tokenizer("Hello" + CHAT_TEMPLATE)},
        {"variables": {"add_generation_prompt": False}},
        {"system_prompt": "Be brief."},
        {"system_prompt": "Be exact."},
        *(
            {
                "rows": [chat_row(index, tools=[{"name": name}]) for index in range(12)],
                "tokenizer": with_tools,
            }
            for name in ("add", "subtract")
        ),
        {"samples": 6},
        {"samples": 6, "seed": 1},
    ):
        assert not is_cached(load(**change)), change
        again = load(**change)
        assert is_cached(again)
        assert list(again.prompts) == list(load(**change, cache_dir=None).prompts)
    for module, name in ((rendering.tokenizers, "__version__"), (token_cache, "FORMAT_VERSION")):
        monkeypatch.setattr(module, name, "another")
        assert not is_cached(load())


def test_rows_that_were_cached_unchecked_are_checked_later(load):
    rows = [chat_row(index, "a </s> b") for index in range(12)]
    assert "now cached" in load(rows, skip_prompt_checks=["special_tokens"]).describe()
    with pytest.raises(UserError, match="holds </s>"):
        load(rows)


def test_other_columns_come_from_the_file(load):
    load()
    result = load([chat_row(index, data_source="new") for index in range(12)])
    assert is_cached(result)
    assert {data_row.data_source for data_row in result.prompts.data_rows()} == {"new"}


def test_a_template_that_prints_the_date_is_cached_for_the_day(load, cache, monkeypatch):
    def on(day, hour, **options):
        class Clock:
            now = staticmethod(lambda: datetime(2030, 3, day, hour))

        monkeypatch.setattr(rendering, "datetime", Clock)
        return load(tokenizer=tiny_tokenizer(DATED), **options)

    on(1, 8)
    assert is_cached(on(1, 20))
    later = on(2, 8)
    assert "prints the date" in later.warnings[0]
    assert tiny_tokenizer().decode(list(later.prompts[7].token_ids)).startswith("02 Mar")
    assert len(list(cache.iterdir())) == 1
    on(2, 8, variables={"date": "fixed"})
    assert is_cached(on(3, 8, variables={"date": "fixed"}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-3],
        lambda content: content[:1000] + b"else" + content[1004:],
        lambda content: content.replace(b"(12,)", b"(11,)"),
        lambda content: content.replace(b"ids.npy", b"odd.npy"),
        lambda content: pickle.dumps(Tokens),
    ],
)
def test_damage_is_rebuilt_with_a_warning(load, cache, damage):
    expected = list(load().prompts)
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    result = load()
    assert list(result.prompts) == expected
    assert f"{file} cannot be used" in result.warnings[0]
    assert is_cached(load())


def test_an_entry_under_anothers_name_is_not_trusted(load, cache):
    load(samples=6)
    (first,) = cache.iterdir()
    expected = list(load(samples=6, seed=1).prompts)
    first.replace(*set(cache.iterdir()) - {first})
    again = load(samples=6, seed=1)
    assert list(again.prompts) == expected and "cannot be used" in again.warnings[0]


def test_an_entry_is_never_unpickled(cache):
    Entry(cache, "key").write(Tokens(np.array([1]), np.array([{}]), np.empty(0), {}))
    with pytest.raises(ValueError, match="allow_pickle"):
        Entry(cache, "key").read()


def test_an_unwritable_cache_is_a_warning(load, cache):
    cache.write_text("a file")
    (warning,) = load().warnings
    assert warning.startswith("Token ids cannot be cached")


def test_a_full_temporary_folder_is_a_warning(load, cache):
    with files_limited_to(3000):
        result = load()
    assert "Token ids cannot be cached" in result.warnings[0] and "File too large" in result.warnings[0]
    assert list(result.prompts) == list(load(cache_dir=None).prompts)
    assert not cache.exists()


def test_small_data_and_null_write_nothing(load, cache):
    assert load(samples=4).cache_use == load(cache_dir=None).cache_use == ""
    assert not cache.exists()


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert loaded().config.data.cache_dir == "/somewhere/cohort/tokens"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert loaded().config.data.cache_dir == "~/.cache/cohort/tokens"


def test_writers_at_the_same_time_never_show_half_an_entry(cache):
    tokens = Tokens(
        np.array([100_000], np.int32), np.arange(100_000, dtype=np.int32), np.empty(0, np.int32), {}
    )

    def write_and_read(_):
        Entry(cache, "key").write(tokens)
        return Entry(cache, "key").read().ids

    with ThreadPoolExecutor(8) as pool:
        assert all((ids == tokens.ids).all() for ids in pool.map(write_and_read, range(16)))
    assert len(list(cache.iterdir())) == 1


def test_only_entries_that_were_long_unused_are_removed(load, cache):
    load()
    (used,) = cache.iterdir()
    load(samples=6)
    (unused,) = set(cache.iterdir()) - {used}
    (cache / "mine.tokens").touch()
    for file in cache.iterdir():
        os.utime(file, (0, 0))
    load()
    load(samples=7)
    assert [file.exists() for file in (used, unused, cache / "mine.tokens")] == [True, False, True]


def test_a_long_pass_shows_its_progress(load, monkeypatch, capsys):
    load(cache_dir=None)
    assert not capsys.readouterr().out
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    load()
    assert "Tokenising prompts: 6 of 12" in capsys.readouterr().out
