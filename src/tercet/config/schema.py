"""The config as a whole. The descriptions here and in its sections become docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from tercet.config.algorithm import AlgorithmConfig
from tercet.config.base import MAX_SAMPLES, MAX_STEPS, MAX_TEMPERATURE, MIN_TEMPERATURE, Device, Section, Size
from tercet.config.data import EvalConfig, FunctionConfig, RewardConfig, Source, TasksConfig
from tercet.config.model import LoraConfig as LoraConfig
from tercet.config.model import ModelConfig as ModelConfig
from tercet.config.serve import SERVE_STALENESS, ServeConfig
from tercet.config.vllm import VllmConfig


class RolloutConfig(Section):
    """Sampling, and the processes that do it."""

    engine: Literal["torch", "vllm"] = Field("torch", description="`torch`, or [`vllm`](vllm.md).")
    samples: int = Field(8, ge=1, le=MAX_SAMPLES, description="Replies to each task, which are compared as a group.")
    max_new_tokens: int = Field(256, ge=1, le=1 << 20, description="The most tokens in a reply.")
    temperature: float = Field(
        1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="The trainer scores at the same temperature."
    )
    workflow: str = Field(
        "single_turn",
        description="`single_turn`, `tools`, `environment`, `gymnasium` or [`file.py:function`](workflows.md).",
    )
    workflow_args: dict[str, JsonValue] = Field(default_factory=dict, description="Its keywords.")
    timeout_s: float = Field(
        600.0, gt=0, description="Seconds of your code (map, workflow, rewards) for one task. Sampling does not count."
    )
    max_sequences: Size = Field(
        "auto",
        description="The most replies that an engine decodes at once, and the most whole contexts in its KV cache. "
        "`auto` goes by the device's memory. The torch engine stops at 4,096.",
    )
    engines: int = Field(1, ge=1, le=64, description="Engines in each explorer, each with a copy of the weights.")
    devices: list[Device] = Field(
        default_factory=list, description="The engines' devices, taken in turn. Empty: `model.device` for all."
    )
    explorers: int = Field(1, ge=1, le=64, description="Explorer processes that `tercet run` starts.")
    workers: int | None = Field(
        None, ge=1, le=256, description="Worker processes that `tercet run` starts. Unset: one more than explorers."
    )
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _one_owner(self) -> Self:
        if self.engine == "vllm" and self.devices:
            raise ValueError("with vLLM, name the GPUs in `vllm.devices` in place of `devices`")
        if self.engine == "vllm" and self.explorers > 1 and (self.vllm.urls or self.vllm.devices):
            raise ValueError("a vLLM server belongs to one explorer, which can have several; leave `explorers` at 1")
        return self

    @property
    def engine_count(self) -> int:
        listed = len(self.vllm.urls or self.vllm.devices) if self.engine == "vllm" else 0
        return listed or self.engines


class TrainerConfig(Section):
    """The trainer on [several devices](scaling.md#the-trainer-on-several-devices), with FSDP2."""

    ranks: int | None = Field(
        None, ge=1, le=64, description="Processes to start on this host. Unset: one for each of `devices`, or 1."
    )
    devices: list[Device] = Field(
        default_factory=list,
        max_length=64,
        description="The ranks' devices, taken in turn. Empty: `model.device`; for several ranks, the first GPUs.",
    )

    @property
    def count(self) -> int:
        return self.ranks or len(self.devices) or 1


Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    """AdamW."""

    lr: float = Field(1e-6, ge=0, description="The learning rate.")
    warmup_steps: int = Field(0, ge=0, description="Steps over which it rises in a line, to reach `lr` at the last.")
    decay: Literal["none", "linear", "cosine"] = Field("none", description="`none`, `linear` or `cosine`, after that.")
    min_lr: float = Field(0.0, ge=0, description="What it would decay to one step after the run's last.")
    gradient_checkpointing: bool = Field(
        False, description="Compute each layer twice, rather than keep its activations."
    )
    offload: bool = Field(
        False,
        description="Keep the float32 weights, their gradients and Adam's state [on the host](scaling.md#offload).",
    )
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="Decay rates of Adam's two averages.")
    weight_decay: float = Field(0.0, ge=0, description="Applied to matrices, not to biases and norms.")
    max_grad_norm: float = Field(1.0, gt=0, description="Larger gradients are scaled down to this norm.")
    micro_batch_tokens: Size = Field(
        "auto",
        description="Tokens in one forward pass. It sets memory and speed, not the result. `auto` goes by the "
        "device's memory. Either way, it is halved if the trainer runs out.",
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
    delta: bool = Field(
        False,
        description="Publish a version as [its difference](scaling.md#delta-weight-sync) from the one before. "
        "It is for bfloat16 weights that cross a network.",
    )
    full_every: int = Field(20, ge=1, le=200, description="With `delta`: every so many versions, one is whole.")
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        description="The run stops if, under the same weights, the sampler's log-probabilities are on average further "
        "than this from the trainer's. Unset: [far above rounding](reliability.md#the-sampler-is-checked).",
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

    every: Size = Field(
        10,
        description="Steps between checkpoints. `auto` spaces them to cost under 2% of the run, with at most ten "
        "minutes of training to replay. The last step always gets one.",
    )
    keep: int = Field(
        2, ge=1, description="How many to keep. One more stays while a needed version would be rebuilt from it."
    )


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


class MonitorConfig(Section):
    """Where the metrics go, besides `metrics.jsonl`. [Monitoring](monitoring.md#monitors) has the details."""

    backends: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(
        ["tensorboard"], description="Any of `tensorboard`, `wandb` and `mlflow`. The last two are extras."
    )
    project: str = Field("tercet", min_length=1, max_length=128, description="W&B's project, or MLflow's experiment.")
    name: str | None = Field(None, min_length=1, description="The run's name there. Unset: its folder's.")
    prometheus: bool = Field(False, description="Have `tercet run` give each service a Prometheus endpoint.")
    mute: list[Literal["no_signal", "truncated", "entropy", "gap", "trainer_idle", "explorer_idle"]] = Field(
        [], description="[Warnings](monitoring.md#warnings) that do not apply to this run."
    )


class BufferOnlyConfig(Section):
    """A buffer with no model and no run, for clients of its tables."""

    run_dir: Path
    buffer: BufferConfig = BufferConfig()


class Config(Section):
    """The run as a whole."""

    run_dir: Path = Field(description="The folder for everything that the run writes.")
    mode: Literal["both", "explore", "train", "serve", "eval"] = Field(
        "both",
        description="`explore` only collects groups, `train` only learns from stored ones, `both` does both. "
        "`serve`, which `tercet serve` sets, learns from feedback and ignores `tasks`, `eval`, `rewards` and `epochs`. "
        "`eval` is what `tercet eval` runs.",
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
    rewards: list[RewardConfig] = Field(default_factory=list)
    filters: list[FunctionConfig] = Field(default_factory=list)
    shaping: list[FunctionConfig] = Field(default_factory=list)
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    buffer: BufferConfig = BufferConfig()
    monitor: MonitorConfig = MonitorConfig()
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
        if self.mode in ("both", "explore") and not self.train_sources:
            raise ValueError("the key 'tasks.path' is missing")
        if self.mode == "serve" and self.rollout.explorers > 1:
            raise ValueError("serve mode has one explorer; set `rollout.engines` in place of `rollout.explorers`")
        if self.mode == "serve" and self.sync.max_staleness < self.sync.interval - 1:
            raise ValueError("`sync.max_staleness` must be at least `sync.interval - 1`")
        scores_tasks = self.eval or (self.train_sources and self.algorithm.uses_rewards)
        if scores_tasks and not self.rewards and self.rollout.workflow in ("single_turn", "tools"):
            raise ValueError("the key 'rewards' is missing; it should list at least one function")
        if self.mode == "train" and "eval" in self.buffer.tables:
            raise ValueError("`buffer.tables` names 'eval', which holds evaluation data and is never trained on")
        if self.mode == "train" and (self.buffer.capacity or self.tasks.per_step) < self.tasks.per_step:
            raise ValueError("`buffer.capacity` is below `tasks.per_step`, so a batch could never fill")
        labels = [reward.label for reward in self.rewards]
        if twice := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f"two rewards are called '{twice}'; give one a `name`")
        devices = {self.model.device, *self.rollout.devices, *self.trainer.devices}
        if self.deterministic and (self.model.dtype == "bfloat16" or devices - {"auto", "cpu"}):
            raise ValueError("`deterministic` needs `model.device: cpu` and `model.dtype: float32`")
        if self.deterministic and self.rollout.engine != "torch":
            raise ValueError("`deterministic` needs `rollout.engine: torch`")
        if self.model.quantize and self.rollout.engine != "torch":
            raise ValueError(
                "`model.quantize` needs `rollout.engine: torch`, since vLLM would not sample from the same "
                "quantized weights that the trainer scores with"
            )
        hottest = max(self.rollout.temperature, self.eval.temperature if self.eval else 0)
        if self.rollout.engine == "vllm" and hottest > 2:
            raise ValueError("vLLM takes no temperature above 2")
        if self.takes_turns_on_gpu and self.overlaps:
            raise ValueError(
                "with `rollout.vllm.sleep`, sampling and training take turns. That rules out serve mode, "
                "async mode, `sync.offset` and a `sync.interval` above 1"
            )
        if self.deterministic and self.is_async:
            raise ValueError("`deterministic` needs a fixed schedule; in async mode, timing decides the batches")
        return self

    @model_validator(mode="after")
    def _fits_the_algorithm(self) -> Self:
        algorithm = self.algorithm
        if self.mode == "eval" and not self.eval:
            raise ValueError("there are no held-out tasks; give some, as in eval.path=test.jsonl")
        if self.mode == "serve" and algorithm.is_supervised:
            raise ValueError(f"`{algorithm.name}` learns from files, not from feedback")
        if self.train_sources and self.rollout.samples < 2 and (algorithm.compares or algorithm.dynamic_sampling):
            raise ValueError(f"`{algorithm.name}` compares replies to a task, so `rollout.samples` must be at least 2")
        imitates = any(source.demonstrations for source in self.train_sources)
        if self.train_sources and not algorithm.is_supervised and imitates != bool(algorithm.sft_weight):
            raise ValueError("`mix` needs one of `tasks.sets` with `demonstrations: true`, and such a set needs `mix`")
        return self

    def on_device(self, device: str) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"device": device})})

    def with_own_device(self, device: str) -> Self:
        """The config for a process on one of `rollout.devices` or `trainer.devices`. It still places the others."""
        default = [self.model.device]
        rollout = self.rollout.model_copy(update={"devices": self.rollout.devices or default})
        trainer = self.trainer
        if trainer.count == 1:
            trainer = trainer.model_copy(update={"devices": trainer.devices or default})
        return self.on_device(device).model_copy(update={"rollout": rollout, "trainer": trainer})

    @property
    def takes_turns_on_gpu(self) -> bool:
        return self.rollout.engine == "vllm" and self.rollout.vllm.sleep

    @property
    def train_sources(self) -> list[Source]:
        if self.mode not in ("both", "explore"):
            return []
        sources = [each.under(self.tasks) for each in self.tasks.sets or [self.tasks] if each.origin]
        if self.algorithm.is_supervised:
            return [each.model_copy(update={"demonstrations": True}) for each in sources]
        return sources

    @property
    def eval_sources(self) -> list[Source]:
        if not self.eval:
            return []
        sources = [each.under(self.eval, self.tasks) for each in self.eval.sets or [self.eval]]
        fixed = {"demonstrations": False}
        return [each.model_copy(update=fixed | {"limit": each.limit or self.eval.limit}) for each in sources]

    @property
    def is_async(self) -> bool:
        return self.mode == "both" and self.sync.mode == "async" and not self.algorithm.is_supervised

    @property
    def overlaps(self) -> bool:
        """Whether sampling and training go on at the same time, rather than take turns."""
        ahead = self.sync.max_staleness if self.is_async else self.sync.offset
        return self.mode == "serve" or (self.mode == "both" and (self.sync.interval > 1 or ahead > 0))

    @property
    def trains(self) -> bool:
        return self.mode not in ("explore", "eval")

    @property
    def tokenizes_in_buffer(self) -> bool:
        """Whether the buffer turns the rows of SFT or DPO into groups itself.

        It needs a trainer, whose tokenizer it takes. And it runs no code of the user's, or of the model's.
        """
        runs_code = self.model.trust_remote_code or any(source.map for source in self.train_sources)
        return self.algorithm.is_supervised and self.trains and bool(self.train_sources) and not runs_code

    @property
    def samples_tasks(self) -> bool:
        """Whether the run has tasks for explorers and workers."""
        return self.eval is not None or (bool(self.train_sources) and not self.tokenizes_in_buffer)

    @property
    def workers(self) -> int:
        return self.rollout.workers or self.rollout.explorers + 1
