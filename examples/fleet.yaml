# The same file and the same line on every machine:
#
#     accelerate launch --config fleet.yaml accelerate_digits.py
#
# Ordinary Accelerate keys may stand beside the fleet section.
mixed_precision: "no"

fleet:
  version: 1
  nodes: 2 # machines to wait for
  compression: auto # or none, fp16, bf16, int8, 4bit, 2bit, 1bit, topk
  sync_every: auto # above 1 is DiLoCo
  balance: on
  # Without a code, the first machine makes one, and prints what to type on the others.
  # Whoever has it can run programs on these machines, so keep it out of version control.
  code:
