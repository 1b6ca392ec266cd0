"""The hand-written instructions, for CPUs with other registers than this one."""

import ctypes
import re
from functools import partial

import pytest
import torch
from llvmlite import binding, ir

from sparsecal._engine import gemm_instructions, gemv_instructions
from sparsecal._hf.quantization.packing import pack, weights_of
from sparsecal._jit import pool, simd, vectors
from sparsecal._jit.vectors import F32, I16, I32, I64
from sparsecal._schemes import SCHEMES

FLOATS, PAIRS, BYTES, INDICES = (each.as_pointer() for each in (F32, I32, ir.IntType(8), I64))
EMITTERS = {
    "pause": (pool.emit_pause, []),
    "add": (
        gemv_instructions.emit_row_block,
        [FLOATS, FLOATS, BYTES, INDICES, FLOATS, I64, BYTES, INDICES],
    ),
    "finish": (gemv_instructions.emit_finish, [FLOATS, FLOATS]),
    "unpack": (gemm_instructions.emit_panel, [PAIRS, FLOATS, BYTES, I64, I64, INDICES]),
    "multiply": (gemm_instructions.emit_block, [FLOATS, I64, PAIRS, FLOATS, PAIRS, FLOATS, I64]),
}

every_width = pytest.mark.parametrize("width", SCHEMES.values(), ids=SCHEMES)
CHOSEN = torch.tensor([0, 1, 5, 10])


def module_of(name, machine, /, **options):
    module, (emit, kinds) = ir.Module(), EMITTERS[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), name)
    emit(builder := ir.IRBuilder(function.append_basic_block()), *function.args, **options)
    builder.ret_void()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return binding.parse_assembly(str(module))


def run(name, *arguments, **options):
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    machine = target.create_target_machine(features=features, jit=True)
    engine = binding.create_mcjit_compiler(module_of(name, machine, **options), machine)
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    values = (each if isinstance(each, int) else each.data_ptr() for each in arguments)
    kind(engine.get_function_address(name))(*values)


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    """Where this CPU lacks the registers, plain arithmetic stands in for x86's two products."""

    def high_product(self, left, right):
        builder, wide = self.builder, ir.VectorType(I32, left.type.count)
        product = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        rounded = builder.ashr(builder.add(product, wide(1 << 14)), wide(15))
        return builder.trunc(rounded, ir.VectorType(I16, wide.count))

    if request.param > simd.REGISTER_LANES:
        monkeypatch.setattr(vectors, "_PAIR_PRODUCTS", {})
        monkeypatch.setattr(vectors.Vectors, "high_product", high_product)
    return request.param


def unscaled(inputs, outputs, width):
    rows, _ = pack(torch.randn(outputs, inputs), width, CHOSEN if width.chooses_inputs else None)
    ones = torch.ones(outputs).bfloat16().view(torch.int16)
    return rows, weights_of(rows, ones, torch.arange(outputs))


@pytest.mark.parametrize("bits", [4, 8])
def test_every_register_width_gives_the_same_pass(bits, lanes):
    (rows, weights), x = unscaled(8, 3 * 128, SCHEMES[f"int{bits}"]), torch.randn(8)
    sums, offsets, starts = torch.zeros(3, 128), torch.zeros(4, 4), torch.arange(8) * rows.shape[1]
    options = {"bits": bits, "lanes": lanes}
    run("add", sums, offsets, rows, starts, x, 3, rows, starts, vnni=False, **options)
    for tile in range(3):
        run("finish", sums[tile], offsets[tile], **options)
    torch.testing.assert_close(sums.flatten(), x @ weights, rtol=0, atol=1e-3)


@every_width
@pytest.mark.parametrize("lanes", gemm_instructions.COLUMNS, indirect=True)
def test_every_register_width_gives_the_same_panel_product(width, lanes):
    (rows, weights), columns = unscaled(11, 128, width), gemm_instructions.COLUMNS[lanes]
    x = torch.zeros(gemm_instructions.TOKENS, gemm_instructions.DEPTH, dtype=torch.int16)
    x[:, :11] = torch.randint(-9000, 9000, (gemm_instructions.TOKENS, 11))
    panel = torch.zeros(128 // columns, gemm_instructions.PAIRS, columns, dtype=torch.int32)
    worths, x_worths, sums = (
        torch.empty(128),
        torch.rand(gemm_instructions.TOKENS),
        torch.zeros(len(x), 128),
    )
    chosen = CHOSEN if width.chooses_inputs else torch.arange(len(rows) - 11)
    seconds = torch.zeros(11, dtype=torch.long)
    seconds[chosen] = (11 + torch.arange(len(chosen)) - chosen) * rows.shape[1]
    run("unpack", panel, worths, rows, rows.shape[1], 11, seconds, bits=width.bits, lanes=lanes)
    multiply = partial(run, "multiply", tokens=gemm_instructions.TOKENS, lanes=lanes, vnni=False)
    for number, own in enumerate(panel):
        multiply(sums[:, number * columns :], 128, own, worths[number * columns :], x, x_worths, 6)
    expected = (x[:, :11] * x_worths[:, None]) @ weights[:11].index_add(0, chosen, weights[11:])
    assert (sums - expected).norm() < 3e-4 * expected.norm()


def assembly(name, triple, cpu, /, **options):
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
CPUS = {
    "AVX2": (X86, "haswell", 8, False, "ymm"),
    "AVX-512": (X86, "skylake-avx512", 16, False, "zmm"),
    "VNNI": (X86, "cascadelake", 16, True, "zmm"),
    "NEON": ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, False, ".4s"),
}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", CPUS)
def test_the_pass_is_vectorised(bits, name):
    triple, cpu, lanes, vnni, register = CPUS[name]
    lines = assembly("add", triple, cpu, bits=bits, lanes=lanes, vnni=vnni)
    registers = 3 * 128 // lanes  # its code has a loop over two tiles, and then one more
    fused = [line for line in lines if ("fmadd" in line or "fmla" in line) and register in line]
    assert len(fused) >= registers
    assert len(lines) < 8 * registers * 7  # at most seven for a register of weights


@every_width
@pytest.mark.parametrize("name", ["AVX2", "AVX-512", "VNNI"])
def test_the_panels_compile_to_the_16_bit_products(width, name):
    triple, cpu, lanes, vnni, register = CPUS[name]
    lines = assembly("unpack", triple, cpu, bits=width.bits, lanes=lanes)
    lines += assembly(
        "multiply", triple, cpu, tokens=gemm_instructions.TOKENS, lanes=lanes, vnni=vnni
    )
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
