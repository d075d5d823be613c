"""Tables for the terminal. They go through the log, which only the first of several processes shows."""

import logging
from collections.abc import Iterable, Sequence
from datetime import timedelta

lazy from elip.runtime.forecast import Forecast

log = logging.getLogger("elip")


def show_table(rows: Iterable[Sequence[object]]) -> None:
    """The first column is aligned left, and the others right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ("   ".join([label.ljust(first), *map(str.rjust, rest, others, strict=True)]) for label, *rest in cells)
    log.info("\n".join(f"  {line}".rstrip() for line in lines))


def show_forecast(forecast: Forecast) -> None:
    rows = [(f"Expected time for {forecast.work}", str(timedelta(seconds=round(forecast.total_seconds))))]
    sizes = {"Disk": forecast.disk_gb, "Host memory of a process": forecast.peak_gb, "GPU memory": forecast.gpu_gb}
    rows += [(name, f"{size:,.2f} GB") for name, size in sizes.items() if size is not None]
    if forecast.computed_per_second:
        rates = {"decoding cores": forecast.decoded_per_second, "device": forecast.computed_per_second}
        rows += [(f"Images a second for a process's {name}", f"{rate:,.0f}") for name, rate in rates.items()]
        rows.append(("The pace is set by", forecast.pace))
    show_table(rows)
