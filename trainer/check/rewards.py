"""Try each source of the reward on the rows, and on a reference answer, a wrong one and an empty one."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from reward.errors import RewardError, quote
from reward.functions.source import FunctionReward
from reward.judges.source import JudgeReward
from reward.models.classifier import ModelReward
from reward.models.polar import PolarReward
from reward.records import DataRow, Failure, Sample, Score
from reward.rules.source import RuleSource
from reward.terms import Term
from trainer.base.errors import UserError
from trainer.check import answers
from trainer.check.findings import Findings, kind_of
from trainer.data.images.placeholders import image_size
from trainer.data.prompts import Prompt
from trainer.data.tokenising import hard_limit
from trainer.judges.router import GenerativeReward
from trainer.rollout.scoring import TextReader
from trainer.setup.plan import Planner
from workers.records import Response

_Model = ModelReward | PolarReward | JudgeReward
_SECONDS_FOR_ROWS = 3
_ROWS_AT_ONCE = 256
_PROBED_ROWS = 3
_PROBED_DATA_SOURCES = 12
_CRASHING_PROGRAM = "```python\nraise ValueError\n```"


class RewardCheck:
    def __init__(self, planner: Planner, findings: Findings) -> None:
        self._planner, self._findings = planner, findings
        self._terms, self._config = planner.reward_terms, planner.config
        self._renderer = planner.optional("renderer")
        self._local = [name for name in self._terms if f"{name}.reward_model" in self._config.reward_models]
        # A few rows of each data source, and the rows that a source has refused.
        self._examples: dict[str, list[DataRow]] = {}
        self._refused: set[str] = set()
        self._causes: set[str] = set()

    def check(self, *, loads_models: bool) -> None:
        self._gather_examples()
        lines: list[str] = []
        for section, term in self._terms.items():
            self._check_rows(section, term)
            if section not in self._local:
                with self._findings.catching():
                    term.source.check([])
                    lines += self._probe(term)
            elif not loads_models:
                self._findings.unchecked.append(
                    f"The scores of the {term.source.name}, which is not loaded. --model loads and tries it."
                )
        self._show(lines)
        with self._findings.catching():
            mix = self._planner.reward
            examples = {name: rows[0] for name, rows in self._examples.items()}
            self._findings.warnings += mix.coverage_warnings(examples) if examples else []
            for data_row in examples.values():
                with self._findings.catching():
                    mix.require_covered(data_row)

    def probe_loaded_models(self) -> None:
        with self._findings.catching():
            self._show([line for name in self._local for line in self._probe(self._terms[name])])

    def _show(self, lines: list[str]) -> None:
        if lines:
            self._findings.section(f"Rewards, unweighted, as the mean of up to {_PROBED_ROWS} rows", {})
            self._findings.console.say("\n".join(lines))

    def _prompts(self) -> Iterator[Prompt]:
        """Alternate between the sets' rows, so that a large set does not use up all the time."""
        sets = filter(None, map(self._planner.optional, ("training_rows", "validation_rows")))
        prompts = itertools.chain.from_iterable(itertools.zip_longest(*(s.prompts for s in sets)))
        return (prompt for prompt in prompts if prompt and self._planner.agents.needs_reward(prompt.data_row))

    def _is_dropped(self, prompt: Prompt) -> bool:
        data, renderer, where = self._config.data, self._renderer, prompt.data_row.where
        if not (renderer and data.filter_overlong_prompts):
            return False
        (ids,) = renderer.encode([prompt.data_row], data.max_prompt_length, faults={})
        if renderer.images:
            with suppress(UserError):  # The rows' own check reports that.
                ids, _ = renderer.images.expand(
                    ids, [image_size(i.data, where) for i in prompt.images()], where
                )
        return len(ids) > data.max_prompt_length

    def _gather_examples(self) -> None:
        tries: dict[str, int] = {}
        for prompt in self._prompts():
            name = prompt.data_row.data_source
            if len(self._examples.get(name, ())) < 4 * _PROBED_ROWS and tries.get(name, 0) < 1000:
                tries[name] = tries.get(name, 0) + 1
                if not self._is_dropped(prompt):
                    self._examples.setdefault(name, []).append(prompt.data_row)

    def _check_rows(self, section: str, term: Term) -> None:
        source = term.source
        # Their `check` also probes a server, whose faults are no row's.
        check = source.check_rows if isinstance(source, _Model | RuleSource) else source.check
        covered = (prompt for prompt in self._prompts() if term.covers(prompt.data_row))
        done, deadline = 0, None
        with self._findings.row_errors() as report:
            while part := list(itertools.islice(covered, _ROWS_AT_ONCE)):
                if deadline and time.monotonic() > deadline:
                    self._findings.unchecked.append(
                        f"Whether {section} can score any but the first {done:,} of its rows. "
                        "A run checks all."
                    )
                    break
                for prompt, error in _refusals(check, part):
                    self._refused.add(prompt.data_row.where)
                    if not self._is_dropped(prompt):
                        report(prompt.data_row.where, error)
                done, deadline = done + len(part), deadline or time.monotonic() + _SECONDS_FOR_ROWS
        self._findings.warnings += source.warnings()

    def _probe(self, term: Term) -> list[str]:
        if isinstance(term.source, FunctionReward) and not self._reader and term.source.takes("response_ids"):
            self._findings.unchecked.append(f"What the {term.source.name} returns, as it takes token ids.")
            return []
        usable = {
            name: [row for row in rows if row.where not in self._refused]
            for name, rows in self._examples.items()
            if term.covers(rows[0])
        }
        names = [name for name, rows in usable.items() if rows]
        if len(names) > _PROBED_DATA_SOURCES:
            self._findings.unchecked.append(
                f"What the {term.source.name} returns on {len(names) - _PROBED_DATA_SOURCES} "
                "more data sources."
            )
        lines = [f"    {self._probe_rows(term, usable[name])}" for name in names[:_PROBED_DATA_SOURCES]]
        title = f"{term.name}: {term.source.name}" if term.name else term.source.name
        return [f"  {title}", *lines] if lines else []

    def _probe_rows(self, term: Term, rows: list[DataRow]) -> str:
        name, with_truth = quote(rows[0].data_source), [row for row in rows if answers.reference(row)]
        if isinstance(term.source, RuleSource) and term.source.runs_code(rows[0]):
            (score,) = self._scores(term, [(rows[0], _CRASHING_PROGRAM)])
            result = "failed" if score is None else f"{score:.3g}"
            return f"{name}: a program that crashes {result}; its rows have tests, and no reference answer"
        probed = (with_truth or rows)[:_PROBED_ROWS]
        # A model reads prose. A rule or a function may look for its answer in one place.
        forms = answers.FORMS[:1] if isinstance(term.source, _Model | GenerativeReward) else answers.FORMS
        # A rule may read the final answer out of a list or a worked solution.
        final_answers = list(map(answers.with_final_answer, probed))
        readings = [final_answers, probed] if isinstance(term.source, RuleSource) else [probed]
        tries = list(itertools.product(readings, forms))
        by_try = self._scores(term, [(probed[0], form.format(_right(read[0]))) for read, form in tries])
        read, form = tries[max(range(len(tries)), key=lambda index: _or_lowest(by_try[index]))]
        right = list(map(_right, read))
        texts = {"reference" if with_truth else "some text": list(map(form.format, right))}
        if with_truth:
            texts["wrong"] = [form.format(answers.wrong(row, rows)) for row in read]
        texts["empty"] = [""] * len(probed)
        means = {}
        for kind, tried in texts.items():
            scores = [s for s in self._scores(term, list(zip(probed, tried, strict=True))) if s is not None]
            means[kind] = statistics.fmean(scores) if scores else None

        missing = "failed" if self._causes else "None"
        figures = ", ".join(
            f"{kind} {missing if mean is None else f'{mean:.3g}'}" for kind, mean in means.items()
        )
        if not with_truth:
            return f"{name}: {figures}; its rows have no ground truth"
        reference = means.pop("reference")
        unbeaten = [
            kind
            for kind, mean in means.items()
            if mean is not None and reference is not None and mean >= reference
        ]
        pays_for_form = form != forms[0] and unbeaten == ["wrong"] and means["wrong"] == reference
        beside_others = sum(other.covers(rows[0]) for other in self._terms.values()) > 1
        shown = self._answer(probed[0], texts["reference"][0]).raw_text
        line = f"{name}: {figures}; the reference is {quote(shown)}"
        if pays_for_form and beside_others:
            return f"{line}, and only its form counts"
        if unbeaten:
            self._findings.warnings.append(
                f"On data_source {name}, the {term.source.name} gives the reference answer no more than the "
                f"{' or the '.join(unbeaten)} one ({figures}), as for {probed[0].where}. Unless it wants "
                "another form of answer or is not about the truth, it teaches nothing or the wrong thing."
            )
        return line

    def _scores(self, term: Term, pairs: Sequence[tuple[DataRow, str]]) -> list[float | None]:
        given = [self._answer(data_row, text) for data_row, text in pairs]
        results = term.source.score(given)
        for answer, result in zip(given, results, strict=True):
            if isinstance(result, Failure) and not result.not_applicable:
                self._note_failure(answer.data_row, answer.raw_text, result)
        return [result.value if isinstance(result, Score) else None for result in results]

    @cached_property
    def _reader(self) -> TextReader | None:
        """None if the model cannot be read, which is a problem of its own."""
        end_ids = self._planner.optional("end_ids")
        return None if end_ids is None else TextReader(self._planner.tokenizer, end_ids)

    def _answer(self, data_row: DataRow, text: str) -> Sample:
        """What the reward would get in a run if the policy wrote this text, and ended."""
        planner = self._planner
        if not self._reader:
            return Sample(data_row, text, text)
        (prompt_ids,) = planner.renderer.encode([data_row], hard_limit(self._config.data), faults={})
        prompt = Prompt(0, data_row, prompt_ids)
        empty = Sample(
            data_row,
            "",
            "",
            in_thought=self._reader.opens_thought(prompt),
            prefill=self._reader.prefill(prompt),
        )
        text = answers.continuation(empty, text)
        ids = planner.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids += sorted(planner.end_ids)[:1]
        return self._reader.answer(prompt, Response.of(ids), empty.in_thought)

    def _note_failure(self, data_row: DataRow, text: str, failure: Failure) -> None:
        """Once for each cause, whatever the row and the answer."""
        stops = self._config.reward.on_failure == "stop"
        messages = self._findings.problems if stops and not data_row.agent else self._findings.warnings
        cause = kind_of(failure.message, data_row.where)
        if cause not in self._causes:
            self._causes.add(cause)
            effect = "In a run, that stops it." if stops else "A run leaves such responses out."
            if data_row.agent:
                effect = "It was a single reply, without the turns and fields that its agent's episodes have."
            messages.append(f"{failure.message} The response was {quote(text)}. {effect}")


def _right(row: DataRow) -> str:
    return answers.reference(row) or answers.ANY_ANSWER


def _or_lowest(score: float | None) -> float:
    return -float("inf") if score is None else score


def _refusals(
    check: Callable[[list[DataRow]], None], prompts: list[Prompt]
) -> Iterator[tuple[Prompt, RewardError]]:
    """A check stops at its first bad row, so it is repeated on halves."""
    try:
        check([prompt.data_row for prompt in prompts])
    except RewardError as error:
        if len(prompts) == 1:
            yield prompts[0], error
        else:
            yield from _refusals(check, prompts[: len(prompts) // 2])
            yield from _refusals(check, prompts[len(prompts) // 2 :])
