"""Tests the hand-written vector instructions, including those for other CPUs than this one."""

import ctypes
import re
from functools import partial

import pytest
import torch
from llvmlite import binding, ir

from sparsecal._engine.gemm_instructions import (
    COLUMNS_BY_LANES,
    DEPTH,
    TOKENS,
    emit_microkernel,
    emit_narrow,
    emit_panel,
)
from sparsecal._engine.gemv_instructions import emit_finish, emit_row_block
from sparsecal._hf.quantization.packing import dequantize_outputs, pack
from sparsecal._jit import pool, simd, vectors
from sparsecal._jit.vectors import F32, I16, I32, I64
from sparsecal._schemes import SCHEMES

FLOATS, PAIRS, BYTES, INDICES = (t.as_pointer() for t in (F32, I32, ir.IntType(8), I64))
# This has each emitter and the LLVM types of its arguments.
EMITTERS = {
    "pause": (pool.emit_pause, []),
    "add": (emit_row_block, [FLOATS, FLOATS, BYTES, INDICES, FLOATS, I64, BYTES, INDICES, I64]),
    "finish": (emit_finish, [FLOATS, FLOATS]),
    "unpack": (emit_panel, [PAIRS, FLOATS, BYTES, I64, I64, INDICES, I64]),
    "narrow": (emit_narrow, [PAIRS, FLOATS, I64]),
    "multiply": (emit_microkernel, [FLOATS, I64, PAIRS, FLOATS, PAIRS, FLOATS, I64]),
}

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
# These inputs get a residual row under a scheme that gives one to only some.
RESIDUAL_INPUTS = torch.tensor([0, 1, 5, 10])


def module_of(name, machine, /, **options):
    """Return an LLVM module whose only function, `name`, has the code of that emitter."""
    module, (emit, argument_types) = ir.Module(), EMITTERS[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), name)
    emit(builder := ir.IRBuilder(function.append_basic_block()), *function.args, **options)
    builder.ret_void()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return binding.parse_assembly(str(module))


def run(name, *arguments, **options):
    """Compile an emitter's code for this CPU, and call it on integers and tensors."""
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    machine = target.create_target_machine(features=features, jit=True)
    engine = binding.create_mcjit_compiler(module_of(name, machine, **options), machine)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    values = (arg if isinstance(arg, int) else arg.data_ptr() for arg in arguments)
    prototype(engine.get_function_address(name))(*values)


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    """Return a register size, in lanes of 32 bits.

    If this CPU's registers are smaller, plain arithmetic replaces x86's two 16-bit multiplications.
    """

    def multiply_high(self, left, right):
        builder, wide = self.builder, ir.VectorType(I32, left.type.count)
        product = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        rounded = builder.ashr(builder.add(product, wide(1 << 14)), wide(15))
        return builder.trunc(rounded, ir.VectorType(I16, wide.count))

    if request.param > simd.REGISTER_LANES:
        monkeypatch.setattr(vectors, "_PMADDWD", {})
        monkeypatch.setattr(vectors.Vectors, "multiply_high", multiply_high)
    return request.param


def random_packed(inputs, outputs, scheme):
    """Return random packed rows, and their weights [rows, outputs] without the output scales."""
    residual_inputs = RESIDUAL_INPUTS if scheme.lists_residual_inputs else None
    rows, _ = pack(torch.randn(outputs, inputs), scheme, residual_inputs)
    # The sign of the output scales says whether there are zero points.
    sign = -1 if scheme.has_zero_points else 1
    scales = torch.full((outputs,), sign).bfloat16().view(torch.int16)
    return rows, sign * dequantize_outputs(rows, scales, torch.arange(outputs))


@pytest.mark.parametrize("bits", [4, 8])
def test_every_register_size_gives_the_same_gemv(bits, lanes):
    (rows, weights), x = random_packed(8, 3 * 128, SCHEMES[f"int{bits}"]), torch.randn(8)
    sums, factor_sums = torch.zeros(3, 128), torch.zeros(4, 4)
    starts = torch.arange(8) * rows.shape[1]
    options = {"bits": bits, "lanes": lanes}
    run(
        "add",
        sums,
        factor_sums,
        rows,
        starts,
        x,
        3,
        rows,
        starts,
        int(bits == 4),
        vnni=False,
        **options,
    )
    for tile in range(3):
        run("finish", sums[tile], factor_sums[tile], **options)
    torch.testing.assert_close(sums.flatten(), x @ weights, rtol=0, atol=1e-3 * weights.std())


@every_scheme
@pytest.mark.parametrize("lanes", COLUMNS_BY_LANES, indirect=True)
def test_every_register_size_gives_the_same_gemm(scheme, lanes):
    (rows, weights), columns = random_packed(11, 128, scheme), COLUMNS_BY_LANES[lanes]
    x = torch.zeros(TOKENS, DEPTH, dtype=torch.int16)
    x[:, :11] = torch.randint(-9000, 9000, (TOKENS, 11))
    panel = torch.zeros(128 // columns, DEPTH // 2, columns, dtype=torch.int32)
    scales, x_scales, sums = torch.empty(128), torch.rand(TOKENS), torch.zeros(len(x), 128)
    chosen = RESIDUAL_INPUTS if scheme.lists_residual_inputs else torch.arange(len(rows) - 11)
    to_residual = torch.zeros(11, dtype=torch.long)
    to_residual[chosen] = (11 + torch.arange(len(chosen)) - chosen) * rows.shape[1]
    options = {"bits": scheme.bits, "lanes": lanes}
    run(
        "unpack",
        panel,
        scales,
        rows,
        rows.shape[1],
        11,
        to_residual,
        int(scheme.has_zero_points),
        **options,
    )
    multiply = partial(run, "multiply", tokens=TOKENS, lanes=lanes, vnni=False)
    for index, strip in enumerate(panel):
        multiply(sums[:, index * columns :], 128, strip, scales[index * columns :], x, x_scales, 6)
    expected = (x[:, :11] * x_scales[:, None]) @ weights[:11].index_add(0, chosen, weights[11:])
    assert (sums - expected).norm() < 3e-4 * expected.norm()


@pytest.mark.skipif(not simd.HAS_VNNI, reason="8-bit inputs need VNNI")
@pytest.mark.parametrize(
    "lanes", [size for size in COLUMNS_BY_LANES if size <= simd.REGISTER_LANES]
)
@pytest.mark.parametrize("pairs", [1, 7, DEPTH // 2])
def test_a_narrowed_panel_multiplies_as_its_rounded_weights_do(lanes, pairs):
    columns = COLUMNS_BY_LANES[lanes]
    # The columns range from weights that need no rounding to those that fill 16 bits.
    peaks = torch.logspace(1, 4.5, columns)[:, None]
    panel = ((2 * torch.rand(DEPTH // 2, columns, 2) - 1) * peaks).short()
    weights, scales = panel.mT.flatten(0, 1)[: 2 * pairs].float(), torch.ones(columns)
    run("narrow", panel, scales, pairs, lanes=lanes)
    stored = panel.view(torch.uint8).mT.flatten(0, 1)[: 2 * pairs]
    rounded = (stored.float() - 128) * scales
    assert ((rounded - weights).abs() <= 0.501 * scales).all()
    assert (127 * scales < 1.01 * weights.abs().amax(0).clamp(min=128)).all()

    x, sums = torch.zeros(TOKENS, 2 * DEPTH, dtype=torch.int8), torch.zeros(TOKENS, columns)
    x[:, : 2 * pairs] = torch.randint(-127, 128, (TOKENS, 2 * pairs))
    x.view(torch.int32)[:, DEPTH // 4] = -128 * x.sum(1)
    arguments = sums, columns, panel, scales, x, torch.ones(TOKENS), -(-pairs // 2)
    run("multiply", *arguments, tokens=TOKENS, lanes=lanes, vnni=True, bits=8)
    expected = x[:, : 2 * pairs].double() @ rounded.double()
    assert ((sums - expected).abs() < 1e-5 * expected.abs().amax(0)).all()


def assembly(name, triple, cpu, /, **options):
    """Cross-compile an emitter's code for a CPU, and return its instructions as lines."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    lines = machine.emit_assembly(module_of(name, machine, **options)).splitlines()
    return [line for line in lines if re.match(r"\t[a-z]", line)]


X86 = "x86_64-unknown-linux-gnu"
# For each CPU, this has its target, its name in LLVM, its lanes, whether it has VNNI, and the text
# that marks a vector register in its assembly.
CPUS = {
    "AVX2": (X86, "haswell", 8, False, "ymm"),
    "AVX-512": (X86, "skylake-avx512", 16, False, "zmm"),
    "VNNI": (X86, "cascadelake", 16, True, "zmm"),
    "NEON": ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, False, ".4s"),
}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", CPUS)
def test_the_gemv_is_vectorized(bits, name):
    triple, cpu, lanes, vnni, register = CPUS[name]
    lines = assembly("add", triple, cpu, bits=bits, lanes=lanes, vnni=vnni)
    # The code covers three tiles: a loop over pairs of tiles, and then an odd last one.
    registers = 3 * 128 // lanes
    fused = [line for line in lines if ("fmadd" in line or "fmla" in line) and register in line]
    assert len(fused) >= registers
    # Each register of weights, in each of the eight rows, takes at most seven instructions.
    assert len(lines) < 8 * registers * 7


@every_scheme
@pytest.mark.parametrize("name", ["AVX2", "AVX-512", "VNNI"])
def test_the_gemm_compiles_to_16_bit_multiplications(scheme, name):
    triple, cpu, lanes, vnni, register = CPUS[name]
    lines = assembly("unpack", triple, cpu, bits=scheme.bits, lanes=lanes)
    lines += assembly("multiply", triple, cpu, tokens=TOKENS, lanes=lanes, vnni=vnni)
    for instruction in ("vpmulhrsw", "vpdpwssds" if vnni else "vpmaddwd"):
        assert any(instruction in line and register in line for line in lines)


@pytest.mark.parametrize(
    ("name", "machine", "instruction"), [("AVX2", "x86_64", "pause"), ("NEON", "aarch64", "isb")]
)
def test_a_waiting_thread_pauses(name, machine, instruction):
    assert instruction in assembly("pause", *CPUS[name][:2], machine=machine)[0]


def test_neon_takes_no_more_instructions_for_a_register_than_avx2():
    def count(name):
        triple, cpu, lanes, vnni, _ = CPUS[name]
        return lanes * len(assembly("add", triple, cpu, bits=4, lanes=lanes, vnni=vnni))

    assert count("NEON") <= count("AVX2")
