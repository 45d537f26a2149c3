"""What CHANGELOG.md tells users to change, applied to the programs of 0.2.0 before they run."""

# Each is the file, its old text, and the new text. Add one only for a break that the changelog lists.
STEPS = [
    (
        "docs/judges.md",
        "set_rewards({steps[0].eid.rid: 1.0})",
        'set_rewards({steps[0].eid.uid: 1.0}, per="run")',
    ),
]


def apply(folder):
    for file, old, new in STEPS:
        text = (folder / file).read_text()
        assert old in text, f"{file} has no {old!r}"
        (folder / file).write_text(text.replace(old, new))
