"""Collect each step's batch: draw prompts, sample, score and filter, in as many rounds as that takes."""

import copy
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from reward.records import Failure, Score
from trainer.base.errors import UserError
from trainer.base.seeds import Stream, seeded_globally
from trainer.base.timing import Timings
from trainer.data.prompts import PromptStream
from trainer.rollout.buffer import Buffer, Draw, Round
from trainer.rollout.image_features import ImageFeatures
from trainer.rollout.scheduler import Scheduler
from trainer.rollout.scoring import ScoredGroup, Scorer
from trainer.setup.plan import Plan
from trainer.setup.sampling import training_sampling
from workers.records import Group
from workers.rollout.engine import SamplingParams

# A filter that drops at least so many groups in a row, and two whole rounds, is taken to keep nothing.
_HOPELESS_GROUPS = 256


class HopelessFilter(UserError):
    """The filter keeps too few groups to fill a batch."""


class CollectionStats(BaseModel):
    """What collecting the next batch has taken so far."""

    is_complete: bool = False
    rounds: int = 0
    started: int = 0
    discarded: int = 0
    filtered_groups: int = 0
    filtered: int = 0
    unscored: int = 0
    scored: int = 0
    failures: list[Failure] = []


class BufferState(BaseModel):
    """The buffer, as a checkpoint holds it."""

    draws: list[Draw] = []
    tally: CollectionStats = CollectionStats()


@dataclass(frozen=True)
class Collected:
    batch: list[ScoredGroup]
    metrics: dict[str, float]
    failures: list[Failure]
    # Whether filtering has used up trainer.total_epochs.
    is_last: bool


def is_out_of_epochs(plan: Plan, epoch: int, position: int, carried: BufferState) -> bool:
    """Further rounds use up rows, so a filtered run has fewer steps than its rows would give."""
    trainer, rules = plan.config.trainer, plan.buffer
    if trainer.total_training_steps or rules.round_size is None or carried.tally.is_complete:
        return False
    undrawn = (trainer.total_epochs - epoch) * len(plan.training.prompts) - position
    return undrawn + len(carried.draws) < rules.batch


class Collector:
    def __init__(
        self,
        plan: Plan,
        rollouts: Scheduler,
        scorer: Scorer,
        features: ImageFeatures,
        prompts: PromptStream,
        carried: BufferState,
    ) -> None:
        self._plan, self._config, self._algorithm = plan, plan.config, plan.algorithm
        self._rollouts, self._scorer, self.prompts = rollouts, scorer, prompts
        self._features, self._rules = features, plan.buffer
        self._buffer, self._tally = Buffer(self._rules, carried.draws), carried.tally
        self._sampling = training_sampling(plan.config)
        # A lone survivor of its group would have its raw score for an advantage.
        self._fewest_scores = min(2, self._sampling.n) if plan.algorithm.compares_within_groups else 1
        self._last_dropped: ScoredGroup | None = None
        self.failure: BaseException | None = None

    def snapshot(self) -> BufferState:
        """Later collecting does not change it. Responses and scores are never changed in place."""
        tally = self._tally.model_copy(update={"failures": list(self._tally.failures)})
        return BufferState(draws=list(map(copy.copy, self._buffer.draws)), tally=tally)

    def take(self, step: int, timings: Timings) -> Collected:
        self._fill(step, timings)
        draws, discarded = self._buffer.take(step)
        tally, self._tally = self._tally, CollectionStats()
        batch, repeats = [], Counter[int]()
        for draw in draws:
            item, repeats[draw.row] = self._scored_group(draw), repeats[draw.row] + 1
            suffix = f".{repeats[draw.row]}" if repeats[draw.row] > 1 else ""
            if self._is_usable(item):
                batch.append(replace(item, uid=f"{step}-{item.prompt.index}{suffix}"))
        if not batch:
            raise UserError(f"No group of step {step} is left to train on. {_first(tally.failures)}")
        left = [response for draw in self._buffer.draws for response in draw.responses]
        lags = [step - 1 - response.policy_version for item in batch for response in item.group.responses]
        metrics = {
            "rollout/started_responses": tally.started,
            "rollout/discarded_responses": tally.discarded + discarded,
            "rollout/carried_responses": sum(not self._sampling.is_complete(response) for response in left),
            "rollout/spare_responses": sum(map(self._sampling.is_complete, left)),
            "rollout/unscored_responses": tally.unscored
            + sum(len(draw.responses) for draw in draws)
            - len(lags),
            "rollout/staleness/mean": statistics.fmean(lags),
            "rollout/staleness/max": max(lags),
            "training/epoch": self.prompts.epoch,
        }
        if self._algorithm.group_filter:
            metrics |= {
                "train/num_gen_batches": tally.rounds,
                "rollout/filtered_groups": tally.filtered_groups,
                "rollout/filtered_responses": tally.filtered,
            }
        is_last = is_out_of_epochs(self._plan, self.prompts.epoch, self.prompts.position, self.snapshot())
        return Collected(batch, metrics, tally.failures, is_last)

    @contextmanager
    def filling(self, step: int, timings: Timings) -> Iterator[None]:
        """Collect that step's batch in the background during the block, which has the trainers' devices.

        If that fails, the block's work still counts. The error is left in `failure`, and the batch undone.
        """
        with ThreadPoolExecutor(1) as background:
            try:
                with self._rollouts.trainer_devices:
                    done = background.submit(self._fill, step, timings)
                    yield
                self.failure = done.exception()
            except BaseException:
                self._rollouts.cancelled.set()
                self._scorer.close()
                raise
        if self.failure:
            self._tally = CollectionStats(
                started=self._tally.started, discarded=self._buffer.restart(self._buffer.draws)
            )

    def _fill(self, step: int, timings: Timings) -> None:
        tally, starts, dropped_in_a_row = self._tally, Counter[int](), 0
        tally.discarded += self._buffer.expire(step)
        while planned := self._buffer.next_round(step):
            self._check_rounds(step, planned, dropped_in_a_row)
            take = self.prompts.take if self._rules.draws_whole_batches else self.prompts.take_across_epochs
            new = list(map(Draw, take(planned.new_prompts)))
            self._buffer.draws += new
            draws = planned.carried + new
            for draw in draws:
                if not draw.seed:
                    # A small data set may come round again within one step.
                    index = self._plan.training.prompts[draw.row].index
                    index += starts[draw.row] * self._plan.training.rows_read
                    draw.seed = (self._config.trainer.seed, Stream.ROLLOUT, step, index)
                    starts[draw.row] += 1
                    tally.started += self._sampling.n
            complete = self._sample(draws, self._sampling, timings, planned)
            dropped = [draw for draw in complete if not self._passes(draw)]
            self._buffer.remove(dropped)
            dropped_in_a_row = dropped_in_a_row + len(dropped) if len(dropped) == len(complete) else 0
            tally.rounds += bool(planned.needed)
        if self._algorithm.has_greedy_baseline:
            self._add_baselines([draw for draw in self._buffer.ready(step) if draw.baseline is None], timings)
        self._scorer.check_failures(tally.failures, tally.scored)
        tally.is_complete = True

    def _sample(
        self, draws: Sequence[Draw], sampling: SamplingParams, timings: Timings, planned: Round | None = None
    ) -> list[Draw]:
        """Advance the draws, and give those that are now complete and scored."""
        prompts = [self._plan.training.prompts[draw.row] for draw in draws]
        requests = [p.request(d.seed, d.responses) for p, d in zip(prompts, draws, strict=True)]
        requests = self._features.for_sampling(requests, timings)
        until = (planned.needed, planned.due) if planned else (None, ())
        sampled = self._rollouts.run(prompts, requests, sampling, timings, *until)
        for index, draw in enumerate(draws):
            draw.responses = sampled.groups[index].responses
            if outcomes := sampled.outcomes.get(index):
                draw.scores = [outcome if isinstance(outcome, Score) else None for outcome in outcomes]
                self._tally.failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
                self._tally.scored += len(outcomes)
        return [draw for draw in draws if draw.scores is not None]

    def _add_baselines(self, draws: Sequence[Draw], timings: Timings) -> None:
        if draws:
            greedy = [Draw(draw.row, (draw.seed[0], Stream.BASELINE, *draw.seed[2:])) for draw in draws]
            self._sample(greedy, replace(self._sampling, n=1, temperature=0), timings)
            for draw, own in zip(draws, greedy, strict=True):
                draw.baseline = own.scores[0].value if own.scores and own.scores[0] else None

    def _scored_group(self, draw: Draw) -> ScoredGroup:
        assert draw.scores is not None
        prompt = self._plan.training.prompts[draw.row]
        return ScoredGroup.of(
            prompt, Group(list(prompt.token_ids), draw.responses), draw.scores, draw.baseline
        )

    def _is_usable(self, item: ScoredGroup) -> bool:
        lacks_baseline = self._algorithm.has_greedy_baseline and item.baseline is None
        return len(item.scores) >= self._fewest_scores and not lacks_baseline

    def _passes(self, draw: Draw) -> bool:
        if not (keeps := self._algorithm.group_filter):
            return True
        item = self._scored_group(draw)
        data_row, responses = item.prompt.data_row, item.group.responses
        if len(responses) < self._fewest_scores:
            self._tally.unscored += len(draw.responses)
            return False
        with nullcontext() if keeps.is_built_in else seeded_globally(*draw.seed):
            verdict = keeps(
                scores=[score.value for score in item.scores],
                parts=[dict(score.parts) for score in item.scores],
                responses=None if keeps.is_built_in else list(map(self._scorer.text, responses)),
                response_ids=[list(response.token_ids) for response in responses],
                ended=[response.ended for response in responses],
                data_source=data_row.data_source,
                ground_truth=copy.deepcopy(data_row.ground_truth),
                extra_info=copy.deepcopy(data_row.extra_info),
            )
        if not isinstance(verdict, bool | np.bool_):
            raise UserError(
                f"The filter {keeps} returned a {type(verdict).__name__}. It must return true to keep the "
                "group, or false."
            )
        if not verdict:
            self._tally.filtered_groups += 1
            self._tally.filtered += len(responses)
            self._tally.unscored += len(draw.responses) - len(responses)
            self._last_dropped = item
        return bool(verdict)

    def _check_rounds(self, step: int, planned: Round, dropped_in_a_row: int) -> None:
        limit, tally = self._config.algorithm.filter_groups.max_num_gen_batches, self._tally
        over_limit = self._algorithm.group_filter and planned.needed and 0 < limit <= tally.rounds
        if not over_limit and dropped_in_a_row < max(_HOPELESS_GROUPS, 2 * planned.needed):
            return
        self._scorer.check_failures(tally.failures, tally.scored)
        kept = sum(draw.scores is not None for draw in self._buffer.draws)
        why = (
            f"algorithm.filter_groups.max_num_gen_batches={limit} is used up"
            if over_limit
            else "it seems to keep none"
        )
        advice = f"Raise data.gen_batch_size. {_first(tally.failures)}"
        if last := self._last_dropped:
            cut = sum(not response.ended for response in last.group.responses)
            advice = (
                f"The last group dropped, of {last.prompt.data_row.where}, had the scores "
                f"{[round(score.value, 3) for score in last.scores[:16]]} and {cut} responses cut at the "
                "length limit. If all responses fail or all succeed, change the rows, the reward or "
                "data.max_response_length. Otherwise check the filter, or allow more rounds."
            )
        raise HopelessFilter(
            f"At step {step}, the filter has kept {kept} groups and dropped {tally.filtered_groups} in "
            f"{tally.rounds} rounds, and {why}. A step needs {self._rules.batch}. {advice}"
        )


def _first(failures: Sequence[Failure]) -> str:
    return f"The first failure: {failures[0].message}" if failures else ""
