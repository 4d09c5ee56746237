"""A checkpoint's buffer.json keeps the layout of format 1."""

import json

from reward.records import Failure, Score
from tests.cases import ROOT
from trainer.rollout.buffer import BufferState, Rollout
from trainer.rollout.stats import CollectionStats
from trainer.store.buffer_file import read_buffer, write_buffer
from workers.records import Response

STORED = ROOT / "tests/format_1/lora/global_step_2/buffer.json"
MAX_LENGTH = 3
STOPPED, TRUNCATED, PARTIAL, EMPTY = (
    Response.of([5, 6, 2], [-0.5, -1.0, -0.25], "stop", 1),
    Response.of([5, 6, 7], [-0.5, -1.0, -2.0], "length", 1),
    Response.of([5], [-0.5], None, 2),
    Response.of([], [], None, 2),
)


def scored_state(secret):
    score = Score(0.5, {"acc": True, "log": secret}, acc_is_implied=True, before_penalties=1.0, seed=7)
    rollouts = [
        Rollout(3, (1, 3, 2, 3), [STOPPED, TRUNCATED], [score, None], baseline=0.25),
        Rollout(4, (1, 3, 3, 4), [PARTIAL, EMPTY]),
        Rollout(5),
    ]
    return BufferState(rollouts, CollectionStats(rounds=1, unscored=1, failures=[Failure(f"401 {secret}")]))


def test_a_file_of_format_1_is_written_back_byte_for_byte(tmp_path):
    write_buffer(tmp_path / "buffer.json", read_buffer(STORED, 24), [])
    assert (tmp_path / "buffer.json").read_bytes() == STORED.read_bytes()


def test_every_kind_of_response_and_score_reads_back_without_secrets(tmp_path):
    write_buffer(file := tmp_path / "buffer.json", scored_state("sk-0123456789"), ["sk-0123456789"])
    # Rollouts compare by identity, and scores by only some fields.
    assert repr(read_buffer(file, MAX_LENGTH)) == repr(scored_state("<redacted>"))


def test_scores_and_failures_have_the_fields_of_format_1(tmp_path):
    write_buffer(file := tmp_path / "buffer.json", scored_state("text"), [])
    saved = json.loads(file.read_bytes())
    score = {"value": 0.5, "parts": {"acc": True, "log": "text"}, "acc_is_implied": True}
    assert saved["draws"][0]["scores"] == [score | {"before_penalties": 1.0, "seed": 7}, None]
    assert saved["tally"]["failures"] == [{"message": "401 text"}]
    assert [response["ended"] for response in saved["draws"][0]["responses"]] == [True, False]


def test_a_reward_that_did_not_apply_does_not_become_a_failure_on_resuming(tmp_path):
    state = BufferState()
    state.stats.failures += [Failure("None", not_applicable=True), Failure("timed out")]
    write_buffer(tmp_path / "buffer.json", state, [])
    assert read_buffer(tmp_path / "buffer.json", 8).stats.failures == state.stats.failures
