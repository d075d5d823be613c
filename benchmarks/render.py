"""Fills the manual's tables from the JSON files in docs/figures, which the other benchmarks write.

python -m benchmarks.render

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`, and comes from the function of that name below.
"""

import json
import re
from pathlib import Path

from elip.reports.tables import Bold, format_table

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/results.md")
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(name):
    return json.loads((ROOT / f"docs/figures/{name}.json").read_text())


def with_source(figures, *tables):
    hardware = figures["hardware"]
    machine = hardware["gpu"] or f"{hardware['processor']}, threads: {hardware['threads']}"
    source = f"```bash\n{figures['command']}\n```\n\nCommit {figures['commit']}, on {machine}.\n"
    return "\n".join([*(format_table(table, "markdown") for table in tables), source])


def span(interval):
    return "{:+.1f} to {:+.1f}".format(*interval)


def gain(own, with_interval=False):
    return f"{own['gain']:+.1f}" + f" ({span(own['interval'])})" * with_interval


def gains_table(figures, labels, title="Gain in recall@1"):
    """The best of each column is bold."""
    sets, rows = figures["first_stage"], figures["rows"]
    best = {name: max(rows[label]["sets"][name]["gain"] for label in labels) for name in sets}
    table = [[title, *sets, "Training, s"]]
    for label in labels:
        cells = [(Bold if own["gain"] == best[name] else str)(gain(own)) for name, own in rows[label]["sets"].items()]
        table.append([label, *cells, f"{rows[label]['train_seconds']:,}" if "train_seconds" in rows[label] else ""])
    return table


def model_table(figures):
    sets, rows = figures["first_stage"], figures["rows"]
    table = [
        ["", *sets],
        ["Queries", *(f"{own['queries']:,}" for own in sets.values())],
        ["First stage, recall@1", *(f"{own['recall@1']:.1f}" for own in sets.values())],
        [Bold("Gain (95% interval)"), *(Bold(gain(own, with_interval=True)) for own in rows["elip"]["sets"].values())],
    ]
    for label in filter(lambda label: label.startswith("elip, without"), rows):
        table.append([f"Gain {label.removeprefix('elip, ')}", *map(gain, rows[label]["sets"].values())])
    return table


def build_gating_rows(figures):
    details = [figures["rows"]["elip"]["details"][name] for name in figures["first_stage"]]
    rows = [
        ["Distance from the training captions", *(f"{detail['distance']:.2f}" for detail in details)],
        ["Fraction of the model applied", *(f"{detail['applied_fraction']:.2f}" for detail in details)],
    ]
    for key, label in (("candidates", "all candidates"), ("first_result", "first results")):
        rows.append([f"ECE, {label}", *(f"{detail['calibration_error'][key]:.1f}" for detail in details)])
    return rows


def render_model(name):
    figures = load(name)
    return with_source(figures, model_table(figures) + build_gating_rows(figures))


def headline():
    table = [["Recall@1, trained on Flickr8k alone", "Flickr8k (in-domain)", "COCO", "Fashion", "ImageNet"]]
    for label, name in (("SigLIP 2 B/16, the default", "siglip2"), ("CLIP B/32", "transfer")):
        figures = load(name)
        gains = (own["gain"] for own in figures["rows"]["elip"]["sets"].values())
        cells = zip((own["recall@1"] for own in figures["first_stage"].values()), gains, strict=True)
        table.append([label, *(f"{before:.1f} → {before + points:.1f}" for before, points in cells)])
    return format_table(table, "markdown")


def transfer():
    return render_model("transfer")


def peers():
    figures = load("peers")
    figures["rows"]["elip"] = load("transfer")["rows"]["elip"]
    whole = gains_table(figures, ["elip", "NNN", "Fine-tuning", "Fine-tuning with WiSE-FT"])
    queries, depth = figures["rows"]["The paper's design"]["pairs"]
    few = gains_table(figures, ["elip, on the same few pairs", "The paper's design"], f"{queries} queries, top {depth}")
    return with_source(figures, whole, few)


def siglip2():
    figures = load("siglip2")
    return with_source(figures, model_table(figures), gains_table(figures, ["elip", "NNN"]))


def siglip2_validation():
    return render_model("siglip2_validation")


def shop():
    return render_model("shop")


def phrasings():
    figures = load("phrasings")
    table = [[f"mAP on {figures['images']} images", "First stage", "Re-ranked", "95% interval of the gain", "Applied"]]
    for template, row in figures["rows"].items():
        values = f"{row['first_stage']:.1f}", f"{row['reranked']:.1f}", span(row["interval"])
        table.append([template.replace("{}", "NAME"), *values, f"{row['applied_fraction']:.2f}"])
    return with_source(figures, table)


def hard_groups():
    table = [["Groups", "Recall@1", "By seed", "Captions with a negative ahead"]]
    for name, own in (figures := load("hard_groups"))["groupings"].items():
        seeds = ", ".join(f"{value:.1f}" for value in own["seeds"])
        table.append([name, f"{own['recall@1']:.1f}", seeds, f"{own['outranked_percent']:.0f}%"])
    return with_source(figures, table)


def balance():
    figures = load("balance")
    table = [
        [
            f"Recall@1 after {figures['images']} images",
            "First stage",
            "Balanced",
            "Random",
            "95% interval of the difference",
        ]
    ]
    for name, own in figures["parts"].items():
        recalls = (f"{own[kind]:.1f}" for kind in ("first_stage", "balanced", "random"))
        table.append([f"{name} ({own['queries']} queries)", *recalls, span(own["balanced_minus_random"])])
    return with_source(figures, table)


def clicks():
    figures = load("clicks")
    table = [
        [
            f"{figures['log_queries']:,} simulated queries, {figures['test_queries']} new ones",
            "nDCG@10",
            "95% interval of the gain",
        ]
    ]
    for name, own in figures["rows"].items():
        table.append([name, f"{own['ndcg@10']:.1f}", span(own["interval"]) if "interval" in own else ""])
    return with_source(figures, table)


def directions():
    figures = load("directions")
    table = [["Recall@1", "First stage", "Re-ranked", "95% interval of the gain"]]
    for name, own in figures["rows"].items():
        table.append([name, f"{own['first_stage']:.1f}", f"{own['reranked']:.1f}", span(own["interval"])])
    return with_source(figures, table)


def word_maps():
    figures = load("word_maps")
    shares = figures["inside_percent"]
    row = [f"Inside the object, of {figures['cases']} cases", *(f"{value:.0f}%" for value in shares.values())]
    return with_source(figures, [["", *shares], row])


def formats():
    figures = load("formats")
    table = [
        [f"Bits : share of patches ({figures['queries']:,} queries)", "kB an image", "Recall@1", "Same first result"]
    ]
    for name, own in figures["rows"].items():
        size = f"{own['kb']:.0f}" if "kb" in own else ""
        table.append([name, size, f"{own['recall@1']:.2f}", f"{own['same_first_percent']:.1f}%"])
    return with_source(figures, table)


def serving():
    figures = load("serving")
    command, query = figures["command_seconds"], figures["query_seconds"]
    rates = figures["queries_per_second"]
    table = [
        ["", "elip", "Baseline", "Result"],
        [
            "One search command",
            f"{command['search']:.2f} s",
            f"importing torch: {command['import torch']:.2f} s",
            f"{command['search'] - command['import torch']:+.2f} s",
        ],
        [
            "A served query, top 100",
            f"{1e3 * query['served']:.0f} ms",
            f"the reference loop: {query['reference']:.1f} s",
            f"{query['reference'] / query['served']:.0f}x",
        ],
        ["The same", "", f"in Python: {1e3 * query['python']:.0f} ms", f"{query['served'] / query['python'] - 1:+.0%}"],
        [
            f"8 clients, {rates['requests']:,} requests, {rates['errors']} errors",
            f"{rates['eight']:.0f} a second",
            f"one client: {rates['one']:.0f}",
            f"{rates['eight'] / rates['one']:.2f}x",
        ],
    ]
    return with_source(figures, table)


def speed():
    figures = load("speed")
    tables = [[["Pairs a second", "Reference", "The paper's design", "fast", "fast, of the peak"]]]
    for job in ("training", "evaluation"):
        reference, paper, fast = (figures["pairs"][f"{side} {job}"] for side in ("reference", "paper", "fast"))
        rates = (
            f"{own['pairs_per_second']:,.{digits}f} ({own['ratio']:.{digits}f}x)"
            for own, digits in ((paper, 2), (fast, 0))
        )
        tables[0].append([job, f"{reference['pairs_per_second']:.2f}", *rates, f"{fast['percent_of_peak']}%"])
    sizes = [name for name in figures if name.endswith(" images")]
    tables.append([["Seconds (times the baseline's speed, share of the peak)", *sizes]])
    for job in figures[sizes[0]]:
        tables[1].append([job, *(against_baseline(figures[size][job]) for size in sizes)])
    return with_source(figures, *tables)


def against_baseline(job):
    share = f", {job['percent_of_peak']}%" if job["percent_of_peak"] else ""
    return f"{job['python_seconds']:.2f} ({job['ratio']:.{1 if job['ratio'] < 10 else 0}f}x{share})"


def commands():
    figures = load("commands")
    small, large = figures["small"], figures["large"]
    table = [["Seconds", f"{small['images']} photos", f"{large['images']:,} photos", "The latter's memory, GB"]]
    for name, own in large["jobs"].items():
        memory = f"{own['peak_gb']:.1f}" if "peak_gb" in own else ""
        table.append([name, f"{small['jobs'][name]['seconds']:.2f}", f"{own['seconds']:.2f}", memory])
    table.append(["For comparison, importing torch", *[f"{figures['import torch']:.2f}"] * 2, ""])
    return with_source(figures, table)


def embedding():
    figures = load("embedding")
    table = [[f"{figures['images']} images and {figures['captions']} captions", "A second", "Recall@1", "Recall@5"]]
    for name, note in (("elip", f" ({figures['ratio']:.1f}x)"), ("open_clip", "")):
        own = figures[name]
        table.append([name, f"{own['per_second']:.1f}{note}", f"{own['recall@1']:.1f}", f"{own['recall@5']:.1f}"])
    return with_source(figures, table)


def web_scale():
    figures = load("web_scale")
    further = figures["each further pair"]
    table = [["", *(f"{size:,} pairs" for size in figures["sizes"]), "Each further pair"]]
    for name, cpu in (("prepare", f"{further['prepare_cpu_ms']:.2f} ms of a core, "), ("train", "")):
        costs = (f"{own['seconds']:.0f} s, {own['peak_gb']:.2f} GB" for own in figures[name])
        table.append([name, *costs, f"{cpu}{further[f'{name}_bytes']:,} bytes"])
    return with_source(figures, table)


def counting():
    figures = load("counting")
    command, theirs = figures["runs"]["all"], figures["fts5_seconds"]
    table = [
        [f"{figures['captions']:,} captions, {figures['synonyms']:,} synonyms", "Seconds"],
        [f"elip concepts count, in {command['peak_gb']:.1f} GB", f"{command['seconds']:.1f}"],
        ["FTS5, shard after shard", f"{theirs['in_turn']:.1f} ({figures['ratios']['in_turn']['command']}x)"],
        ["FTS5, on all cores", f"{theirs['all_cores']:.1f} ({figures['ratios']['all_cores']['command']}x)"],
        ["The counts are equal", "yes" if figures["counts_equal"] else "no"],
    ]
    return with_source(figures, table)


def duplicates():
    figures = load("duplicates")
    header = ["Images", "Joined to another of them", "Added copies that were missed"]
    shares = (f"{figures[name]:.1%}" for name in ("joined_to_another", "copies_missed"))
    return with_source(figures, [header, [f"{figures['images']:,}", *shares]])


def rendered(page):
    return BLOCK.sub(lambda found: f"{found[1]}\n{globals()[found[2]]()}\n{found[3]}", page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rendered(page))
