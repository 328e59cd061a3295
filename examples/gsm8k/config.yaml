# Grade-school word problems (GSM8K: OpenAI, Cobbe et al. 2021, MIT licence), sized for one GPU.
# README.md beside this file says where the data comes from, and how to try it on a CPU.
run_dir: runs/gsm8k
seed: 0
epochs: 1
model:
  path: Qwen/Qwen3-0.6B
  chat_template_kwargs: {enable_thinking: false}
tasks: {path: train.jsonl, map: "prompts.py:ask", answer: answer, per_step: 16}
eval: {path: test.jsonl, every: 50}
rewards:
  - {fn: math, weight: 1.0}
rollout: {samples: 8, max_new_tokens: 512, temperature: 1.0}
algorithm: {name: grpo}
optimizer: {lr: 1.0e-6}
checkpoint: {every: 50, keep: 2}
