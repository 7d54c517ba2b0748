- id: ckptlaunch-check
  name: ckptlaunch check
  description: Find the faults in accelerate, DeepSpeed and Trainer configs.
  entry: ckptlaunch check --each
  language: python
  types_or: [yaml, json]
  require_serial: true
