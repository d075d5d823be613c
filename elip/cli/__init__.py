"""The command line: argument parsing and printing only. Heavy modules are lazy imports, so that `--help` is quick."""

import atexit
import io
import logging
import os
import select
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

lazy from tqdm import tqdm

from elip.errors import ElipError, StoppedError, first_line, is_out_of_memory
from elip.version import __version__
lazy from elip.runtime.progress import status


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "demo": Command("demo", "Run the whole pipeline on synthetic scenes"),
    "prepare": Command("data", "Turn images and captions into shards of hard groups"),
    "inspect": Command("data", "Show how sources would be read, or verify prepared data and draw its groups"),
    "train": Command("training", "Train a re-ranker on prepared data"),
    "eval": Command("evaluation", "Score retrieval before and after re-ranking"),
    "suite": Command("evaluation", "Score the paper's benchmarks and print its table"),
    "compare": Command("evaluation", "Set evaluations side by side"),
    "explain": Command("evaluation", "Show each score's share for an image or two, and draw where the model looks"),
    "index": Command("search", "Index a folder of images, or bring an index up to date"),
    "search": Command("search", "Search an index"),
    "serve": Command("search", "Serve an index or a model over HTTP, with a search page"),
    "concepts synonyms": Command("concepts", "Find each concept's other names"),
    "concepts count": Command("concepts", "Count the captions that name each concept"),
    "concepts rewrite": Command("concepts", "Call each concept in a text by its most frequent name"),
    "concepts fit": Command("concepts", "Fit a linear classifier on a balanced subset"),
    "classify": Command("concepts", "Classify images without training on their labels"),
    "download": Command("models", "Fetch models now, so that every command works offline later"),
    "import": Command("models", "Convert one of the ELIP authors' checkpoints to a model folder"),
}
_BARS_LOCK = threading.RLock()
SIGPIPE_STATUS = 141
"""The exit status that a shell reports for a process that SIGPIPE ended."""
OUT_OF_MEMORY = "Free the GPU of other jobs, or use a smaller model. In training, ZeRO shares the optimizer's memory."
USAGE = "\n".join(
    [
        "usage: elip COMMAND [OPTIONS]\n",
        *(f"  {name:19}{command.summary}" for name, command in COMMANDS.items()),
        "\nRun `elip COMMAND --help` for a command's options, and `elip --version` for the release.",
    ]
)


def run_and_exit(arguments: Sequence[str] | None = None) -> NoReturn:
    """`main` as a whole program. It spares the second in which Python would free the libraries object by object."""

    def exit_now() -> None:
        if code is not None:  # None after a traceback
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    code = None
    atexit.register(exit_now)  # before the libraries register theirs, and so run after them
    code = main(arguments)
    sys.exit(code)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. If the reader of its output exits, as `head` does, it is silent."""
    try:
        try:
            return _run_command(list(sys.argv[1:] if arguments is None else arguments))
        finally:
            print(end="", flush=True)  # a buffered write would otherwise fail at exit, outside this handler
    except BrokenPipeError:
        for descriptor in _find_closed_outputs():  # the streams still hold text, which is flushed at exit
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), descriptor)
        return SIGPIPE_STATUS


def _find_closed_outputs() -> list[int]:
    """Returns the file descriptors of stdout and stderr that are pipes without a reader."""
    poller = select.poll()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError):  # it is None, or is not a file
            poller.register(stream, select.POLLERR | select.POLLHUP)
    return [descriptor for descriptor, _ in poller.poll(0)]


def _run_command(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"elip {__version__}")
        return 0
    length = 2 if words[:1] == ["concepts"] else 1
    command, rest = " ".join(words[:length]), words[length:]
    if len(words) < length or words[length - 1] in ("-h", "--help"):
        print(USAGE)
        return 0
    if command not in COMMANDS:
        print(f"error: unknown command '{command}'.\n\n{USAGE}", file=sys.stderr)
        return 2
    _show_messages()
    _set_up_libraries(command)
    try:
        module = import_module(f"elip.cli.{COMMANDS[command].module}")
        getattr(module, f"run_{command.replace(' ', '_')}")(rest)
    except StoppedError as stop:
        if logging.getLogger("elip").isEnabledFor(logging.INFO):
            print(stop, file=sys.stderr)
        return 143
    except (ElipError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _find_closed_outputs():
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print(f"error: {first_line(error)}\n{OUT_OF_MEMORY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_result = record.levelno < logging.WARNING and record.name != status.name
        tqdm.write(record.getMessage(), sys.stdout if is_result else sys.stderr)


def _show_messages() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a run
    log = logging.getLogger("elip")
    log.handlers = [_AboveProgressBars()]
    log.propagate = False
    log.setLevel(logging.INFO)


def _set_up_libraries(command: str) -> None:
    """A command prints only its own output, and starts no compiler. This must come before they are imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torch would compile a Triton kernel with the machine's C compiler for any `bmm` of inner size 1.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # oneDNN keeps the kernels of 1,024 shapes, at up to 2 MB each, and chunks of pairs come in hundreds of sizes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's of it
        os.environ.setdefault(name, "96")
    # With the allocator that NumPy and torch use, what one stage has freed serves the next.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if command == "prepare":  # its operations are few and large, and between them the decoding threads need the cores
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The default lock is a semaphore, whose tracker process warns of a leak when a signal ends the command.
    tqdm.set_lock(_BARS_LOCK)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of odd metadata in a photo, which it does not name
    warnings.filterwarnings("ignore", "CUDA initialization")  # `pick_device` reports it, with the remedy
