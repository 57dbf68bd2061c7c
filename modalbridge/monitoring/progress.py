"""Progress bars on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

LOG_INTERVAL_SECONDS = 20


@contextmanager
def show_progress_bar(console: Console, name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show the bar `name` on `console`, and yield a function that sets its count out of `total`."""
    _, bar, percentage, remaining = Progress.get_default_columns()
    label = TextColumn("{task.description:<16}", markup=False)
    columns = label, bar, percentage, TimeElapsedColumn(), remaining, TextColumn("left")
    # A quiet bar is disabled, because rich would redirect stderr and hide warnings.
    progress = Progress(
        *columns,
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=console.quiet,
    )
    task, last_print_time = progress.add_task(name, total=total), time.monotonic()
    is_animated = console.is_terminal or console.is_jupyter

    def update_bar(completed: int) -> None:
        nonlocal last_print_time
        progress.update(task, completed=min(completed, total))
        # A log file cannot show a live bar, so print a line periodically.
        if not is_animated and time.monotonic() - last_print_time > LOG_INTERVAL_SECONDS:
            console.print(progress)
            last_print_time = time.monotonic()

    with progress:
        yield update_bar
