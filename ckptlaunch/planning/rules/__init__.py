"""The one set of rules about a job. The planner filters and warns by them, and `check` adds a file and line."""
