"""The results of benchmarks/engine.py as Markdown, with a column for each engine."""

_SECONDS = {
    "start_s": "Whole start, s",
    "load_s": "of it, loading the model, s",
    "read_s": "of that, reading weights, s",
    "check_s": "of that, the plugin's check, s",
    "check_again_s": "The check again, already compiled, s",
}
_SHOWN_LOGPROBS = 4


def as_markdown(results: dict[str, dict], side_by_side: bool) -> str:
    started = {name: result for name, result in results.items() if "start_s" in result}
    reference = next((name for name, result in started.items() if "logprobs" in result), None)
    columns = [_cells(result, reference, started.get(reference)) for result in started.values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    rows = [["", *started], ["---", *["---:"] * len(started)]]
    rows += [[title, *(column.get(title, "-") for column in columns)] for title in titles]
    table = [f"| {' | '.join(row)} |" for row in rows] if started else []
    notes = [f"- {name} failed: {r['error']}" for name, r in results.items() if "error" in r]
    if side_by_side:
        notes.append("- The engines started at once, so each one's start and load were slowed.")
    return "\n\n".join("\n".join(lines) for lines in (table, notes) if lines)


def _cells(result: dict, reference_name: str | None, reference: dict | None) -> dict[str, str]:
    cells = {
        "Experts": ", ".join(result["experts"]),
        "Quantized dense layers": ", ".join(result["dense"]) or "-",
    }
    for key, title in _SECONDS.items():
        cells[title] = f"{result[key]:.1f}" if key in result else "-"
    for requests, rate in result.get("tokens_per_s", {}).items():
        cells[f"Tokens/s, {requests} at once"] = f"{rate:.0f}"
    for length, milliseconds in result.get("first_token_ms", {}).items():
        cells[f"First token after {length}, ms"] = f"{milliseconds:.1f}"
    if logprobs := result.get("logprobs"):
        shown = logprobs[:_SHOWN_LOGPROBS]
        cells["Prompt log-probabilities"] = " ".join(f"{each:.2f}" for each in shown)
        gaps = [abs(a - b) for a, b in zip(logprobs, reference["logprobs"], strict=True)]
        title = f"Mean and largest gap to {reference_name}, of {len(gaps)}"
        cells[title] = f"{sum(gaps) / len(gaps):.3f}, {max(gaps):.3f}"
    return cells
