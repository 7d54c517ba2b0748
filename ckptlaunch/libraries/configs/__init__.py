"""The one reader of accelerate and DeepSpeed configs. `check` gives it whole files, and `plan` a job's overrides."""
