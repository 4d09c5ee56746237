"""A huge prompt is refused or dropped from its start alone."""

import pytest
from omegaconf import OmegaConf

from tests.runs import chat_row, write_rows
from tests.tiny import tiny_tokenizer
from tests.trainer.prompts import chats
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.check.findings import Findings
from trainer.config.load import load
from trainer.data.rendering import Renderer


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    lengths, kind = [], type(tiny_tokenizer())
    original = kind._encode_plus

    def counting(self, text, *args, **kwargs):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return original(self, text, *args, **kwargs)

    monkeypatch.setattr(kind, "_encode_plus", counting)
    return lengths


def data_with(tmp_path, text, *settings):
    file = write_rows(tmp_path / "rows.jsonl", [chat_row(0), chat_row(1, text)])
    keys = [f"data.train_files={file}", f"data.cache_dir={tmp_path}", "actor_rollout_ref.model.path=m"]
    return load(OmegaConf.from_dotlist([*keys, *settings])).config.data


def prompts_of(data, tokenizer=None):
    return chats.prompts_of(data.train_files, data, Renderer(tokenizer or tiny_tokenizer(), {})).prompts


def test_ten_megabytes_are_refused_unread(tmp_path, tokenised):
    with pytest.raises(UserError, match=r"line 2: .* about 10,000,0\d\d characters.*max_prompt_length=512"):
        prompts_of(data_with(tmp_path, "word " * 2_000_000))
    assert 512 < sum(tokenised) < 100_000


def test_the_check_does_not_read_them_either(tmp_path, tokenised):
    data, findings = data_with(tmp_path, "word " * 300_000), Findings(Console())
    assert chats.prompts_of(
        data.train_files, data, Renderer(tiny_tokenizer(), {}), findings, 100
    ).is_understated
    assert "line 2" in findings.problems[0] and 512 < sum(tokenised) < 100_000


def test_a_dropped_prompt_is_whole_when_a_later_run_truncates_it(tmp_path, tokenised, monkeypatch):
    monkeypatch.setattr("trainer.data.tokenising._CACHED_FROM_ROWS", 1)
    for module in ("rendering", "rows"):
        monkeypatch.setattr(f"trainer.data.{module}.HUGE_CHARACTERS", 50_000)
    text = "word " * 20_000 + "the end"
    (kept,) = prompts_of(data_with(tmp_path, text, "data.filter_overlong_prompts=true"))
    assert kept.index == 0 and sum(tokenised) < 50_000
    _, cut = prompts_of(data_with(tmp_path, text, "data.truncation=left"))
    assert "word the end</s>" in tiny_tokenizer().decode(list(cut.token_ids))


def test_a_huge_prompt_of_few_tokens_is_kept_whole(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["x" * 500])
    _, kept = prompts_of(data_with(tmp_path, "x" * 500 * 2100, "data.max_prompt_length=2200"), tokenizer)
    assert kept.token_ids.count(len(tokenizer) - 1) == 2100
