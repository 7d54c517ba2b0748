"""`python -m ckptlaunch.check.rules` prints the tables of rules in docs/check.md."""

from ckptlaunch.check.rules import RULES_BY_TOPIC


def tables() -> str:
    lines = []
    for topic, rules in RULES_BY_TOPIC.items():
        lines += ["", f"### {topic}", "", "| Rule | At worst | What it finds |", "|---|---|---|"]
        lines += [f"| `{rule.name}` | {rule.severity} | {rule.summary} |" for rule in rules]
    return "\n".join(lines[1:])


if __name__ == "__main__":
    print(tables())
