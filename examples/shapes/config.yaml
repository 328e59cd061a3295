# Teaches a small model to name the colour and the shape in a picture within five tokens. It can see them already:
# what it learns is mainly to say both and stop. Run draw.py first.
run_dir: runs/shapes
steps: 10
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false} # 64 tokens for a picture, in place of 1,088
tasks: {path: train.jsonl, per_step: 2}
eval: {path: test.jsonl, every: 10}
rewards:
  - fn: "rewards.py:names_both"
rollout: {samples: 8, max_new_tokens: 5}
algorithm: {name: grpo}
optimizer: {lr: 1.0e-5, decay: linear}
