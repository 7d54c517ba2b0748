"""Fill in a job, search its open choices, and say why, and what would fit."""
