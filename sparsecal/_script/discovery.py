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

# A process calibrates at most this many models. Otherwise a script that builds a new layer at each
# step would get runs without end.
MAX_MODELS = 256


class ModelFinder:
    """Replaces `nn.Module._call_impl`, which torch looks up at the start of every module's call.

    The finder is a descriptor, so its work is done during that lookup, before the call runs. It is
    therefore in no traceback, and the hooks that it adds see that very call. A global forward hook
    would have neither property.
    """

    def __init__(self, launch: ScriptLaunch) -> None:
        self._launch, self._lock = launch, threading.RLock()
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._calibrators: list[ScriptCalibrator] = []
        self._module_class = sys.modules["torch.nn.modules.module"].Module
        self._call_impl = self._module_class._call_impl
        self._module_class._call_impl = self
        # `torch.compile` must not take `__get__` for a function of the script's, and compile it.
        dynamo = sys.modules["torch._C"]._dynamo.eval_frame
        skip = dynamo._FrameExecStrategy(dynamo._FrameAction.SKIP, dynamo._FrameAction.SKIP)
        dynamo.set_code_exec_strategy(ModelFinder.__get__.__code__, skip)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        """Inspect a module that has not been seen before, and return its real `_call_impl`."""
        # `torch.compile` first looks `_call_impl` up in plain Python, and then traces the lookup.
        # Only the first of these may do any work.
        torch = sys.modules["torch"]
        is_traced = "torch._dynamo" in sys.modules and torch.compiler.is_dynamo_compiling()
        # torch cannot list the layers of a module that has no hash, such as a dataclass.
        can_inspect = not is_traced and module is not None and isinstance(module, Hashable)
        if can_inspect and module not in self._seen:
            with self._lock:
                self._inspect(module)
        return self._call_impl.__get__(module, owner)

    def close(self) -> None:
        """Give torch its `_call_impl` back, and close every Calibrator."""
        self._module_class._call_impl = self._call_impl
        for calibrator in self._calibrators:
            calibrator.finish()

    def _inspect(self, module: "nn.Module") -> None:
        """Find the model that a called module belongs to, and calibrate that model if it is new."""
        import torch

        from sparsecal._model.modes import internal_caller, is_being_traced

        # Such a call would not be counted, so the module is inspected again at its next call.
        if is_being_traced() or internal_caller() is not None or _has_lazy_weights(module):
            return
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        # TorchScript reads all attributes of a module, without calling that module.
        if "torch.jit._recursive" in callers:
            return
        model = module
        try:
            # A model that runs in a DataLoader's worker is not a model of the loop.
            if torch.utils.data.get_worker_info() is None and self._has_new_layers(module):
                model = _whole_model(module, self._module_class)
                if _has_lazy_weights(model):
                    return
                self._watch(model)
        except (InputError, OSError) as error:
            # The script goes on, even if its model cannot be calibrated.
            message = f"sparsecal: {type(model).__name__} is not calibrated: {error}"
            logging.getLogger("sparsecal").warning(message)
        self._seen.update(model.modules())

    def _has_new_layers(self, module: "nn.Module") -> bool:
        """Return whether the module has a linear layer that has not been seen.

        A loss function has none, and neither has a slice of a known model. Scripts may make those
        anew at each step, so the common case is answered without a search.
        """
        from sparsecal._model.hook_points import find_hook_points

        if all(child in self._seen for child in module.children()) and not module._parameters:
            return False
        return any(point.module not in self._seen for point in find_hook_points(module))

    def _watch(self, model: "nn.Module") -> None:
        """Give the model a Calibrator, unless it already has one."""
        from sparsecal._script.script_calibrator import ScriptCalibrator

        if any(calibrator.sync_if_watching(model) for calibrator in self._calibrators):
            return
        if len(self._calibrators) == MAX_MODELS:
            raise InputError(f"at most {MAX_MODELS} models are calibrated in one process")
        if not self._calibrators:
            _hide_hooks_from_torchscript()
        self._calibrators.append(ScriptCalibrator(model, self._launch))


def _hide_hooks_from_torchscript() -> None:
    """Let the script call `torch.jit.script`, which would try to compile a Calibrator's hooks."""
    from torch.jit import _recursive

    from sparsecal._model.layer_hook import HookCallable, inert

    create_script_module = _recursive.create_script_module

    def without_hooks(model: "nn.Module", *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as restore:
            for module, name in product(model.modules(), ("_forward_pre_hooks", "_forward_hooks")):
                if hooks := vars(module).get(name):
                    restore.callback(vars(module).update, {name: hooks})
                    vars(module)[name] = OrderedDict(
                        (key, hook)
                        for key, hook in hooks.items()
                        if not isinstance(hook, HookCallable) and hook is not inert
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
    # Until it is collected, a model that the script has dropped would still look like a parent.
    gc.collect()
    parents = defaultdict(list)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), module_class) and candidate.__hash__ is not None:
            for child in vars(candidate).get("_modules", {}).values():
                parents[id(child)].append(candidate)
    ancestors, to_visit = {}, [part]
    while to_visit:
        module = to_visit.pop()
        if id(module) not in ancestors:
            ancestors[id(module)] = module
            to_visit += parents[id(module)]
    return max(ancestors.values(), key=lambda module: sum(1 for _ in module.modules()))
