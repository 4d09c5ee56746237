"""How far the actor is from the rollout engine, as verl's `rollout_corr/` metrics."""

from torch import Tensor

from trainer.algorithms.rejection import Criterion, kept_by
from workers.records import Batch


def gap_metrics(batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """`logprobs` are the actor's, [tokens]. The loss mask must hold a token."""
    assert batch.rollout_logprobs is not None
    has_tokens = batch.sum_by_response(batch.loss_mask) > 0
    actor, rollout = (
        -batch.mean_by_response(values)[has_tokens].double() for values in (logprobs, batch.rollout_logprobs)
    )
    gaps = batch.masked(logprobs - batch.rollout_logprobs)
    by_token, by_response = batch.in_loss(gaps).clamp(-20, 20), batch.sum_by_response(gaps)[has_tokens]
    averaged = {
        "training_ppl": actor.exp(),
        "training_log_ppl": actor,
        "rollout_ppl": rollout.exp(),
        "rollout_log_ppl": rollout,
        "log_ppl_diff": actor - rollout,
        "log_ppl_abs_diff": (actor - rollout).abs(),
        "log_ppl_diff_max": (actor - rollout).max(),
        "log_ppl_diff_min": (actor - rollout).min(),
        "ppl_ratio": (actor - rollout).exp(),
        "kl": -by_token,
        "k3_kl": by_token.expm1() - by_token,
        "chi2_token": (2 * by_token).expm1(),
        "chi2_seq": (2 * by_response.double().clamp(-20, 20)).expm1(),
    }
    return {f"rollout_corr/{name}": values.mean().item() for name, values in averaged.items()}


def rejection_metrics(criteria: tuple[Criterion, ...], batch: Batch, logprobs: Tensor) -> dict[str, float]:
    """The shares of tokens rejected, and of responses that lose any: by each criterion, and by all."""
    metrics: dict[str, float] = {}
    for name, chosen in [*((f"{one.option}_", (one,)) for one in criteria), ("", criteria)]:
        rejected = batch.loss_mask & ~kept_by(chosen, batch, logprobs)
        shares = {"masked": batch.in_loss(rejected), "seq_masked": batch.sum_by_response(rejected) > 0}
        for unit, flags in shares.items():
            metrics[f"rollout_corr/rollout_rs_{name}{unit}_fraction"] = flags.double().mean().item()
    return metrics
