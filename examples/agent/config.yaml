# `tercet serve examples/agent/config.yaml`, then `python examples/agent/agent.py`.
run_dir: runs/agent
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
optimizer: {lr: 2.0e-5}
serve:
  port: 8000
  sampling: {temperature: 1.0, top_p: 1.0} # whatever the agent asks for, so that its replies can be trained on
