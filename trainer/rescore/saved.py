"""Find dumps, and turn their lines back into what the reward was given."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from data_prep.paths import local_path
from reward.prefill import opens_thought, prefill_of
from reward.records import DataRow, Sample, Transcript
from trainer.base.errors import UserError
from trainer.base.json_lines import number
from trainer.config.schema import Config
from trainer.rollout.episodes.records import Episode, Summary
from trainer.rollout.scoring import agent_score
from trainer.store import dumps
from trainer.store.dump_scores import MeanScores, mismatch
from trainer.store.dumps import Line
from trainer.store.run_folder import CONFIG, FINISHED, read_config, read_curves
from workers.records import FinishReason, Response

_TYPES = {
    "data_source": str,
    "extra_info": dict,
    "raw_prompt": list | str,
    "raw_output": str,
    "response_ids": list,
    "response_ended": bool,
    "reward_seed": int,
    dumps.PREFILL: str,
    dumps.TOOLS: list,
    dumps.COLUMNS: dict,
    dumps.EPISODE: dict,
}


def find_dumps(given: Path) -> dict[str, dict[int, Path]]:
    """Return the dump files at a path, by kind and step."""
    path = local_path(given)
    if not path.exists():
        raise UserError(f"{given} does not exist. Give the dumps first, and then the keys.")
    if path.is_file():
        step = int(path.stem) if path.stem.isdecimal() else read_groups(path)[0][0].get("step")
        return {dumps.kind_of(path): {step if isinstance(step, int) and step > 0 else 0: path}}
    if files := dumps.files_in(path):
        return {dumps.kind_of(next(iter(files.values()))): files}
    folders = dumps.folders_of(path, read_config(path) if (path / CONFIG).exists() else {})
    files_by_kind = {
        kind: files for kind, folder in folders.items() if folder and (files := dumps.files_in(folder))
    }
    if not files_by_kind:
        raise UserError(
            f"{given} has no dumps, which are named <step>.jsonl. A run writes them if it is given "
            f"{' or '.join(dumps.KEYS.values())}."
        )
    _require_scores_as_logged(path, files_by_kind)
    return files_by_kind


def _require_scores_as_logged(run: Path, files_by_kind: dict[str, dict[int, Path]]) -> None:
    gaps: list[str] = []
    curves = read_curves(run, gaps)
    all_logged = (run / FINISHED).exists() and not gaps
    for kind, files in files_by_kind.items():
        dumped = {step: MeanScores(kind, read_groups(file)) for step, file in files.items()}
        if problem := mismatch(kind, files, dumped, curves, all_logged=all_logged):
            raise UserError(
                f"{problem} A run that shares {dumps.KEYS[kind]} moves earlier dumps to earlier_runs/ there. "
                f"Give the folder of the dumps that you mean, in place of {run}."
            )


def read_groups(file: Path) -> list[list[Line]]:
    gaps: list[str] = []
    groups = list(dumps.groups_in(file, _is_response, gaps))
    if gaps or not groups:
        raise UserError(
            f"{gaps[0] if gaps else f'{file} is empty.'} Each line of a dump is an object with a text as "
            "`input` and `output`, and a number as `score`. Fix the file, or copy it again."
        )
    return groups


def _is_response(line: Line) -> bool:
    texts = all(isinstance(line.get(name), str) for name in ("input", "output"))
    others = all(line.get(name) is None or isinstance(line[name], kind) for name, kind in _TYPES.items())
    return texts and others and number(line.get("score")) is not None


def data_row_of(line: Line, file: Path) -> DataRow:
    where = f"{file}, group {line['uid']}" if line.get("uid") else str(file)
    prompt, extra_info = line.get("raw_prompt") or line["input"], line.get("extra_info") or {}
    data_source = line.get("data_source") or "unknown"
    tools, columns = line.get(dumps.TOOLS), line.get(dumps.COLUMNS) or {}
    return DataRow(data_source, prompt, line.get("gts"), extra_info, where, tools, columns)


def sample_of(line: Line, data_row: DataRow, index: int) -> Sample:
    seed = line.get("reward_seed")
    sample = Sample(
        data_row,
        line["output"],
        line.get("raw_output") or line["output"],
        tokens=dumps.length_of(line) or 0,
        ended=line.get("response_ended") is not False,
        seed=zlib.crc32(ascii((dumps.group_of(line), index)).encode()) if seed is None else seed,
        in_thought=bool(line.get(dumps.IN_THOUGHT, opens_thought(line["input"], data_row.prompt))),
        token_ids=line.get("response_ids") or (),
        prefill=line.get(dumps.PREFILL, prefill_of(line["input"], data_row.prompt)) or "",
    )
    if not (episode := line.get(dumps.EPISODE)):
        return sample
    try:
        messages = line["messages"][episode["first_reply"] :]
        reward = agent_score(episode["reward"], episode["reward_parts"])
        transcript = Transcript(
            sample.text,
            sample.raw_text,
            messages,
            dict(episode["extra_info"]),
            reward,
            episode["reward_is_added"],
        )
        return replace(
            sample, text=str(episode["answer"]), raw_text=str(episode["raw_answer"]), transcript=transcript
        )
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{data_row.where}: `messages` or `{dumps.EPISODE}` is not as a run wrote it."
        ) from None


def response_of(line: Line) -> Response:
    """Build a stand-in with the line's length and finish reason, which is all that an estimator reads."""
    is_truncated = line.get("response_ended") is False
    length = dumps.length_of(line) or 0
    reason: FinishReason = "length" if is_truncated else "stop"
    if line.get(dumps.EPISODE):
        # Its length also counts its tool results.
        return Episode(
            Response.of([0] * len(line.get("response_ids") or ())).turns, reason, Summary(length=length)
        )
    return Response.of([0] * length, None, reason)


def lacking_keywords(line: Line) -> dict[str, str]:
    """The keywords of a reward function that the line has no value for, with the field that would hold it."""
    # An endpoint returns neither ids nor special tokens.
    has_ids = bool(line.get("response_ids"))
    has_field = {
        ("prompt", "raw_prompt"): bool(line.get("raw_prompt")),
        ("finish_reason", "response_ended"): line.get("response_ended") is not None,
        ("response_ids", "response_ids"): has_ids,
        ("raw_solution_str", "raw_output"): bool(line.get("raw_output"))
        or ("raw_output" in line and has_ids),
    }
    return {keyword: field for (keyword, field), is_there in has_field.items() if not is_there}


def lacks(config: Config, line: Line) -> Iterator[str]:
    """What the reward reads, and a dump from another trainer does not hold."""
    reward = config.reward
    if reward.missing_eos_penalty and line.get("response_ended") is None:
        yield "response_ended, which reward.missing_eos_penalty reads"
    # An endpoint that does not count tokens leaves 0.
    if reward.reward_kwargs.overlong_buffer_cfg.enable and not dumps.length_of(line) and line["output"]:
        yield "response_tokens, which the overlong penalty reads"
    has_reward_model = any(source.reward_model.enable for source in reward.by_section.values())
    if has_reward_model and not line.get("raw_prompt"):
        yield "raw_prompt, the messages that a reward model reads"
