"""Finds each model of a script just before its first forward call, and gives it a Calibrator.

This module is imported in the middle of `import torch`, so it imports the rest of sparsecal late.
"""

import gc
import logging
import sys
import threading
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from itertools import product
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sparsecal._errors import InputError
from sparsecal._script.launch import ScriptLaunch

if TYPE_CHECKING:
    from torch import nn

    from sparsecal._script.script_calibrator import ScriptCalibrator

MOST_MODELS = 256  # in one process. A script that builds a new layer at each step would have no end


class ModelFinder:
    """Stands in `nn.Module._call_impl`, which torch looks up at the start of every module's call.

    As a descriptor, it has returned before the call runs. So it is in no traceback, and the hooks
    that it adds see that very call. A global forward hook would have neither property.
    """

    def __init__(self, job: ScriptLaunch) -> None:
        self._job, self._lock = job, threading.RLock()
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._calibrators: list[ScriptCalibrator] = []
        self._module_class = sys.modules["torch.nn.modules.module"].Module
        self._call_impl = self._module_class._call_impl
        self._module_class._call_impl = self
        # `torch.compile` must not take `__get__` for a function of the script's, and compile it.
        frames = sys.modules["torch._C"]._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(ModelFinder.__get__.__code__, skip)

    def __get__(self, module: "nn.Module | None", owner: Any = None) -> Any:
        # `torch.compile` first looks `_call_impl` up in plain Python, and then traces the lookup.
        # torch cannot list the layers of a module that has no hash, such as a dataclass.
        is_traced = (
            "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
        )
        if (
            not is_traced
            and isinstance(module, Hashable)
            and module is not None
            and module not in self._seen
        ):
            with self._lock:
                self._meet(module)
        return self._call_impl.__get__(module, owner)

    def close(self) -> None:
        self._module_class._call_impl = self._call_impl
        for calibrator in self._calibrators:
            calibrator.finish()

    def _meet(self, module: "nn.Module") -> None:
        import torch

        from sparsecal._model.modes import is_being_traced, own_caller

        # Such a call would not be counted, so the model waits for its next one.
        if is_being_traced() or own_caller() is not None or _has_lazy_weights(module):
            return
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if "torch.jit._recursive" in callers:  # It reads all of a module's attributes.
            return
        model = module
        try:
            if torch.utils.data.get_worker_info() is None and self._has_new_layers(module):
                if _has_lazy_weights(model := _whole_model(module, self._module_class)):
                    return
                self._watch(model)
        except (InputError, OSError) as error:  # The script goes on, whatever becomes of its run.
            logging.getLogger("sparsecal").warning(
                f"sparsecal: {type(model).__name__} is not calibrated: {error}"
            )
        self._seen.update(model.modules())

    def _has_new_layers(self, module: "nn.Module") -> bool:
        """Say no to a loss function, and to a slice of a known model, which scripts make anew."""
        from sparsecal._model.hook_points import find_hook_points

        if all(child in self._seen for child in module.children()) and not module._parameters:
            return False
        return any(hook_point.module not in self._seen for hook_point in find_hook_points(module))

    def _watch(self, model: "nn.Module") -> None:
        from sparsecal._script.script_calibrator import ScriptCalibrator

        if any(calibrator.follow_if_watching(model) for calibrator in self._calibrators):
            return
        if len(self._calibrators) == MOST_MODELS:
            raise InputError(f"a process gets at most {MOST_MODELS} runs")
        if not self._calibrators:
            _hide_hooks_from_torchscript()
        self._calibrators.append(ScriptCalibrator(model, self._job))


def _hide_hooks_from_torchscript() -> None:
    """Let the script call `torch.jit.script`, which would try to compile a Calibrator's hooks."""
    from torch.jit import _recursive

    from sparsecal._model.layer_hook import HookCallable, inert

    create_script_module = _recursive.create_script_module

    def without_hooks(model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as restore:
            for module, name in product(model.modules(), ("_forward_pre_hooks", "_forward_hooks")):
                hooks = vars(module).get(name, {})
                restore.callback(vars(module).update, {name: hooks} if hooks else {})
                if hooks:
                    others = ((k, h) for k, h in hooks.items() if not isinstance(h, HookCallable))
                    vars(module)[name] = OrderedDict(
                        item for item in others if item[1] is not inert
                    )
            return create_script_module(model, *args, **kwargs)

    _recursive.create_script_module = without_hooks  # type: ignore[assignment]


def _has_lazy_weights(module: "nn.Module") -> bool:
    from torch.nn.parameter import is_lazy

    return any(map(is_lazy, module.parameters()))


def _whole_model(part: "nn.Module", module_class: type) -> "nn.Module":
    """Return the largest module that contains the part.

    A module has no link to its parent, so the parents are looked for among Python's objects.
    """
    gc.collect()  # A model that was dropped could still look like a parent.
    parents = defaultdict(list)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), module_class) and candidate.__hash__ is not None:
            for child in vars(candidate).get("_modules", {}).values():
                parents[id(child)].append(candidate)
    ancestors, waiting = {}, [part]
    while waiting:
        if id(module := waiting.pop()) not in ancestors:
            ancestors[id(module)] = module
            waiting += parents[id(module)]
    return max(ancestors.values(), key=lambda module: sum(1 for _ in module.modules()))
