import pytest

from tercet.config import load_config, save_config
from tercet.errors import TercetError
from tercet.schedule import Schedule


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.sampels=4", "unknown key 'rollout.sampels'. Did you mean 'samples'?"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("chat_template_kwargs={}", "Did you mean 'model.chat_template_kwargs'?"),
        ("rewards.0.wieght=2", "unknown key 'rewards.0.wieght'. Did you mean 'weight'?"),
        ("algorithm.name=gpro", "Did you mean 'grpo'?"),
        ("rollout.top_k=2", "samples from the whole distribution"),
        ("rollout.top_p=0.5", "samples from the whole distribution"),
        ("steps=many", "'steps' is 'many'"),
        ("steps=true", "not a true-or-false setting"),
        ("rollout.max_sequences=0", "'rollout.max_sequences': it should be `auto` or a whole number from 1 up, not 0"),
        ("optimizer.micro_batch_tokens=lots", "it should be `auto` or a whole number from 1 up, not 'lots'"),
        ("optimizer.lr=.nan", "finite"),
        ("rollout.samples=1", "must be at least 2"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("model=gpt2", "'model' should hold `key: value` settings"),
        ("rewards=[math, math]", "two rewards are called 'math'"),
        ("rewards.3.fn=math", "names no setting"),
        ("sync={mode: async, offset: 1}", "set `max_staleness`"),
        ("sync={mode: async, interval: 4}", "at least `interval - 1`"),
        ("tasks.path=null", "'tasks.path' is missing"),
        ("rewards=[]", "'rewards' is missing"),
        ("steps", "should be key=value"),
    ],
)
def test_a_bad_setting_is_named(project, override, message):
    with pytest.raises(TercetError) as raised:
        project.config(override)
    assert message in str(raised.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold `key: value` settings"),
        ("steps: 1\nsteps: 2\n", "line 2: 'steps' is given twice"),
        ("steps: [1\n", "line 2"),
        ("steps: 1\n", "the key 'model' is missing"),
        ("a: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (BOMB, "more than 10,000 values"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_cause(project, text, message):
    project.write("config.yaml", text)
    with pytest.raises(TercetError) as raised:
        project.config()
    assert message in str(raised.value)


def test_paths_follow_the_file_and_overrides_follow_the_working_folder(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = project.config("run_dir=elsewhere", "eval.path=test.jsonl", "model.path=org/name")
    assert config.tasks.path == project.folder / "train.jsonl"
    assert config.rewards[0].fn == f"{project.folder}/rewards.py:score"
    assert config.run_dir == tmp_path / "elsewhere"
    assert config.eval.path == project.folder / "test.jsonl"  # not in the working folder
    assert config.model.path == "org/name"


def test_overrides_are_typed_and_one_length_replaces_the_other(project):
    config = project.config("optimizer.lr=2e-5", "epochs=3", "rewards.0.weight=0.5")
    assert (config.optimizer.lr, config.epochs, config.steps, config.rewards[0].weight) == (2e-5, 3, None, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(project, encoding):
    expected = project.config()
    project.config_file.write_bytes(project.config_file.read_text().replace("\n", "\r\n").encode(encoding))
    assert project.config() == expected


def test_a_saved_config_loads_as_itself(project):
    config = project.config("eval.path=test.jsonl", "model.chat_template_kwargs.enable_thinking=false")
    config.run_dir.mkdir()
    save_config(config)
    assert load_config(config.run_dir / "config.resolved.yaml") == config


@pytest.mark.parametrize(
    ("interval", "offset", "versions"),
    [(1, 0, "0123456"), (1, 1, "0012345"), (2, 0, "0022446"), (2, 1, "0002244")],
)
def test_the_fixed_schedule(project, interval, offset, versions):
    schedule = Schedule(project.config(f"sync.interval={interval}", f"sync.offset={offset}"), steps=7)
    assert "".join(str(schedule.version_for(step)) for step in range(1, 8)) == versions


def test_the_start_evaluated_steps_and_the_end_are_always_published(project):
    schedule = Schedule(project.config("sync.interval=4", "eval.path=test.jsonl", "eval.every=3"), steps=7)
    assert [step for step in range(8) if schedule.publishes(step)] == [0, 3, 4, 6, 7]
