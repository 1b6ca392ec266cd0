"""Loads a model with its masks and kernels on."""

import os
from pathlib import Path
from typing import Any

import torch

from sparsecal._data.placement import DTYPES, Placement
from sparsecal._decode.packed import pack_model, packed_weights
from sparsecal._errors import InputError
from sparsecal._hooks.applied import applied_to
from sparsecal._model.sites import find_sites
from sparsecal._resolve import resolve_plan
from sparsecal._result import Result, run_of
from sparsecal._run.files import PathLike
from sparsecal._run.manifest import MANIFEST, is_export, read_manifest
from sparsecal._run.plan import Plan
from sparsecal._run.widths import Weights, check_weights
from sparsecal._shipping.export import origin_for
from sparsecal._shipping.finish import release, switch_on


def load_model(
    source: PathLike | Result | Plan,
    weights: Weights | None = None,
    *,
    model: PathLike | None = None,
    dtype: str = "auto",
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model with its masks and kernels on, ready for `generate`.

    Args:
        source: An exported folder; or a run's folder, a result or a plan.
        weights: "int8", "int4" or "int4+4" rounds the weights while loading, for the CPU. None
            keeps them as they are stored.
        model: The Hub id or folder of the checkpoint. By default, the one that the run names.
        dtype: "fp32", "fp16" or "bf16", for all that is not rounded. "auto" is the checkpoint's.
        device: By default a CUDA GPU, if there is one and the weights are not rounded.
        trust_remote_code: Let a checkpoint's own Python code run. An export needs none.

    Example:
        >>> folder = sparsecal.export_hf(model, result, "out")
        >>> sparse = sparsecal.load_model(folder, weights="int8")
        >>> sparse.generate(batches[0][:1], max_new_tokens=4).shape
        torch.Size([1, 28])
    """
    check_weights(weights)
    if dtype not in ("auto", *DTYPES):
        raise InputError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    if isinstance(source, str | os.PathLike) and is_export(source):
        if model is not None:
            raise InputError(f"{source} holds its own model: leave out model=")
        return load_export(Path(source), weights, dtype, device)

    from sparsecal._data.checkpoint import Checkpoint  # late, since transformers is slow to import

    wanted = source if isinstance(source, Plan) else run_of(source)
    if model is None:
        run = wanted.run if isinstance(wanted, Plan) else wanted
        if run is None or not run.settings.recipe.pretrained:
            raise InputError("this does not record a Hub id or folder: name its model with model=")
        model = run.settings.model
    checkpoint = Checkpoint(os.fspath(model), trust_remote_code)
    # Decoding is bound by memory, so 16-bit weights are best left so, on any CPU.
    precision = checkpoint.own_dtype if dtype == "auto" else dtype
    loaded = checkpoint.load(Placement(precision, device or _default_device(bool(weights))))
    plan = resolve_plan(wanted, find_sites(loaded))
    origin = origin_for(loaded, plan)
    if weights:
        pack_model(loaded, weights, release)
    switch_on(loaded, plan, origin)
    return loaded


def _default_device(is_rounded: bool) -> str:
    """Other accelerators have no kernels, so there the CPU is the one that gains."""
    return "cuda" if torch.cuda.is_available() and not is_rounded else "cpu"


def load_export(folder: Path, weights: Weights | None, dtype: str, device: str | None) -> Any:
    import transformers

    from sparsecal._shipping.auto import SparsecalConfig

    manifest = read_manifest(folder / MANIFEST)
    place = Placement(
        device=device or _default_device(bool(weights or manifest.packed))
    ).first_device
    try:
        config: Any = SparsecalConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        model = kind.from_pretrained(folder, config=config, dtype=DTYPES.get(dtype, "auto"))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # JSON, safetensors and transformers each have their own
        raise InputError(f"{folder} is damaged: {' '.join(str(error).split())[:300]}") from error
    if (own := packed_weights(model)) and weights not in (None, own):
        raise InputError(f"{folder} holds {own} weights, which cannot become {weights}")
    if weights and not own and (masks := applied_to(model)):
        masks.remove()
        pack_model(model, weights, release)
        switch_on(model, manifest.plan, manifest.origin)
    return model.to(place)
