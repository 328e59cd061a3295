"""Every config key. The descriptions become docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

MAX_SAMPLES = 1024
MAX_STEPS = 1 << 30
MIN_TEMPERATURE = 0.01
MAX_TEMPERATURE = 100.0
SERVE_STALENESS = 8

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this is not a true-or-false setting")
        return value


def section_of(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, whether alone, optional or in a list."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


class ModelConfig(Section):
    """The model to train: any Hugging Face decoder."""

    path: str = Field(min_length=1, description="A name on the Hugging Face Hub, or a folder.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="`float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it. "
        "The optimiser's weights are always float32.",
    )
    device: Device = Field("auto", description="`cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the best one present.")
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict, description="Passed to the chat template, such as `{enable_thinking: false}` for Qwen3."
    )


class TasksConfig(Section):
    """The training tasks. [Tasks and rewards](tasks-and-rewards.md) describes the file."""

    path: Path | None = Field(None, description="A JSONL file with one task a line. Required to sample tasks.")
    prompt: str = Field("prompt", description="The column with the prompt: text, or a list of messages.")
    answer: str | None = Field(None, description="The column with the gold answer. Unset: `answer`, if there is one.")
    map: str | None = Field(None, description="`file.py:function` that takes a row and returns columns to add to it.")
    chat: bool = Field(True, description="Send a text prompt as one user message. `false` sends the raw text.")
    per_step: int = Field(4, ge=1, le=10_000, description="Tasks, and so groups, in one step.")
    shuffle: bool = Field(True, description="Take the tasks in a new seeded order each epoch, not in file order.")


class EvalConfig(Section):
    """Optional held-out tasks, read like the training tasks and scored by the same rewards."""

    path: Path = Field(description="A JSONL file with one task a line.")
    every: int | None = Field(
        None, ge=1, description="Steps between evaluations. The start and the end always get one."
    )
    limit: int | None = Field(None, ge=1, description="Use only this many tasks, from the top of the file.")
    samples: int = Field(1, ge=1, le=MAX_SAMPLES, description="Replies to each task.")
    temperature: float = Field(0.0, ge=0, le=MAX_TEMPERATURE, description="0 is greedy.")

    @field_validator("temperature")
    @classmethod
    def _greedy_or_warm(cls, value: float) -> float:
        if 0 < value < MIN_TEMPERATURE:
            raise ValueError(f"it should be 0, or at least {MIN_TEMPERATURE}")
        return value


class RewardConfig(Section):
    """A list. A sample's reward is the weighted sum over the functions that apply to it."""

    fn: str = Field(description="`math`, `file.py:function` or `package.module:function`.")
    weight: float = Field(1.0, ge=-1e6, le=1e6, description="Its factor in the sum.")
    name: str | None = Field(None, min_length=1, description="Its name in metrics. Unset: the function's name.")

    @property
    def label(self) -> str:
        return self.name or self.fn.rpartition(":")[2]


class RolloutConfig(Section):
    """Sampling, and the processes that do it."""

    engine: Literal["torch"] = Field("torch", description="The sampling engine.")
    samples: int = Field(8, ge=2, le=MAX_SAMPLES, description="Replies to each task, which are compared as a group.")
    max_new_tokens: int = Field(256, ge=1, le=1 << 20, description="The most tokens in a reply.")
    temperature: float = Field(
        1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="The trainer scores at the same temperature."
    )
    timeout_s: float = Field(
        600.0, gt=0, description="Seconds of your code (map and rewards) for one task. Sampling does not count."
    )
    max_sequences: int = Field(64, ge=1, description="Replies that an engine decodes at once. Lower it to save memory.")
    engines: int = Field(1, ge=1, le=64, description="Engines in each explorer, each with a copy of the weights.")
    devices: list[Device] = Field(
        default_factory=list, description="The engines' devices, taken in turn. Empty: `model.device` for all."
    )
    explorers: int = Field(1, ge=1, le=64, description="Explorer processes that `tercet run` starts.")
    workers: int | None = Field(
        None, ge=1, le=256, description="Worker processes that `tercet run` starts. Unset: one more than explorers."
    )


class AlgorithmConfig(Section):
    """The update rule. [Architecture](architecture.md#the-update) gives the formula."""

    name: Literal["grpo"] = Field("grpo", description="The algorithm.")
    importance_cap: float = Field(
        2.0, ge=1, description="The largest weight that a token gets for being likelier now than when it was sampled."
    )


Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    """AdamW, with one update a step."""

    lr: float = Field(1e-6, ge=0, description="The learning rate.")
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="Decay rates of Adam's two averages.")
    weight_decay: float = Field(0.0, ge=0, description="Applied to matrices, not to biases and norms.")
    max_grad_norm: float = Field(1.0, gt=0, description="Larger gradients are scaled down to this norm.")
    micro_batch_tokens: int = Field(
        1024,
        ge=1,
        description="Tokens in one forward pass. It sets memory and speed, not the result; raise it on a GPU.",
    )


class SyncConfig(Section):
    """When explorers get new weights. [Architecture](architecture.md#schedules) compares the schedules."""

    mode: Literal["fixed", "async"] = Field(
        "fixed", description="`fixed` gives each step its version. With `async`, explorers always take the newest."
    )
    interval: int = Field(1, ge=1, le=10_000, description="Steps between published versions.")
    offset: int = Field(0, ge=0, le=10_000, description="Fixed only: steps that sampling runs ahead of training.")
    max_staleness: int = Field(
        2,
        ge=0,
        le=10_000,
        description="Async and serve mode: the most updates between sampling a group and training on it. "
        f"In serve mode the default is {SERVE_STALENESS}.",
    )

    @model_validator(mode="after")
    def _can_advance(self) -> Self:
        if self.mode == "async" and self.offset:
            raise ValueError("`offset` belongs to the fixed schedule; in async mode set `max_staleness`")
        if self.mode == "async" and self.max_staleness < self.interval - 1:
            raise ValueError("`max_staleness` must be at least `interval - 1`, or the next version is never reached")
        return self


class CheckpointConfig(Section):
    """Full checkpoints. Steps since the last one are trained again from the ledger, not sampled again."""

    every: int = Field(10, ge=1, description="Steps between checkpoints. The last step always gets one.")
    keep: int = Field(2, ge=1, description="How many to keep.")


class BufferConfig(Section):
    """The buffer's storage. [The buffer](buffer.md) explains tables, policies and train-only runs."""

    url: str | None = Field(
        None,
        pattern=r"^postgres(ql)?(\+psycopg)?://",
        description="`postgresql://user@host/database`, a database for this run alone. Unset: SQLite in `run_dir`.",
    )
    retention: int | None = Field(
        None, ge=0, description="Spent groups to keep in each table. Those that recovery needs stay too. Unset: all."
    )
    capacity: int | None = Field(None, ge=1, description="Unread groups in a table at which gRPC writers wait.")
    vocab_size: int | None = Field(None, ge=1, description="Refuse token ids from this one up. Unset: the model's.")
    source: Path | None = Field(None, description="Train-only: another run's folder, whose groups are copied in.")
    tables: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(
        default_factory=lambda: {"train": 1.0},
        min_length=1,
        max_length=64,
        description="Train-only: the tables to read, each with its share of a batch.",
    )
    policy: Literal["fifo", "replay", "priority"] = Field(
        "fifo", description="Train-only: `fifo`, `replay` or `priority`."
    )
    max_uses: int = Field(
        4, ge=1, le=MAX_STEPS, description="Train-only: how often `replay` and `priority` use a group."
    )


class ServeSamplingConfig(Section):
    """Each key that is set replaces what requests ask for. Training needs a temperature above 0, and no cut-off."""

    temperature: float | None = Field(None, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="Such as 1.")
    top_p: float | None = Field(None, gt=0, le=1, description="1 switches the cut-off off.")
    top_k: int | None = Field(None, ge=0, description="0 switches the cut-off off.")


class AutoCommitConfig(Section):
    """Commit without being asked, when either condition holds. Only complete groups count, and only they are taken."""

    episodes: int | None = Field(None, ge=1, description="Once this many episodes are waiting.")
    every_s: float | None = Field(None, gt=0, description="Once the oldest of them has waited this long.")

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.episodes or self.every_s):
            raise ValueError("give `episodes`, `every_s` or both")
        return self


class ServeConfig(Section):
    """The endpoint of `tercet serve`. [Serve mode](serve.md) explains it."""

    host: str = Field("127.0.0.1", min_length=1, description="Anything but loopback needs a [token](security.md).")
    port: int = Field(0, ge=0, le=65535, description="0 takes a free one, and keeps it over restarts if it can.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    tls_key: Path | None = Field(None, description="Its key.")
    model_name: str | None = Field(None, min_length=1, description="The name in replies. Unset: from `model.path`.")
    max_pending: int = Field(1024, ge=1, description="Choices under way or queued, past which requests get 429.")
    max_body_bytes: int = Field(8 << 20, ge=1024, le=64 << 20, description="A larger request gets 413.")
    expire_s: float = Field(86400.0, gt=0, description="How long a completion waits for feedback.")
    group_size: int = Field(1, ge=1, description="Episodes of one task that make a group complete for `auto_commit`.")
    group_timeout_s: float = Field(300.0, gt=0, description="After this long, a smaller group counts as complete.")
    baseline: float | None = Field(
        None, ge=-1e15, le=1e15, description="What a lone episode's reward is compared with. Unset: recent rewards."
    )
    sampling: ServeSamplingConfig = ServeSamplingConfig()
    auto_commit: AutoCommitConfig | None = None

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("give both `tls_cert` and `tls_key`, or neither")
        return self


class BufferOnlyConfig(Section):
    """A buffer with no model and no run, for clients of its tables."""

    run_dir: Path
    buffer: BufferConfig = BufferConfig()


class Config(Section):
    """The run as a whole."""

    run_dir: Path = Field(description="The folder for everything that the run writes.")
    mode: Literal["both", "explore", "train", "serve"] = Field(
        "both",
        description="`explore` only collects groups, `train` only learns from stored ones, `both` does both. "
        "`serve`, which `tercet serve` sets, learns from feedback and ignores `tasks`, `eval`, `rewards` and `epochs`.",
    )
    seed: int = Field(0, ge=0, lt=1 << 32, description="Decides the order of tasks and every sample.")
    steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="The length of the run. Give this or `epochs`.")
    epochs: int | None = Field(
        None,
        ge=1,
        le=1 << 20,
        description="Passes over the tasks. With neither key, one; or, train-only, until the data ends.",
    )
    deterministic: bool = Field(
        False, description="Bit-identical weights on every run: CPU, float32, one thread, each group decoded alone."
    )
    stall_timeout_s: float = Field(
        3600.0, gt=0, description="The run fails, naming what it waited for, after this long without progress."
    )
    model: ModelConfig
    tasks: TasksConfig = TasksConfig()
    eval: EvalConfig | None = None
    rewards: list[RewardConfig] = []
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    buffer: BufferConfig = BufferConfig()
    serve: ServeConfig = ServeConfig()

    @model_validator(mode="before")
    @classmethod
    def _for_serving(cls, data: Any) -> Any:
        """A project's config can be served as it is, and one with `serve` but no `tasks` needs no `mode`."""
        if not isinstance(data, dict):
            return data
        if data.get("mode", "serve" if "serve" in data and "tasks" not in data else "both") != "serve":
            return data
        data = {key: value for key, value in data.items() if key not in ("tasks", "eval", "rewards", "epochs")}
        if isinstance(sync := data.get("sync", {}), dict):
            data["sync"] = {"max_staleness": SERVE_STALENESS} | sync
        return data | {"mode": "serve"}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both")
        if self.mode in ("both", "explore") and not self.tasks.path:
            raise ValueError("the key 'tasks.path' is missing")
        if self.mode == "serve" and self.rollout.explorers > 1:
            raise ValueError("serve mode has one explorer; set `rollout.engines` in place of `rollout.explorers`")
        if self.mode == "serve" and self.sync.max_staleness < self.sync.interval - 1:
            raise ValueError("`sync.max_staleness` must be at least `sync.interval - 1`")
        if self.samples_tasks and not self.rewards:
            raise ValueError("the key 'rewards' is missing; it should list at least one function")
        if self.mode == "train" and "eval" in self.buffer.tables:
            raise ValueError("`buffer.tables` names 'eval', which holds evaluation data and is never trained on")
        if self.mode == "train" and (self.buffer.capacity or self.tasks.per_step) < self.tasks.per_step:
            raise ValueError("`buffer.capacity` is below `tasks.per_step`, so a batch could never fill")
        labels = [reward.label for reward in self.rewards]
        if twice := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f"two rewards are called '{twice}'; give one a `name`")
        devices = {self.model.device, *self.rollout.devices}
        if self.deterministic and (self.model.dtype == "bfloat16" or devices - {"auto", "cpu"}):
            raise ValueError("`deterministic` needs `model.device: cpu` and `model.dtype: float32`")
        if self.deterministic and self.is_async:
            raise ValueError("`deterministic` needs a fixed schedule; in async mode, timing decides the batches")
        return self

    @property
    def is_async(self) -> bool:
        return self.mode == "both" and self.sync.mode == "async"

    @property
    def overlaps(self) -> bool:
        """Whether sampling and training go on at the same time, rather than take turns."""
        ahead = self.sync.max_staleness if self.is_async else self.sync.offset
        return self.mode == "serve" or (self.mode == "both" and (self.sync.interval > 1 or ahead > 0))

    @property
    def samples_tasks(self) -> bool:
        return self.mode in ("both", "explore") or self.eval is not None

    @property
    def workers(self) -> int:
        return self.rollout.workers or self.rollout.explorers + 1
