"""Results as Markdown, to paste into docs/benchmarks.md."""


def show(rows: list[dict[str, str]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    print("", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)
