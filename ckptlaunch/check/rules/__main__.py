"""`python -m ckptlaunch.check.rules` prints the tables of rules in docs/check.md."""

from ckptlaunch.check.rules import RULES_BY_TOPIC


def tables() -> str:
    sections = []
    for topic, rules in RULES_BY_TOPIC.items():
        heading = [f"### {topic}", "", "| Rule | At worst | What it finds |", "|---|---|---|"]
        rows = [f"| `{rule.name}` | {rule.severity} | {rule.summary} |" for rule in rules]
        sections.append("\n".join(heading + rows))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(tables())
