"""Signs in a run's metrics that it is going wrong, each with its likely cause and the setting to try."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from tercet.config import Config

WINDOW = 5  # steps
Lines = Sequence[Mapping[str, float]]


def diagnose(config: Config, lines: Lines) -> dict[str, str]:
    """By kind. The last steps are compared with the first."""
    trained = [line for line in lines if "time/step" in line]
    if len(trained) < WINDOW:
        return {}
    first, last = _means(trained[:WINDOW]), _means(trained[-WINDOW:])
    signs = [*_sampling(config, last), *_drift(config, first, last), *_idling(config, last)]
    return {kind: message for kind, message in signs if kind not in config.monitor.mute}


def _means(lines: Lines) -> dict[str, float]:
    keys = {key for line in lines for key in line}
    return {key: statistics.fmean(line[key] for line in lines if key in line) for key in keys}


def _sampling(config: Config, last: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    if config.algorithm.compares and (share := last.get("rollout/no_signal", 0)) > 0.7:
        yield (
            "no_signal",
            (
                f"{share:.0%} of groups have no signal: their replies all get one reward. The tasks are probably too "
                "hard or too easy. Try more `rollout.samples`, `tasks.target_pass_rate: 0.5`, or partial credit."
            ),
        )
    if (share := last.get("rollout/truncated", 0)) > 0.5:
        yield (
            "truncated",
            (
                f"{share:.0%} of replies are cut short, so rewards see unfinished answers. Raise "
                f"`rollout.max_new_tokens` from {config.rollout.max_new_tokens}, ask for shorter replies, or switch "
                "thinking off in `model.chat_template_kwargs`."
            ),
        )


def _drift(config: Config, first: Mapping[str, float], last: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    before, now = first.get("actor/entropy", 0), last.get("actor/entropy", 1)
    if now < 0.1 and now < 0.2 * before and not config.algorithm.is_supervised:
        yield (
            "entropy",
            (
                f"Entropy has collapsed from {before:.2f} to {now:.2f}: the model has stopped exploring. Unless it has "
                "mastered the tasks, lower `optimizer.lr`, or try `algorithm.entropy_bonus` or `algorithm.kl_loss`."
            ),
        )
    before, now = first.get("actor/logprob_gap", 0), last.get("actor/logprob_gap", 0)
    if now > max(0.06, 3 * before) or now > 0.3:
        if last.get("rollout/staleness"):
            advice = "The sampler's weights are too old. Lower `optimizer.lr`, or the staleness that `sync` allows."
        else:
            advice = "The sampler should be on-policy, so it computes in another way. Try `model.dtype: float32`"
            advice += ", and check vLLM's flags." if config.rollout.engine == "vllm" else "."
        yield "gap", f"The log-probability gap is {now:.3f}, and was {before:.3f} at first. {advice}"


def _idling(config: Config, last: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """Sides that take turns on one device leave nothing idle."""
    apart = config.rollout.devices or config.rollout.vllm.devices or config.rollout.vllm.urls
    if config.mode != "both" or config.algorithm.is_supervised or not (config.overlaps or apart):
        return
    step, overlap = last["time/step"], "" if config.overlaps else " Try `sync.offset: 1` first."
    if (share := last.get("time/wait", 0) / step) > 0.7:
        yield (
            "trainer_idle",
            (
                f"The trainer waits {share:.0%} of the time: sampling or your code is the slower side. Raise "
                f"`rollout.workers` for your code, or else `rollout.max_sequences` or `rollout.engines`.{overlap}"
            ),
        )
    elif last.get("time/rollout", step) < 0.3 * step:
        yield (
            "explorer_idle",
            (
                f"Sampling takes only {last['time/rollout'] / step:.0%} of a step: training is the slower side. Move "
                f"devices to `trainer.devices`, or raise `optimizer.micro_batch_tokens` if you have set it.{overlap}"
            ),
        )
