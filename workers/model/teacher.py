"""A frozen model that scores the policy's responses. It shares the prompt as the policy does."""

from dataclasses import replace

import torch
from torch import Tensor

from workers.model.families import LogitTransform
from workers.model.layers.comparison import TeacherHead
from workers.model.layers.head import absorb_bias, by_rows, chunks, finish_logits
from workers.model.policy import Policy
from workers.native.matmul import linear
from workers.packing import Pack
from workers.settings import HeadSettings, TeacherReading


class TeacherModel(Policy):
    @torch.no_grad()
    def read(self, pack: Pack, reading: TeacherReading) -> dict[str, Tensor]:
        """Return what the loss needs of each of the pack's targets, by the name of its field in a `Batch`."""
        pack = self._within_vocabulary(pack)
        if reading.kind == "logprobs":
            return {"teacher_logprobs": self.forward(pack, HeadSettings(1.0, reading.chunk_size)).logprobs}
        if not self.shares_prompt:
            assert reading.kind == "top_k"
            return _likeliest(by_rows(_top, self._unpacked_logits(pack), LogitTransform(), reading))
        hidden = self.hidden_states(self.feed(pack), self.mixers(pack))[self._ints(pack.predictors)]
        hidden, weight = self._head_inputs(hidden)
        if reading.kind != "top_k":
            return {"teacher_hidden": hidden}
        transform, parts = self.anatomy.logit_transform, []
        for rows in chunks(len(hidden), reading.chunk_size):
            parts += by_rows(_top, linear(hidden[rows], weight), transform, reading)
        return _likeliest(parts)

    @torch.no_grad()
    def head(self, vocabulary: int) -> TeacherHead:
        """Return the head that turns `teacher_hidden` into the logits of the first so many tokens."""
        layer = self.model.get_output_embeddings()
        weight = layer.weight if layer.bias is None else absorb_bias(layer.weight[:0], layer)[1]
        weight = weight.detach()[:vocabulary]
        # FSDP frees the weights that it has gathered.
        return TeacherHead(weight.clone() if self.sharded_on else weight, self.anatomy.logit_transform)

    def _within_vocabulary(self, pack: Pack) -> Pack:
        """A policy whose head has more padding may sample a row that this model lacks. The last stands in."""
        last = self.model.config.get_text_config().vocab_size - 1
        if max(pack.targets) <= last and max(pack.token_ids) <= last:
            return pack
        token_ids, targets = ([min(token, last) for token in ids] for ids in (pack.token_ids, pack.targets))
        return replace(pack, token_ids=token_ids, targets=targets)


def _top(output: Tensor, transform: LogitTransform, reading: TeacherReading) -> tuple[Tensor, Tensor]:
    logprobs, ids = finish_logits(output, transform).log_softmax(-1)[:, : reading.vocabulary].topk(reading.k)
    return logprobs.clamp_min(-1e30), ids.int()


def _likeliest(parts: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    logprobs, ids = map(torch.cat, zip(*parts, strict=True))
    return {"teacher_top_logprobs": logprobs, "teacher_top_ids": ids}
