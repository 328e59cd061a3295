config:
  base:
    run_dir: run
    model:
      path: some/model
      lora: {}
    tasks: {path: train.jsonl}
    eval: {path: test.jsonl}
    rewards:
    - {fn: 'code.py:reward'}
    filters:
    - {fn: 'code.py:keep'}
    shaping:
    - {fn: 'code.py:shape'}
    serve:
      auto_commit: {episodes: 8, every_s: 60}
  keys:
    run_dir:
    - [run_dir="text"]
    mode:
    - [mode="both"]
    - [mode="explore"]
    - [mode="train"]
    - [mode="serve"]
    - [mode="eval"]
    seed:
    - [seed=0]
    steps:
    - [steps=null]
    - [steps=1]
    - [steps=1073741824]
    epochs:
    - [epochs=null]
    - [epochs=1]
    - [epochs=1048576]
    deterministic:
    - [deterministic=false]
    - [deterministic=true]
    stall_timeout_s:
    - [stall_timeout_s=3600.0]
    - [stall_timeout_s=0.5]
    model.path:
    - [model.path="text"]
    model.dtype:
    - [model.dtype="auto"]
    - [model.dtype="float32"]
    - [model.dtype="bfloat16"]
    model.device:
    - [model.device="auto"]
    - [model.device="cpu"]
    - [model.device="mps"]
    - [model.device="cuda"]
    - ['model.device="cuda:1"']
    model.trust_remote_code:
    - [model.trust_remote_code=false]
    - [model.trust_remote_code=true]
    model.chat_template_kwargs:
    - ['model.chat_template_kwargs={}']
    - ['model.chat_template_kwargs={"keyword": [1, "two", null]}']
    model.lora.rank:
    - [model.lora.rank=16]
    - [model.lora.rank=1]
    - [model.lora.rank=4096]
    model.lora.alpha:
    - [model.lora.alpha=32]
    - [model.lora.alpha=1]
    model.lora.targets:
    - ['model.lora.targets=[]']
    - ['model.lora.targets=["text"]']
    model.lora:
    - [model.lora=null]
    tasks.path:
    - [tasks.path=null, mode=train, tasks.path=null]
    - [tasks.path="text"]
    tasks.dataset:
    - [tasks.dataset=null]
    - [tasks.path=null, mode=train, tasks.dataset="text"]
    tasks.subset:
    - [tasks.subset=null]
    - [tasks.subset="text"]
    tasks.split:
    - [tasks.split=null]
    - [tasks.split="text"]
    tasks.reasoning_gym:
    - [tasks.reasoning_gym=null]
    - [tasks.path=null, mode=train, tasks.reasoning_gym="text"]
    tasks.args:
    - ['tasks.args={}']
    - ['tasks.args={"keyword": [1, "two", null]}']
    tasks.limit:
    - [tasks.limit=null]
    - [tasks.limit=1]
    tasks.prompt:
    - [tasks.prompt=null]
    - [tasks.prompt="text"]
    tasks.answer:
    - [tasks.answer=null]
    - [tasks.answer="text"]
    tasks.map:
    - [tasks.map=null]
    - ['tasks.map="code.py:prepare"']
    tasks.system:
    - [tasks.system=null]
    - [tasks.system="text"]
    tasks.template:
    - [tasks.template=null]
    - ['tasks.template="Solve: {{ question }}"']
    tasks.name:
    - [tasks.name=null]
    - [tasks.name="text"]
    tasks.weight:
    - [tasks.weight=null]
    - [tasks.weight=0.5]
    - [tasks.weight=1000000000000.0]
    tasks.demonstrations:
    - [tasks.demonstrations=false]
    - [tasks.path=null, mode=train, tasks.demonstrations=true]
    tasks.sets.0.path:
    - [tasks.path=null, 'tasks.sets=[{dataset: some/data}]', tasks.sets.0.path=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.path="text"]
    tasks.sets.0.dataset:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.dataset=null]
    - [tasks.path=null, 'tasks.sets=[{}]', tasks.sets.0.dataset="text"]
    tasks.sets.0.subset:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.subset=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.subset="text"]
    tasks.sets.0.split:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.split=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.split="text"]
    tasks.sets.0.reasoning_gym:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.reasoning_gym=null]
    - [tasks.path=null, 'tasks.sets=[{}]', tasks.sets.0.reasoning_gym="text"]
    tasks.sets.0.args:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', 'tasks.sets.0.args={}']
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', 'tasks.sets.0.args={"keyword": [1, "two", null]}']
    tasks.sets.0.limit:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.limit=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.limit=1]
    tasks.sets.0.prompt:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.prompt=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.prompt="text"]
    tasks.sets.0.answer:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.answer=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.answer="text"]
    tasks.sets.0.map:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.map=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', 'tasks.sets.0.map="code.py:prepare"']
    tasks.sets.0.system:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.system=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.system="text"]
    tasks.sets.0.template:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.template=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', 'tasks.sets.0.template="Solve: {{ question }}"']
    tasks.sets.0.name:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.name=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.name="text"]
    tasks.sets.0.weight:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.weight=null]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.weight=0.5]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.weight=1000000000000.0]
    tasks.sets.0.demonstrations:
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}]', tasks.sets.0.demonstrations=false]
    - [tasks.path=null, 'tasks.sets=[{path: a.jsonl}, {path: b.jsonl, demonstrations: true}]', algorithm.name=mix, tasks.sets.0.demonstrations=true]
    tasks.sets:
    - ['tasks.sets=[]']
    tasks.chat:
    - [tasks.chat=true]
    - [tasks.chat=false]
    tasks.per_step:
    - [tasks.per_step=4]
    - [tasks.per_step=1]
    - [tasks.per_step=10000]
    tasks.shuffle:
    - [tasks.shuffle=true]
    - [tasks.shuffle=false]
    tasks.target_pass_rate:
    - [tasks.target_pass_rate=null]
    - [tasks.target_pass_rate=0.5]
    tasks.pass_reward:
    - [tasks.pass_reward=1.0]
    - [tasks.pass_reward=0.5]
    tasks.max_prompt_tokens:
    - [tasks.max_prompt_tokens=null]
    - [tasks.max_prompt_tokens=1]
    eval.path:
    - [eval.path=null, eval.dataset=some/data, eval.path=null]
    - [eval.path="text"]
    eval.dataset:
    - [eval.dataset=null]
    - [eval.path=null, eval.dataset="text"]
    eval.subset:
    - [eval.subset=null]
    - [eval.subset="text"]
    eval.split:
    - [eval.split=null]
    - [eval.split="text"]
    eval.reasoning_gym:
    - [eval.reasoning_gym=null]
    - [eval.path=null, eval.reasoning_gym="text"]
    eval.args:
    - ['eval.args={}']
    - ['eval.args={"keyword": [1, "two", null]}']
    eval.limit:
    - [eval.limit=null]
    - [eval.limit=1]
    eval.prompt:
    - [eval.prompt=null]
    - [eval.prompt="text"]
    eval.answer:
    - [eval.answer=null]
    - [eval.answer="text"]
    eval.map:
    - [eval.map=null]
    - ['eval.map="code.py:prepare"']
    eval.system:
    - [eval.system=null]
    - [eval.system="text"]
    eval.template:
    - [eval.template=null]
    - ['eval.template="Solve: {{ question }}"']
    eval.name:
    - [eval.name=null]
    - [eval.name="text"]
    eval.weight:
    - [eval.weight=null]
    - [eval.weight=0.5]
    - [eval.weight=1000000000000.0]
    eval.demonstrations:
    - [eval.demonstrations=false]
    - [eval.demonstrations=true]
    eval.sets.0.path:
    - [eval.path=null, 'eval.sets=[{dataset: some/data}]', eval.sets.0.path=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.path="text"]
    eval.sets.0.dataset:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.dataset=null]
    - [eval.path=null, 'eval.sets=[{}]', eval.sets.0.dataset="text"]
    eval.sets.0.subset:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.subset=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.subset="text"]
    eval.sets.0.split:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.split=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.split="text"]
    eval.sets.0.reasoning_gym:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.reasoning_gym=null]
    - [eval.path=null, 'eval.sets=[{}]', eval.sets.0.reasoning_gym="text"]
    eval.sets.0.args:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', 'eval.sets.0.args={}']
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', 'eval.sets.0.args={"keyword": [1, "two", null]}']
    eval.sets.0.limit:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.limit=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.limit=1]
    eval.sets.0.prompt:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.prompt=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.prompt="text"]
    eval.sets.0.answer:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.answer=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.answer="text"]
    eval.sets.0.map:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.map=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', 'eval.sets.0.map="code.py:prepare"']
    eval.sets.0.system:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.system=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.system="text"]
    eval.sets.0.template:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.template=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', 'eval.sets.0.template="Solve: {{ question }}"']
    eval.sets.0.name:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.name=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.name="text"]
    eval.sets.0.weight:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.weight=null]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.weight=0.5]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.weight=1000000000000.0]
    eval.sets.0.demonstrations:
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.demonstrations=false]
    - [eval.path=null, 'eval.sets=[{path: a.jsonl}]', eval.sets.0.demonstrations=true]
    eval.sets:
    - ['eval.sets=[]']
    eval.every:
    - [eval.every=null]
    - [eval.every=1]
    eval.samples:
    - [eval.samples=1]
    - [eval.samples=1024]
    eval.temperature:
    - [eval.temperature=0.0]
    - [eval.temperature=0.5]
    - [eval.temperature=0]
    - [eval.temperature=100.0]
    eval:
    - [eval=null]
    rewards.0.fn:
    - [rewards.0.fn="text"]
    rewards.0.args:
    - ['rewards.0.args={}']
    - ['rewards.0.args={"keyword": [1, "two", null]}']
    rewards.0.weight:
    - [rewards.0.weight=1.0]
    - [rewards.0.weight=0.5]
    - [rewards.0.weight=-1000000.0]
    - [rewards.0.weight=1000000.0]
    rewards.0.name:
    - [rewards.0.name=null]
    - [rewards.0.name="text"]
    rewards:
    - ['rollout.workflow=code.py:workflow', 'rewards=[]']
    - ['rewards=["code.py:reward"]']
    filters.0.fn:
    - [filters.0.fn="text"]
    filters.0.args:
    - ['filters.0.args={}']
    - ['filters.0.args={"keyword": [1, "two", null]}']
    filters:
    - ['filters=[]']
    - ['filters=["code.py:keep"]']
    shaping.0.fn:
    - [shaping.0.fn="text"]
    shaping.0.args:
    - ['shaping.0.args={}']
    - ['shaping.0.args={"keyword": [1, "two", null]}']
    shaping:
    - ['shaping=[]']
    - ['shaping=["code.py:shape"]']
    rollout.engine:
    - [rollout.engine="torch"]
    - [rollout.engine="vllm"]
    rollout.samples:
    - [rollout.samples=8]
    - [tasks.path=null, mode=train, rollout.samples=1]
    - [rollout.samples=1024]
    rollout.max_new_tokens:
    - [rollout.max_new_tokens=256]
    - [rollout.max_new_tokens=1]
    - [rollout.max_new_tokens=1048576]
    rollout.temperature:
    - [rollout.temperature=1.0]
    - [rollout.temperature=0.51]
    - [rollout.temperature=0.01]
    - [rollout.temperature=100.0]
    rollout.workflow:
    - [rollout.workflow="single_turn"]
    - [rollout.workflow="tools"]
    - [rollout.workflow="environment"]
    - [rollout.workflow="gymnasium"]
    - ['rollout.workflow="code.py:workflow"']
    rollout.workflow_args:
    - ['rollout.workflow_args={}']
    - ['rollout.workflow_args={"keyword": [1, "two", null]}']
    rollout.timeout_s:
    - [rollout.timeout_s=600.0]
    - [rollout.timeout_s=0.5]
    rollout.max_sequences:
    - [rollout.max_sequences=64]
    - [rollout.max_sequences=1]
    rollout.engines:
    - [rollout.engines=1]
    - [rollout.engines=64]
    rollout.devices:
    - ['rollout.devices=[]']
    - ['rollout.devices=["auto"]']
    - ['rollout.devices=["cpu"]']
    - ['rollout.devices=["mps"]']
    - ['rollout.devices=["cuda"]']
    - ['rollout.devices=["cuda:1"]']
    rollout.explorers:
    - [rollout.explorers=1]
    - [rollout.explorers=64]
    rollout.workers:
    - [rollout.workers=null]
    - [rollout.workers=1]
    - [rollout.workers=256]
    rollout.vllm.python:
    - [rollout.vllm.python=null]
    - [rollout.vllm.python="text"]
    rollout.vllm.devices:
    - ['rollout.vllm.devices=[]']
    - ['rollout.vllm.devices=[[0]]']
    rollout.vllm.urls:
    - ['rollout.vllm.urls=[]']
    - ['rollout.vllm.urls=["http://127.0.0.1:8000"]']
    rollout.vllm.memory_fraction:
    - [rollout.vllm.memory_fraction=null]
    - [rollout.vllm.memory_fraction=0.5]
    - [rollout.vllm.memory_fraction=1]
    rollout.vllm.sleep:
    - [rollout.vllm.sleep=false]
    - [rollout.vllm.sleep=true]
    rollout.vllm.context:
    - [rollout.vllm.context=null]
    - [rollout.vllm.context=2]
    rollout.vllm.args:
    - ['rollout.vllm.args=[]']
    - ['rollout.vllm.args=["text"]']
    rollout.vllm.start_timeout_s:
    - [rollout.vllm.start_timeout_s=900.0]
    - [rollout.vllm.start_timeout_s=0.5]
    algorithm.name:
    - [algorithm.name="grpo"]
    - [algorithm.name="dr_grpo"]
    - [algorithm.name="dapo"]
    - [algorithm.name="gspo"]
    - [algorithm.name="cispo"]
    - [algorithm.name="sapo"]
    - [algorithm.name="rloo"]
    - [algorithm.name="reinforce_pp"]
    - [algorithm.name="opmd"]
    - [algorithm.name="ppo"]
    - [algorithm.name="multi_step_grpo"]
    - [algorithm.name="raft"]
    - [algorithm.name=distill, algorithm.teacher=some/teacher, algorithm.name="distill"]
    - [algorithm.name="sft"]
    - [algorithm.name="dpo"]
    - [tasks.path=null, mode=train, algorithm.name="mix"]
    algorithm.advantage:
    - [algorithm.advantage="standardized"]
    - [algorithm.advantage="centered"]
    - [algorithm.advantage="leave_one_out"]
    - [algorithm.advantage="soft_value"]
    - [algorithm.advantage="best"]
    - [algorithm.advantage="returns"]
    - [algorithm.advantage="gae"]
    - [algorithm.name=distill, algorithm.teacher=some/teacher, algorithm.advantage="teacher"]
    - [algorithm.advantage="demonstration"]
    - [algorithm.advantage="preference"]
    - ['algorithm.advantage="code.py:part"']
    algorithm.loss:
    - [algorithm.loss="clip"]
    - [algorithm.loss="sequence_mean_clip"]
    - [algorithm.loss="sequence_clip"]
    - [algorithm.loss="cispo"]
    - [algorithm.loss="sapo"]
    - [algorithm.loss="opmd"]
    - [algorithm.loss="likelihood"]
    - ['algorithm.loss="code.py:part"']
    algorithm.aggregation:
    - [algorithm.aggregation="token_mean"]
    - [algorithm.aggregation="episode_mean"]
    - [algorithm.aggregation="episode_sum"]
    - [algorithm.aggregation="constant"]
    - ['algorithm.aggregation="code.py:part"']
    algorithm.clip_low:
    - [algorithm.clip_low=0.2]
    - [algorithm.clip_low=0.5]
    - [algorithm.clip_low=0]
    - [algorithm.clip_low=1]
    algorithm.clip_high:
    - [algorithm.clip_high=0.2]
    - [algorithm.clip_high=0.5]
    - [algorithm.clip_high=0]
    algorithm.sampler_correction:
    - [algorithm.sampler_correction=true]
    - [algorithm.sampler_correction=false]
    algorithm.importance_cap:
    - [algorithm.importance_cap=2.0]
    - [algorithm.importance_cap=1.5]
    - [algorithm.importance_cap=1]
    algorithm.kl_loss:
    - [algorithm.kl_loss=0.0]
    - [algorithm.kl_loss=0.5]
    - [algorithm.kl_loss=0]
    algorithm.kl_loss_estimator:
    - [algorithm.kl_loss_estimator="k3"]
    - [algorithm.kl_loss_estimator="k1"]
    - [algorithm.kl_loss_estimator="k2"]
    - ['algorithm.kl_loss_estimator="code.py:part"']
    algorithm.kl_loss_weighted:
    - [algorithm.kl_loss_weighted=true]
    - [algorithm.kl_loss_weighted=false]
    algorithm.kl_penalty:
    - [algorithm.kl_penalty=0.0]
    - [algorithm.kl_penalty=0.5]
    - [algorithm.kl_penalty=0]
    algorithm.kl_penalty_estimator:
    - [algorithm.kl_penalty_estimator="k1"]
    - [algorithm.kl_penalty_estimator="k2"]
    - [algorithm.kl_penalty_estimator="k3"]
    - ['algorithm.kl_penalty_estimator="code.py:part"']
    algorithm.entropy_bonus:
    - [algorithm.entropy_bonus=0.0]
    - [algorithm.entropy_bonus=0.5]
    - [algorithm.entropy_bonus=0]
    algorithm.passes:
    - [algorithm.passes=1]
    - [algorithm.passes=1000]
    algorithm.minibatches:
    - [algorithm.minibatches=1]
    - [algorithm.minibatches=10000]
    algorithm.dynamic_sampling:
    - [algorithm.dynamic_sampling=false]
    - [algorithm.dynamic_sampling=true]
    algorithm.refills:
    - [algorithm.refills=0]
    - [algorithm.refills=100]
    algorithm.overlong:
    - [algorithm.overlong=0.0]
    - [algorithm.overlong=0.5]
    - [algorithm.overlong=0]
    - [algorithm.overlong=1]
    algorithm.gamma:
    - [algorithm.gamma=1.0]
    - [algorithm.gamma=0.5]
    - [algorithm.gamma=0]
    - [algorithm.gamma=1]
    algorithm.gae_lambda:
    - [algorithm.gae_lambda=0.95]
    - [algorithm.gae_lambda=0.5]
    - [algorithm.gae_lambda=0]
    - [algorithm.gae_lambda=1]
    algorithm.value_weight:
    - [algorithm.value_weight=0.1]
    - [algorithm.value_weight=0.5]
    - [algorithm.value_weight=0]
    algorithm.value_clip:
    - [algorithm.value_clip=0.2]
    - [algorithm.value_clip=0.5]
    algorithm.value_lr:
    - [algorithm.value_lr=0.0001]
    - [algorithm.value_lr=0.5]
    - [algorithm.value_lr=0]
    algorithm.tau:
    - [algorithm.tau=1.0]
    - [algorithm.tau=0.5]
    algorithm.sapo_positive:
    - [algorithm.sapo_positive=1.0]
    - [algorithm.sapo_positive=0.5]
    algorithm.sapo_negative:
    - [algorithm.sapo_negative=1.05]
    - [algorithm.sapo_negative=0.5]
    algorithm.dpo_beta:
    - [algorithm.dpo_beta=0.1]
    - [algorithm.dpo_beta=0.5]
    algorithm.sft_weight:
    - [algorithm.sft_weight=0.0]
    - [tasks.path=null, mode=train, algorithm.sft_weight=0.5]
    - [algorithm.sft_weight=0]
    - [tasks.path=null, mode=train, algorithm.sft_weight=1]
    algorithm.teacher:
    - [algorithm.teacher=null]
    - [algorithm.name=distill, algorithm.teacher=some/teacher, algorithm.teacher="text"]
    algorithm:
    - [algorithm="grpo"]
    optimizer.lr:
    - [optimizer.lr=1e-06]
    - [optimizer.lr=0.5]
    - [optimizer.lr=0]
    optimizer.warmup_steps:
    - [optimizer.warmup_steps=0]
    optimizer.decay:
    - [optimizer.decay="none"]
    - [optimizer.decay="linear"]
    - [optimizer.decay="cosine"]
    optimizer.min_lr:
    - [optimizer.min_lr=0.0]
    - [optimizer.min_lr=0.5]
    - [optimizer.min_lr=0]
    optimizer.gradient_checkpointing:
    - [optimizer.gradient_checkpointing=false]
    - [optimizer.gradient_checkpointing=true]
    optimizer.betas:
    - ['optimizer.betas=[0.9, 0.999]']
    - ['optimizer.betas=[0, 0]']
    optimizer.weight_decay:
    - [optimizer.weight_decay=0.0]
    - [optimizer.weight_decay=0.5]
    - [optimizer.weight_decay=0]
    optimizer.max_grad_norm:
    - [optimizer.max_grad_norm=1.0]
    - [optimizer.max_grad_norm=0.5]
    optimizer.micro_batch_tokens:
    - [optimizer.micro_batch_tokens=1536]
    - [optimizer.micro_batch_tokens=1]
    trainer.ranks:
    - [trainer.ranks=null]
    - [trainer.ranks=1]
    - [trainer.ranks=64]
    trainer.devices:
    - ['trainer.devices=[]']
    - ['trainer.devices=["auto"]']
    - ['trainer.devices=["cpu"]']
    - ['trainer.devices=["mps"]']
    - ['trainer.devices=["cuda"]']
    - ['trainer.devices=["cuda:1"]']
    sync.mode:
    - [sync.mode="fixed"]
    - [sync.mode="async"]
    sync.interval:
    - [sync.interval=1]
    - [sync.interval=10000]
    sync.offset:
    - [sync.offset=0]
    - [sync.offset=10000]
    sync.max_staleness:
    - [sync.max_staleness=2]
    - [sync.max_staleness=0]
    - [sync.max_staleness=10000]
    sync.delta:
    - [sync.delta=false]
    - [sync.delta=true]
    sync.full_every:
    - [sync.full_every=20]
    - [sync.full_every=1]
    - [sync.full_every=200]
    checkpoint.every:
    - [checkpoint.every=10]
    - [checkpoint.every=1]
    checkpoint.keep:
    - [checkpoint.keep=2]
    - [checkpoint.keep=1]
    buffer.url:
    - [buffer.url=null]
    - ['buffer.url="postgres://user@host/database"']
    - ['buffer.url="postgresql://user@host/database"']
    - ['buffer.url="postgresql+psycopg://user@host/database"']
    buffer.retention:
    - [buffer.retention=null]
    - [buffer.retention=0]
    buffer.capacity:
    - [buffer.capacity=null]
    - [buffer.capacity=1]
    buffer.vocab_size:
    - [buffer.vocab_size=null]
    - [buffer.vocab_size=1]
    buffer.source:
    - [buffer.source=null]
    - [buffer.source="text"]
    buffer.tables:
    - ['buffer.tables={"train": 1.0}']
    - ['buffer.tables={"rl": 3, "sft": 1}']
    buffer.policy:
    - [buffer.policy="fifo"]
    - [buffer.policy="replay"]
    - [buffer.policy="priority"]
    buffer.max_uses:
    - [buffer.max_uses=4]
    - [buffer.max_uses=1]
    - [buffer.max_uses=1073741824]
    monitor.backends:
    - ['monitor.backends=["tensorboard"]']
    - ['monitor.backends=[]']
    - ['monitor.backends=["wandb"]']
    - ['monitor.backends=["mlflow"]']
    monitor.project:
    - [monitor.project="tercet"]
    - [monitor.project="text"]
    monitor.name:
    - [monitor.name=null]
    - [monitor.name="text"]
    monitor.prometheus:
    - [monitor.prometheus=false]
    - [monitor.prometheus=true]
    monitor.mute:
    - ['monitor.mute=[]']
    - ['monitor.mute=["no_signal"]']
    - ['monitor.mute=["truncated"]']
    - ['monitor.mute=["entropy"]']
    - ['monitor.mute=["gap"]']
    - ['monitor.mute=["trainer_idle"]']
    - ['monitor.mute=["explorer_idle"]']
    serve.host:
    - [serve.host="127.0.0.1"]
    - [serve.host="text"]
    serve.port:
    - [serve.port=0]
    - [serve.port=65535]
    serve.tls_cert:
    - [serve.tls_cert=null]
    - [serve.tls_cert=cert.pem, serve.tls_key=key.pem, serve.tls_cert="text"]
    serve.tls_key:
    - [serve.tls_key=null]
    - [serve.tls_cert=cert.pem, serve.tls_key=key.pem, serve.tls_key="text"]
    serve.model_name:
    - [serve.model_name=null]
    - [serve.model_name="text"]
    serve.max_pending:
    - [serve.max_pending=1024]
    - [serve.max_pending=1]
    serve.max_body_bytes:
    - [serve.max_body_bytes=8388608]
    - [serve.max_body_bytes=1024]
    - [serve.max_body_bytes=67108864]
    serve.expire_s:
    - [serve.expire_s=86400.0]
    - [serve.expire_s=0.5]
    serve.group_size:
    - [serve.group_size=1]
    serve.group_timeout_s:
    - [serve.group_timeout_s=300.0]
    - [serve.group_timeout_s=0.5]
    serve.baseline:
    - [serve.baseline=null]
    - [serve.baseline=0.5]
    - [serve.baseline=-1000000000000000.0]
    - [serve.baseline=1000000000000000.0]
    serve.sampling.temperature:
    - [serve.sampling.temperature=null]
    - [serve.sampling.temperature=0.51]
    - [serve.sampling.temperature=0.01]
    - [serve.sampling.temperature=100.0]
    serve.sampling.top_p:
    - [serve.sampling.top_p=null]
    - [serve.sampling.top_p=0.5]
    - [serve.sampling.top_p=1]
    serve.sampling.top_k:
    - [serve.sampling.top_k=null]
    - [serve.sampling.top_k=0]
    serve.auto_commit.episodes:
    - [serve.auto_commit.episodes=null]
    - [serve.auto_commit.episodes=1]
    serve.auto_commit.every_s:
    - [serve.auto_commit.every_s=null]
    - [serve.auto_commit.every_s=0.5]
    serve.auto_commit:
    - [serve.auto_commit=null]
commands:
  tercet:
    arguments: []
    flags:
      --version:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
  tercet init:
    arguments:
    - name: directory
      required: true
      many: false
      choices: []
    flags: {}
  tercet check:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags: {}
  tercet run:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags: {}
  tercet serve:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags: {}
  tercet query:
    arguments:
    - name: target
      required: true
      many: false
      choices: []
    - name: operation
      required: true
      many: false
      choices: []
    - name: body
      required: false
      many: false
      choices: []
    flags: {}
  tercet eval:
    arguments:
    - name: target
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --step:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: null
      --json:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
  tercet export:
    arguments:
    - name: run_dir
      required: true
      many: false
      choices: []
    - name: out
      required: true
      many: false
      choices: []
    flags:
      --step:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: null
      --merge:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
      --dtype:
        required: false
        many: false
        choices: [float32, bfloat16]
        takes_value: true
        variable: null
  tercet status:
    arguments:
    - name: run_dir
      required: true
      many: false
      choices: []
    flags:
      --json:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
  tercet ui:
    arguments:
    - name: run_dirs
      required: true
      many: true
      choices: []
    flags:
      --port:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: null
  tercet leaks:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --part:
        required: false
        many: true
        choices: []
        takes_value: true
        variable: null
      --repeats:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: null
      --json:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
  tercet dump:
    arguments:
    - name: run_dir
      required: true
      many: false
      choices: []
    flags: {}
  tercet buffer:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --listen:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_LISTEN
      --redis:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_REDIS
      --stop-redis:
        required: false
        many: false
        choices: []
        takes_value: false
        variable: null
  tercet trainer:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --listen:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_LISTEN
      --buffer:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_BUFFER
      --redis:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_REDIS
      --advertise:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_ADVERTISE
  tercet explorer:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --listen:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_LISTEN
      --buffer:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_BUFFER
      --redis:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_REDIS
      --advertise:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_ADVERTISE
  tercet worker:
    arguments:
    - name: config
      required: true
      many: false
      choices: []
    - name: overrides
      required: false
      many: true
      choices: []
    flags:
      --redis:
        required: false
        many: false
        choices: []
        takes_value: true
        variable: TERCET_REDIS
python:
  AsyncBufferReader:
    bases: []
  AsyncBufferReader.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: address, kind: positional_or_keyword, required: true}
    - {name: tables, kind: positional_or_keyword, required: true}
    - {name: name, kind: keyword_only, required: true}
    - {name: batch_size, kind: keyword_only, required: false}
    - {name: policy, kind: keyword_only, required: false}
    - {name: max_uses, kind: keyword_only, required: false}
  AsyncBufferReader.read:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: size, kind: positional_or_keyword, required: false}
    - {name: timeout_s, kind: keyword_only, required: false}
  AsyncBufferReader.acknowledge:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: batch, kind: positional_or_keyword, required: true}
  AsyncBufferReader.__aiter__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferReader.close:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferReader.__aenter__:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferReader.__aexit__:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: _, kind: var_positional, required: false}
  AsyncBufferWriter:
    bases: []
  AsyncBufferWriter.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: address, kind: positional_or_keyword, required: true}
    - {name: table, kind: positional_or_keyword, required: true}
    - {name: hold_s, kind: keyword_only, required: false}
  AsyncBufferWriter.acquire:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferWriter.release:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferWriter.write:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: data, kind: positional_or_keyword, required: true}
    - {name: timeout_s, kind: keyword_only, required: false}
  AsyncBufferWriter.close:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferWriter.__aenter__:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncBufferWriter.__aexit__:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: _, kind: var_positional, required: false}
  AsyncClient:
    bases: [AsyncOpenAI]
  AsyncClient.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: base_url, kind: positional_or_keyword, required: true}
    - {name: token, kind: keyword_only, required: false}
    - {name: options, kind: var_keyword, required: false}
  AsyncClient.feedback:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: reward, kind: positional_or_keyword, required: true}
    - {name: msg_ids, kind: positional_or_keyword, required: true}
    - {name: task_id, kind: positional_or_keyword, required: false}
    - {name: run_id, kind: positional_or_keyword, required: false}
  AsyncClient.commit:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncClient.metrics:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  AsyncClient.wait_for_version:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: version, kind: positional_or_keyword, required: false}
    - {name: timeout_s, kind: keyword_only, required: false}
  Batch:
    bases: []
  Batch.number: {}
  Batch.groups: {}
  Batch.hyperparameters: {}
  Batch.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: number, kind: positional_or_keyword, required: true}
    - {name: groups, kind: positional_or_keyword, required: true}
    - {name: hyperparameters, kind: positional_or_keyword, required: false}
  BufferReader:
    bases: []
  BufferReader.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: address, kind: positional_or_keyword, required: true}
    - {name: tables, kind: positional_or_keyword, required: true}
    - {name: name, kind: keyword_only, required: true}
    - {name: batch_size, kind: keyword_only, required: false}
    - {name: policy, kind: keyword_only, required: false}
    - {name: max_uses, kind: keyword_only, required: false}
  BufferReader.read:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: size, kind: positional_or_keyword, required: false}
    - {name: timeout_s, kind: keyword_only, required: false}
  BufferReader.acknowledge:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: batch, kind: positional_or_keyword, required: true}
  BufferReader.__iter__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferReader.close:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferReader.__enter__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferReader.__exit__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: _, kind: var_positional, required: false}
  BufferWriter:
    bases: []
  BufferWriter.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: address, kind: positional_or_keyword, required: true}
    - {name: table, kind: positional_or_keyword, required: true}
    - {name: hold_s, kind: keyword_only, required: false}
  BufferWriter.acquire:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferWriter.release:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferWriter.write:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: data, kind: positional_or_keyword, required: true}
    - {name: timeout_s, kind: keyword_only, required: false}
  BufferWriter.close:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferWriter.__enter__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  BufferWriter.__exit__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: _, kind: var_positional, required: false}
  Client:
    bases: [OpenAI]
  Client.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: base_url, kind: positional_or_keyword, required: true}
    - {name: token, kind: keyword_only, required: false}
    - {name: options, kind: var_keyword, required: false}
  Client.feedback:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: reward, kind: positional_or_keyword, required: true}
    - {name: msg_ids, kind: positional_or_keyword, required: true}
    - {name: task_id, kind: positional_or_keyword, required: false}
    - {name: run_id, kind: positional_or_keyword, required: false}
  Client.commit:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Client.metrics:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Client.wait_for_version:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: version, kind: positional_or_keyword, required: false}
    - {name: timeout_s, kind: keyword_only, required: false}
  EndOfDataError:
    bases: [TercetError, Exception]
  Episode:
    bases: []
  Episode.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: policy, kind: positional_or_keyword, required: true}
    - {name: seed, kind: positional_or_keyword, required: true}
  Episode.text: {}
  Episode.base_url: {}
  Episode.chat:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: messages, kind: positional_or_keyword, required: true}
    - {name: options, kind: var_keyword, required: false}
  Episode.reward: {}
  Episode.info: {}
  Episode.messages: {}
  Experience:
    bases: []
  Experience.tokens: {}
  Experience.mask: {}
  Experience.logprobs: {}
  Experience.reward: {}
  Experience.rewards: {}
  Experience.version: {}
  Experience.temperature: {}
  Experience.role: {}
  Experience.finish_reason: {}
  Experience.episode: {}
  Experience.turn: {}
  Experience.info: {}
  Experience.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: tokens, kind: positional_or_keyword, required: true}
    - {name: mask, kind: positional_or_keyword, required: false}
    - {name: logprobs, kind: positional_or_keyword, required: false}
    - {name: prompt_length, kind: keyword_only, required: false}
    - {name: reward, kind: keyword_only, required: false}
    - {name: rewards, kind: keyword_only, required: false}
    - {name: version, kind: keyword_only, required: false}
    - {name: temperature, kind: keyword_only, required: false}
    - {name: role, kind: keyword_only, required: false}
    - {name: finish_reason, kind: keyword_only, required: false}
    - {name: episode, kind: keyword_only, required: false}
    - {name: turn, kind: keyword_only, required: false}
    - {name: info, kind: keyword_only, required: false}
  Experience.prompt_length: {}
  Group:
    bases: []
  Group.experiences: {}
  Group.id: {}
  Group.table: {}
  Group.task_id: {}
  Group.metrics: {}
  Group.error: {}
  Group.baseline: {}
  Group.baseline_scale: {}
  Group.filtered: {}
  Group.episodes:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Group.episode_rewards:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Group.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: experiences, kind: positional_or_keyword, required: true}
    - {name: id, kind: positional_or_keyword, required: false}
    - {name: table, kind: positional_or_keyword, required: false}
    - {name: task_id, kind: positional_or_keyword, required: false}
    - {name: metrics, kind: positional_or_keyword, required: false}
    - {name: error, kind: positional_or_keyword, required: false}
    - {name: baseline, kind: positional_or_keyword, required: false}
    - {name: baseline_scale, kind: positional_or_keyword, required: false}
    - {name: filtered, kind: positional_or_keyword, required: false}
  GymEnvironment:
    bases: []
  GymEnvironment.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: env, kind: positional_or_keyword, required: true}
    - {name: actions, kind: positional_or_keyword, required: false}
    - {name: seed, kind: keyword_only, required: false}
    - {name: describe, kind: keyword_only, required: false}
    - {name: invalid_reward, kind: keyword_only, required: false}
  GymEnvironment.reset:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  GymEnvironment.step:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: reply, kind: positional_or_keyword, required: true}
  GymEnvironment.close:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Model:
    bases: []
  Model.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: policy, kind: positional_or_keyword, required: true}
    - {name: seed, kind: positional_or_keyword, required: true}
  Model.episode:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
  Model.play:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: one, kind: positional_or_keyword, required: true}
  Model.sample:
    async: true
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: prompt, kind: positional_or_keyword, required: true}
  Model.samples: {}
  PromptTooLongError:
    bases: [TercetError, Exception]
  Suspect:
    bases: []
  Suspect.kind: {}
  Suspect.file: {}
  Suspect.line: {}
  Suspect.bytes_per_call: {}
  Suspect.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: kind, kind: positional_or_keyword, required: true}
    - {name: file, kind: positional_or_keyword, required: true}
    - {name: line, kind: positional_or_keyword, required: true}
    - {name: bytes_per_call, kind: positional_or_keyword, required: true}
  Task:
    bases: []
  Task.id: {}
  Task.prompt: {}
  Task.messages: {}
  Task.row: {}
  Task.answer: {}
  Task.seed: {}
  Task.held_out: {}
  Task.__init__:
    async: false
    parameters:
    - {name: self, kind: positional_or_keyword, required: true}
    - {name: id, kind: positional_or_keyword, required: true}
    - {name: prompt, kind: positional_or_keyword, required: true}
    - {name: messages, kind: positional_or_keyword, required: true}
    - {name: row, kind: positional_or_keyword, required: true}
    - {name: answer, kind: positional_or_keyword, required: true}
    - {name: seed, kind: positional_or_keyword, required: true}
    - {name: held_out, kind: positional_or_keyword, required: true}
  TercetError:
    bases: [Exception]
  check_memory_leaks:
    async: false
    parameters:
    - {name: config, kind: positional_or_keyword, required: true}
    - {name: to_check, kind: positional_or_keyword, required: false}
    - {name: repeats, kind: positional_or_keyword, required: false}
    - {name: overrides, kind: keyword_only, required: false}
stubs:
  tercet.v1.buffer_pb2: [Assignment, AttachTrainerRequest, AttachTrainerResponse, ClaimRequest, ClaimResponse, DESCRIPTOR, FailRequest, FailResponse, GetStatusRequest, GetStatusResponse, RUN_STATE_FAILED, RUN_STATE_FINISHED, RUN_STATE_RUNNING, RUN_STATE_UNSPECIFIED, RecordCheckpointRequest, RecordCheckpointResponse, RecordFinalRequest, RecordFinalResponse, RecordStepRequest, RecordStepResponse, RenewRequest, RenewResponse, RunState, SendBatchesRequest, SendBatchesResponse]
  tercet.v1.buffer_pb2_grpc: [BufferService, BufferServiceServicer, BufferServiceStub, add_BufferServiceServicer_to_server]
  tercet.v1.common_pb2: [DESCRIPTOR, Sampling, Snapshot]
  tercet.v1.common_pb2_grpc: []
  tercet.v1.episodes_pb2: [CommitRequest, CommitResponse, Completion, DESCRIPTOR, FeedbackRequest, FeedbackResponse, FindTurnRequest, FindTurnResponse, GetMetricsRequest, GetMetricsResponse, RecordCompletionRequest, RecordCompletionResponse]
  tercet.v1.episodes_pb2_grpc: [EpisodeService, EpisodeServiceServicer, EpisodeServiceStub, add_EpisodeServiceServicer_to_server]
  tercet.v1.explorer_pb2: [CompleteRequest, CompleteResponse, CompleteStreamRequest, CompleteStreamResponse, ConverseRequest, ConverseResponse, DESCRIPTOR, GenerateRequest, GenerateResponse, ListModelsRequest, ListModelsResponse, NotifyRequest, NotifyResponse, Reply, SleepRequest, SleepResponse, TokenIds, TokenizeRequest, TokenizeResponse]
  tercet.v1.explorer_pb2_grpc: [ExplorerService, ExplorerServiceServicer, ExplorerServiceStub, add_ExplorerServiceServicer_to_server]
  tercet.v1.tables_pb2: [AcknowledgeRequest, AcknowledgeResponse, AcquireRequest, AcquireResponse, DESCRIPTOR, ListTablesRequest, ListTablesResponse, OUTCOME_BATCH, OUTCOME_END_OF_DATA, OUTCOME_TIMED_OUT, OUTCOME_UNSPECIFIED, Outcome, POLICY_FIFO, POLICY_PRIORITY, POLICY_REPLAY, POLICY_UNSPECIFIED, Policy, ReadRequest, ReadResponse, ReleaseRequest, ReleaseResponse, TableCounts, WriteRequest, WriteResponse]
  tercet.v1.tables_pb2_grpc: [TableService, TableServiceServicer, TableServiceStub, add_TableServiceServicer_to_server]
  tercet.v1.trainer_pb2: [DESCRIPTOR, FetchRequest, FetchResponse, GetProgressRequest, GetProgressResponse]
  tercet.v1.trainer_pb2_grpc: [TrainerService, TrainerServiceServicer, TrainerServiceStub, add_TrainerServiceServicer_to_server]
