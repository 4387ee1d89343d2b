mixed_precision: bf16
fleet:
  version: 1
  code: 7-amber-fox-river
  nodes: 3
  compression: topk
  topk_ratio: 50
  sync_every: 5
  balance: off
  shares: [40, 17, 7]
  split_batches: on
  lead: on
  name: studio
  peers: [192.0.2.20:47100, air.local]
  port: 47100
  interfaces: [en0, bridge0]
  timeout: 60
