"""The start-up hook, which sanity_callbacks.pth imports in every Python of the environment.

It waits for the import of a library that has no entry point for us. Until then it reads no file and imports nothing
that Python has not loaded already, which is why it stands beside the package and not in it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# These repeat the package's own names, and a test compares them.
SWITCH_VARIABLE, OFF_WORDS = "SANITY_CALLBACKS", ("0", "false", "no", "off")
FLAGS_VARIABLE, MARKER_VARIABLE = "SANITY_CALLBACKS_FLAGS", "SANITY_CALLBACKS_UNAUDITED"


class ImportWatcher:
    """A finder that finds nothing of its own, and tells the package once an awaited module is loaded."""

    def __init__(self, awaited: "set[str]") -> None:
        self.awaited = awaited
        self._loaded: list[str] = []
        self._being_found: set[str] = set()
        self._loading = 0

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # The package's own modules count too: one that is half loaded cannot be told of the library that it imports.
        is_of_interest = name in self.awaited or (self.awaited and name.startswith("sanity_callbacks."))
        if not is_of_interest or name in self._being_found:
            return None
        self._being_found.add(name)
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    self._follow_loading(spec)
                    return spec
        except Exception:  # Python asks the other finders again, and raises it without us
            pass
        finally:
            self._being_found.discard(name)
        return None

    def _follow_loading(self, spec: "ModuleSpec") -> None:
        loader = spec.loader
        if loader is None or isinstance(loader, type) or "exec_module" in vars(loader):
            return
        load = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            if module.__name__ != spec.name:  # a zip file has one loader for all its modules
                return load(module)
            vars(loader).pop("exec_module", None)
            self._loading += 1
            try:
                load(module)
            finally:
                self._loading -= 1
            return self.has_loaded(spec.name)

        vars(loader)["exec_module"] = exec_module

    def has_loaded(self, name: str) -> None:
        if name in self.awaited:
            self.awaited.discard(name)
            self._loaded.append(name)
        while self._loaded and not self._loading:
            _tell_the_package(self._loaded.pop(0))


def _tell_the_package(name: str) -> None:
    try:
        from sanity_callbacks.entry_points import after_import

        after_import(name)
    except Exception as error:  # the user's import must go through, whatever is wrong with us
        if os.environ.get(SWITCH_VARIABLE):
            _remark(f"could not attach the audit to {name}: {type(error).__name__}: {error}")


def _say_if_nothing_was_audited(process: int, marker: str) -> None:
    if process != os.getpid():  # a forked child
        return
    try:
        os.unlink(marker)
        from sanity_callbacks.render import NO_RUN_SEEN
    except (OSError, ImportError):
        return
    _remark(NO_RUN_SEEN)


def _remark(text: str) -> None:
    try:  # noqa: SIM105 (contextlib is not loaded yet)
        sys.stderr.write(f"sanity-callbacks: {text}\n")
    except Exception:
        pass


def install() -> None:
    """A second call takes the place of the first."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, ImportWatcher)]
    if os.environ.get(SWITCH_VARIABLE, "").strip().lower() in OFF_WORDS:
        return
    awaited = ["skorch", "transformers.trainer"]
    if FLAGS_VARIABLE in os.environ:  # under the command, which alone audits plain loops
        awaited.insert(0, "torch")
    process, _, marker = os.environ.get(MARKER_VARIABLE, "").partition(":")
    if process == str(os.getpid()):
        import atexit

        atexit.register(_say_if_nothing_was_audited, os.getpid(), marker)
    watcher = ImportWatcher(set(awaited))
    sys.meta_path.insert(0, watcher)
    for name in awaited:
        if sys.modules.get(name) is not None:
            watcher.has_loaded(name)


install()
