"""`ship`, the pipeline that finds and exports the fastest form of a model within a KL budget.

A candidate is a quantization scheme together with a target sparsity. The pipeline splits the data,
calibrates, finds each scheme's candidates, times them, and exports the winner. `_run_stages` goes
through those stages in order, and the other modules of this folder do the work.
"""

import copy
import gc
import hashlib
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import nn

from sparsecal._calibration.calibrate import calibrate_run
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, draw_windows
from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration.float_layers import float_weights_in
from sparsecal._hf.checkpoints.placement import Placement, copy_to_device, gpu_with_room
from sparsecal._hf.dummy_inputs import undo_rescaling
from sparsecal._hf.quantization.quantize_model import quantized_copy, weight_bytes
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking.mask_hooks import require_dense
from sparsecal._model.batches import Batch
from sparsecal._model.transformers_facts import context_length, is_causal_language_model
from sparsecal._progress import note, progress
from sparsecal._report import ship_table
from sparsecal._report.ship_table import megabytes
from sparsecal._run.files import STATE, PathLike, as_path, write_bytes
from sparsecal._run.layers import Patterns, as_patterns
from sparsecal._run.plan import Plan
from sparsecal._run.record import Recipe, Settings
from sparsecal._run.run import Run
from sparsecal._run.store import load_run
from sparsecal._shipping import benchmark, generation
from sparsecal._shipping.benchmark import TIMED_PROMPT_TOKENS
from sparsecal._shipping.candidates import Candidate, cannot_win, find_candidates
from sparsecal._shipping.forecast import estimate_needs, forecast, schemes_that_fit
from sparsecal._shipping.scorer import Scorer
from sparsecal._shipping.ship_config import (
    DEFAULT_MAX_KL,
    DEFAULT_SCHEMES,
    DEFAULT_TOKENS,
    REPLIES_FILE,
    RUNS_FOLDER,
    UNQUANTIZED,
    ShipConfig,
)
from sparsecal._shipping.spill import activations_spilled, map_quantized_weights, progress_with_trim
from sparsecal._shipping.splits import (
    Splits,
    calibration_batch,
    digest,
    lacks_reply,
    prompt_of,
    split_data,
    warn_if_too_few_tokens,
    with_own_replies,
)
from sparsecal._shipping.write_export import exportable, write_export
from sparsecal._sparsify import sparsify
from sparsecal._utils import require

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

# Calibration aims at this sparsity, which is near the targets that usual budgets allow. The run's
# histograms then give the thresholds for any other target.
_CALIBRATION_SPARSITY = 0.3
# This many prompts are timed, and their answers are shown in the report. They are the shortest of
# twice as many, since the original model is slow.
_SAMPLE_PROMPTS = 4
# Prose is cut into windows of this many tokens. Many short windows give a more reliable standard
# error than a few long ones.
_PROSE_WINDOW = 256
# A chat is read whole, up to this many tokens, unless --seq-len sets another limit.
_MAX_CHAT_TOKENS = 16_384


def ship(
    model: nn.Module | PathLike,
    batches: Iterable[Batch] | None,
    folder: PathLike,
    max_kl: float = DEFAULT_MAX_KL,
    *,
    weights: str | Sequence[str] | None = None,
    unrounded: Patterns = None,
    max_memory: int | str | None = None,
    tokens: int = DEFAULT_TOKENS,
    own_replies: bool = False,
    tokenizer: Any = None,
    run: PathLike | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Export the fastest form of a causal language model that stays within a KL of the original.

    This calibrates the model, finds the highest sparsity within the budget for each quantization
    scheme, times those candidates, and exports the winner. Progress is shown on stderr.

    Args:
        model: A transformers model, which is not changed, or its Hub id or folder.
        batches: Token ids [batch, tokens] that resemble the model's real input, or mappings that
            hold them. Tokens whose `labels` are -100, such as those outside a chat's replies, are
            neither masked nor scored. None uses the bundled text.
        folder: Where to write the export. It must be new or empty, unless `overwrite` is set.
        max_kl: The budget: the highest mean KL divergence from the original, per decoded token.
        weights: The quantization schemes to try. By default these are "int4+4", "int4+" and
            "int8", less any that cannot win. "unrounded" keeps the checkpoint's weights, and is
            the default for a model on a GPU.
        unrounded: Globs of the layers that stay unquantized under every scheme.
        max_memory: Leave out the schemes whose weights take more than this: a number of bytes,
            or a size such as "2GB".
        tokens: About how many tokens of the batches to use.
        own_replies: Score replies that the original model generates, in place of the data's. A
            sequence with no labels then counts as a prompt. This is implied if every label is -100.
        tokenizer: The tokenizer to export. By default, the one stored with the model's checkpoint.
        run: The folder in which to keep the calibration, the scores and the HTML report. By default
            it is in `sparsecal-runs`, beside `folder`, where a later call finds and reuses it.
        overwrite: Replace the files of an earlier export.
        dry_run: Only estimate the time and memory that the call would take.

    Returns:
        A table with a row for the original and for each candidate, in which `chosen` marks the
        exported one. Its `attrs` hold the paths of the `run` and of the report (`page`). After a
        dry run, the table lists the schemes that fit, and `attrs` hold `seconds` and `memory`.

    Raises:
        InputError: If an argument is bad, if the machine lacks the memory or disk space, or if no
            candidate is within the budget.

    Example:
        >>> frame = sparsecal.ship(model, batches, "out", max_kl=0.5, weights="int8")
        >>> frame["weights"].tolist(), int(frame["chosen"].sum())
        (['original', 'int8', 'int8'], 1)
    """
    ship_config = ShipConfig(
        as_path(folder),
        max_kl,
        [weights] if isinstance(weights, str) else weights or (),
        as_patterns(unrounded),
        max_memory,
        tokens,
        run_folder=None if run is None else as_path(run),
        own_replies=own_replies,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    # This import is late because it imports transformers.
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

    checkpoint = None
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(os.fspath(model))
        original = load_original(checkpoint, ship_config)
    else:
        original = exportable(model)
        if original.name_or_path and (tokenizer is None or batches is None):
            # The model's checkpoint may have been moved, or may have no tokenizer.
            with suppress(InputError):
                checkpoint = Checkpoint(original.name_or_path)
    if tokenizer is None and checkpoint is not None:
        tokenizer = checkpoint.tokenizer
    if batches is None:
        if checkpoint is None:
            raise InputError("the bundled text needs the tokenizer of a checkpoint: give batches")
        warn("no batches were given: the budget holds for the bundled text, and may not for yours")
        source = Source((CALIBRATION_TEXT, SCORING_TEXT))
        batches, ship_config.data_name = read_batches(source, checkpoint, tokens), source.describe()
    return run_pipeline(ship_config, original, tokenizer, batches)


def load_original(checkpoint: "Checkpoint", ship_config: ShipConfig) -> Any:
    """Load the model to ship, in the checkpoint's own dtype.

    Args:
        checkpoint: The checkpoint to load. It must hold all of the model's weights.
        ship_config: Its schemes decide the device. Quantized weights have kernels only on the CPU,
            so the model goes to the best device only if it is to stay unquantized.

    Returns:
        The transformers model.
    """
    device = None if ship_config.schemes == (UNQUANTIZED,) else "cpu"
    model = checkpoint.load(Placement(checkpoint.stored_dtype, device))
    checkpoint.require_all_weights()
    return model


def read_batches(
    source: Source, checkpoint: "Checkpoint", tokens: int, seq_len: int | None = None
) -> list[dict[str, Any]]:
    """Tokenize more than enough of a text for the pipeline to draw its splits from.

    Args:
        source: The files or dataset to read.
        checkpoint: The checkpoint whose tokenizer and context length apply.
        tokens: About how many tokens the pipeline will use.
        seq_len: The most tokens in a sequence. None keeps chats whole, and cuts prose into windows.

    Returns:
        Batches of one sequence each, with `input_ids` [1, tokens]. Chats have `labels` that are
        -100 outside their replies.
    """
    window = checkpoint.seq_len(seq_len)
    windows = draw_windows(
        replace(source, marks_replies=True, marks_prompts=True),
        checkpoint.tokenizer,
        # This is enough even for chats of only 32 tokens, and for two sequences in each split.
        count=max(tokens // 32, 6),
        length=window if seq_len else min(window, _PROSE_WINDOW),
        vocabulary=checkpoint.vocabulary,
        longest=seq_len or min(context_length(checkpoint.config), _MAX_CHAT_TOKENS),
    )
    return checkpoint.batches(windows, 1)


def run_pipeline(
    ship_config: ShipConfig, model: Any, tokenizer: Any, batches: Iterable[Batch]
) -> pd.DataFrame:
    """Do the work of `ship`, once the model and the data are loaded.

    Args:
        ship_config: The checked settings.
        model: The original, a dense causal language model. It is not changed.
        tokenizer: The model's tokenizer, or None if it has none.
        batches: Token ids [batch, tokens], or mappings that hold them and perhaps `labels`.

    Returns:
        The table that `ship` returns.
    """
    require_dense(exportable(model), "ship")
    if not is_causal_language_model(model):
        raise InputError(f"ship needs a causal language model, not {type(model).__name__}")
    undo_rescaling(model)
    # The report needs matplotlib. A broken installation should fail before the slow work.
    require("matplotlib.figure", "plots")
    splits = split_data(model, batches, ship_config.tokens, ship_config.own_replies)
    try:
        return _run_stages(ship_config, model, tokenizer, splits, may_use_gpu=True)
    except torch.OutOfMemoryError:
        if model.device.type != "cpu":
            raise
    # No estimate can promise that a GPU is large enough. The second attempt reuses all the work
    # that the first one stored in the run's folder.
    note("the GPU ran out of memory, so the CPU takes over")
    gc.collect()
    return _run_stages(ship_config, model, tokenizer, splits, may_use_gpu=False)


def _run_stages(
    ship_config: ShipConfig, model: Any, tokenizer: Any, splits: Splits, may_use_gpu: bool
) -> pd.DataFrame:
    """Forecast, calibrate, search, time and export, and return the table of candidates."""
    folder, budget = ship_config.folder, ship_config.budget

    # Stage 1: Refuse what cannot fit on this machine, and say how long the rest will take.
    sizes, needs = _sizes_within_limit(ship_config, model), estimate_needs(model, splits)
    sizes = schemes_that_fit(needs, sizes, ship_config.run_folder or folder)
    run_name = _run_name(model, splits)
    run_folder = ship_config.run_folder or folder.parent / RUNS_FOLDER / run_name
    run = _finished_run(run_folder, run_name)
    note("sequences: {} for calibration, {} for search, {} to confirm".format(*map(len, splits)))
    # `worker` is a copy of the model on a GPU that has room, or else the model itself. It does the
    # calibrating and scoring. Quantizing and timing stay on the model's own device.
    gpu_bytes = weight_bytes(model) + needs.memory(max(sizes.values()))
    gpu = gpu_with_room(gpu_bytes) if may_use_gpu else None
    worker = copy_to_device(model, gpu)
    with upcasting(worker):
        estimate = forecast(worker, splits, needs, sizes, is_calibrated=run is not None)
    note(str(estimate))
    if ship_config.dry_run:
        frame = pd.DataFrame({"weights": list(sizes), "bytes": list(sizes.values())})
        frame.attrs |= {"seconds": estimate.seconds, "memory": estimate.memory}
        return frame

    # Stage 2: Calibrate, unless an earlier call has done so.
    note(f"the run is kept in {run_folder}")
    run_folder.mkdir(parents=True, exist_ok=True)
    with upcasting(worker):
        if lacks_reply(splits.search[0]):
            splits = with_own_replies(worker, splits, tokenizer, run_folder / REPLIES_FILE)
        warn_if_too_few_tokens(model, splits)
        if run is None:
            run = _calibrate(ship_config, worker, splits, run_name, run_folder)

    # Stage 3: Quantize with each scheme, and search for its highest sparsity within the budget.
    scorer = Scorer(worker, run, run_folder, splits, progress_with_trim)
    quantized, candidates = {}, list[Candidate]()
    for scheme in sizes:
        if not ship_config.schemes and cannot_win(scheme, candidates):
            note(f"left out {scheme}, which would read too many bytes per token to be the fastest")
            continue
        note(f"trying {scheme} weights")
        spec = _quantization_spec(ship_config, scheme, scorer.plan(0))
        quantized[scheme] = _quantize_to_disk(model, spec, run_folder)
        label = " but ".join([scheme, *ship_config.unrounded])
        score = partial(scorer.scores, copy_to_device(quantized[scheme], gpu), label)
        candidates += find_candidates(scheme, score, budget)
        # This frees the copy on the GPU before the next one is made.
        del score
    if not any(candidate.is_within_budget for candidate in candidates):
        raise _over_budget_error(candidates, ship_config)

    # Stage 4: Time the candidates. The winner and the original then answer the same prompts.
    prompts = [prompt_of(model, sample) for sample in splits.confirmation[: 2 * _SAMPLE_PROMPTS]]
    prompts = sorted(prompts, key=torch.numel)[:_SAMPLE_PROMPTS]
    with ExitStack() as stack:
        # The candidates of one scheme share its weights, but each needs modules for its own masks.
        models = [quantized_copy(quantized[candidate.scheme], None) for candidate in candidates]
        for sparse, candidate in zip(models, candidates, strict=True):
            # The run's name has proved that the weights match, so no fingerprint is needed.
            plan = replace(scorer.plan(candidate.target), fingerprint=None)
            stack.enter_context(sparsify(sparse, plan, kernels=True))
        speeds, best = benchmark.time_candidates(
            model, models, candidates, sizes, prompts, progress
        )
        sparse_answers = generation.generate_answers(models[best], prompts, tokenizer, progress)
    with upcasting(worker):
        original_answers = generation.generate_answers(worker, prompts, tokenizer, progress)
    winner = candidates[best]
    copy_winner = partial(quantized_copy, quantized[winner.scheme], None)
    plan = scorer.plan(winner.target)
    # The export needs the memory of the other models. Only the garbage collector can free them,
    # since a model and its hooks refer to each other.
    del quantized, models, sparse, scorer, worker
    gc.collect()

    # Stage 5: Write the report into the run's folder, and export the winner.
    sizes[ship_table.ORIGINAL] = weight_bytes(model)
    frame = ship_table.candidates_frame(candidates, speeds, sizes, best)
    method = ship_table.method(budget, winner.scores.tokens, _hardware(model), TIMED_PROMPT_TOKENS)
    answers = list(zip(original_answers, sparse_answers, strict=True))
    endings = ship_table.describe_endings(answers, generation.ANSWER_TOKENS)
    page_path = run_folder / f"ship-{folder.name}.html"
    frame.attrs |= {"run": str(run_folder), "page": str(page_path), "endings": endings}
    # This import is late because it needs the plots extra.
    from sparsecal._report.pages import shipping_page

    prompt_texts = [generation.text_of(prompt[0].tolist(), tokenizer) for prompt in prompts]
    examples = zip(prompt_texts, answers, strict=True)
    page = shipping_page(model.name_or_path, frame, method, budget, examples, endings)
    write_bytes(page_path, page.encode())
    note(f"writing {folder}")
    table = ship_table.markdown(frame, method)
    write_export(model, copy_winner, plan, folder, tokenizer, ship_config.overwrite, appendix=table)
    return frame


def _quantization_spec(
    ship_config: ShipConfig, scheme: Any, plan: Plan | None = None
) -> QuantizationSpec | None:
    """Return how to quantize for one of the schemes to try, or None to keep the weights."""
    return None if scheme == UNQUANTIZED else QuantizationSpec(scheme, ship_config.unrounded, plan)


def _quantize_to_disk(model: Any, spec: QuantizationSpec | None, folder: Path) -> Any:
    """Return a quantized copy whose weights are in files, so that memory holds only one scheme."""
    quantized = quantized_copy(model, *spec) if spec else quantized_copy(model, None)
    map_quantized_weights(quantized, folder)
    # The kernels transpose an unquantized layer's weight in place. If the copy shared that weight,
    # the original would be timed in a layout that makes it several times slower.
    shared = {weight for module in quantized.modules() for weight in float_weights_in(module)}
    copies = {weight: copy.deepcopy(weight) for weight in shared}
    for module in quantized.modules():
        for name, weight in module._parameters.items():
            module._parameters[name] = copies.get(weight, weight)
    return quantized


def _sizes_within_limit(ship_config: ShipConfig, model: Any) -> dict[str, int]:
    """Return the bytes of the weights under each scheme to try, less those over `max_memory`."""
    on_cpu = model.device.type == "cpu"
    schemes = ship_config.schemes or (DEFAULT_SCHEMES if on_cpu else (UNQUANTIZED,))
    if not on_cpu and set(schemes) != {UNQUANTIZED}:
        raise InputError("quantized weights have kernels only on the CPU: move the model there")
    sizes, too_large, limit = {}, [], ship_config.max_bytes
    for scheme in schemes:
        size = weight_bytes(model, _quantization_spec(ship_config, scheme))
        if size <= limit:
            sizes[scheme] = size
        else:
            too_large.append(f"{scheme} takes {megabytes(size)}")
    if not sizes:
        raise InputError(f"no scheme fits in {megabytes(limit)}: {', '.join(too_large)}")
    if too_large:
        note(f"left out as too large: {', '.join(too_large)}")
    return sizes


def _run_name(model: Any, splits: Splits) -> str:
    """Return a hash of the weights, the model's config and the calibration data.

    The hash reads every weight, since a run's fingerprint would miss a change to a few rows.
    """
    checksums = [
        zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
        for tensor in model.state_dict().values()
    ]
    identity = model.name_or_path, model.config.to_json_string(), model.dtype, model.device.type
    key = repr((identity, checksums, digest(splits.calibration)))
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def _finished_run(run_folder: Path, run_name: str) -> Run | None:
    """Return the run that an earlier call finished in the folder, or None if there is none."""
    if not (run_folder / STATE).exists():
        return None
    run = load_run(run_folder)
    if run.settings.recipe.tokens != run_name:
        raise InputError(f"{run_folder} holds a run of another model or data: choose a new folder")
    return run if run.settings.finished else None


def _calibrate(
    ship_config: ShipConfig, model: Any, splits: Splits, run_name: str, run_folder: Path
) -> Run:
    """Calibrate with allocation by sensitivity, and resume any unfinished run in the folder."""
    # `Recipe.tokens` identifies what a run was made from, so it stores the run's name.
    recipe = Recipe(tokens=run_name, revision=ship_config.revision)
    settings = Settings(
        _CALIBRATION_SPARSITY, data=ship_config.data_name, allocate="sensitivity", recipe=recipe
    )
    with activations_spilled(model, run_folder):
        return calibrate_run(
            model,
            [calibration_batch(sample) for sample in splits.calibration],
            settings,
            output=run_folder,
            overwrite=False,
            resume=True,
            distributed=False,
            progress=progress_with_trim,
            is_brief=True,
        )


def _over_budget_error(candidates: Sequence[Candidate], ship_config: ShipConfig) -> InputError:
    """Return the error for when every candidate is over the budget, which names the closest."""
    budget = ship_config.budget
    closest = min(candidates, key=lambda candidate: budget.fraction_used(candidate.scores))
    kl = ship_table.format_kl(closest.scores.kl, closest.scores.kl_stderr)
    return InputError(
        f"nothing stays within {budget}, so {ship_config.folder} is not written. The closest is "
        f"{closest.scheme} with nothing masked, at {kl}: raise the budget, or try more bits"
    )


def _hardware(model: Any) -> str:
    """Describe the device on which the model was timed."""
    if model.device.type == "cuda":
        return torch.cuda.get_device_name(model.device)
    return f"{torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}"
