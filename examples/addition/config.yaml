# Teaches a small model to answer "What is a + b?" within 16 tokens. It can mostly add already:
# what it learns is mainly to give the sum and stop, before it runs out of tokens.
run_dir: runs/addition # relative paths are relative to this file
seed: 0
steps: 12
# For a larger model use `dtype: auto`, which is bfloat16 where the hardware has it. That is faster, but rounds
# small updates away until they add up, so it learns more slowly in a run this short.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
tasks: {path: train.jsonl, prompt: question, answer: answer, per_step: 4}
eval: {path: test.jsonl, every: 6}
rewards:
  - {fn: "rewards.py:correct_sum", weight: 1.0}
rollout: {samples: 8, max_new_tokens: 16, temperature: 1.0}
algorithm: {name: grpo}
optimizer: {lr: 1.5e-5, decay: linear} # at a constant rate, the last few groups can undo what was learnt
sync: {interval: 1, offset: 0}
checkpoint: {every: 6, keep: 1}
