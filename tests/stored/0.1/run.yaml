version: 1
model: distilbert/distilgpt2
data: notes.jsonl
text_field: body
output: tuned
epochs: 2
max_steps: 100
batch_size: 8
max_length: 128
learning_rate: 1e-4
held_out: 10%
save_every: 25
lora_rank: 4
lora_alpha: 8
lora_targets: [c_attn, c_proj]
fleet:
  nodes: 2
