# A multi-turn example: walk from S to G on a small frozen lake. Needs the `gymnasium` extra.
# What a model this small learns is to answer with a move, and which moves tend to lead there; not to read the map.
run_dir: runs/frozenlake
steps: 12
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
tasks:
  path: train.jsonl
  map: lake.py:from_map
  system: You walk on a frozen lake. Reach G and avoid H. You are at [ ]. Answer with one word, left, down, right or up.
eval: {path: test.jsonl, samples: 4, temperature: 1.0}
rollout:
  workflow: gymnasium
  workflow_args:
    id: FrozenLake-v1
    actions: [left, down, right, up]
    describe: lake.py:describe
    invalid_reward: -0.1
    max_turns: 4
  max_new_tokens: 4
algorithm: {name: multi_step_grpo}
optimizer: {lr: 2.0e-5}
checkpoint: {every: 12, keep: 1}
