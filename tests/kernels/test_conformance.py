"""One suite for every kernel: each instruction set, CUDA, Triton and plain PyTorch."""

import math
import random
from dataclasses import replace

import pytest
import torch

from rfkern.kernels import contract
from rfkern.kernels.conformance import EVERYTHING, Case, mismatch, short_pass
from rfkern.kernels.contract import Operands
from rfkern.plan import record

SINGLES = [torch.float32, torch.bfloat16, torch.float16]
MODES = ["nothing", "operands", "records", "places"]
NOISY = record.SOURCE | record.NOISE | record.TIME


def random_case(seed):
    draw = random.Random(seed)
    flags = draw.randrange(64)
    double = draw.random() < 0.2
    return Case(
        rows=draw.choice([1, 2, 3, 8, 37]),
        width=draw.choice([1, 2, 3, 4, 7, 16, 63, 64, 130, 515, 1028]),
        flags=flags if flags & record.SOURCE else flags & ~record.GUIDED,
        reads=draw.choice([0, 1, 1, 2, 4, 5, 8]),
        writes=draw.choice([0, 1, 1, 2, 3]),
        source=torch.float64 if double else draw.choice(SINGLES),
        dest=torch.float64 if double else draw.choice(SINGLES),
        rows_differ=draw.choice(MODES),
        misaligned=draw.random() < 0.25,
        seed=seed,
    )


def band_case(seed):
    """Many short rows that differ only in their numbers, which a CPU runs together."""
    width = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 96, 97][seed // 4]
    shape = {"rows": 5000 // max(width, 4), "width": width, "alike": True}
    return replace(random_case(seed), **shape, rows_differ=MODES[2 + (seed % 5 < 3)])


CASES = [
    *short_pass(),
    *(Case(flags=NOISY, source=a, dest=b) for a in SINGLES for b in SINGLES if a != b),
    *(Case(rows=300, width=w, flags=EVERYTHING, rows_differ=m) for w in (2, 12) for m in MODES),
    Case(rows=70_001, width=1, flags=NOISY),
    Case(rows=70_001, width=2, flags=NOISY, rows_differ="operands"),
    Case(rows=3, width=30_001, flags=EVERYTHING, reads=2, writes=2, rows_differ="places"),
    *map(random_case, range(40)),
    *map(band_case, range(48)),
    *(
        Case(rows=400, width=7, flags=EVERYTHING, rows_differ=mode, alike=True, seed=seed)
        for mode in MODES[2:]
        for seed in range(4)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_launch_matches_the_definition_in_float64(kernel, case):
    assert mismatch(*kernel, case) < 1, case


def head(flags, source=0.0, target=0.0, noise=0.0):
    return [flags, 0.25, record.STEP_STREAM, 0.75, source, target, noise, 0.0]


def test_a_stage_worked_by_hand(kernel):
    backend, device = kernel
    words = [0.0] * record.WORDS
    flags = EVERYTHING & ~record.NOISE
    words[:10] = [*head(record.uses(flags, reads=2, writes=1), 1.0, 10.0), 100.0, 1000.0]
    words[16:22] = [-1.0, 0.0, 0.0, 2, 0.5, 0.0]
    words[record.READS : record.READS + 2] = [2, 0]

    def tensor(values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    planes, times = tensor([[1, 2], [math.nan] * 2, [4, 6]]), tensor([0] * 4)
    scales, aim, dest = tensor([2, 3]), tensor([[7]]), tensor([0] * 4)
    operands = Operands(2, 1, tensor([words]), planes, times, scales=scales, target=aim)
    backend.bind(operands)(0, int(words[0]), tensor([3, 5, 1, 4]), dest)

    guided = [1 + 2 * (3 - 1), 4 + 3 * (5 - 4)]
    assert dest.tolist() == [guided[0] + 70 + 400 + 1000, guided[1] + 70 + 600 + 2000] * 2
    assert planes[[0, 2]].tolist() == [[1, 2], [2 - guided[0], 3 - guided[1]]]
    assert times.tolist() == [0.75] * 4


@pytest.mark.parametrize("dtype", [*SINGLES, torch.float64])
@pytest.mark.parametrize("per_row", [False, True])
def test_a_record_by_value_equals_the_same_record_in_a_table(kernel, dtype, per_row):
    backend, device = kernel
    x, y = torch.randn(2, 5, 37, device=device, dtype=dtype)
    words = head(record.SOURCE | record.TARGET | record.NOISE, 0.3, -1.1, 0.7)
    seed = torch.arange(-2, 3, device=device) if per_row else -(2**40) - 3
    by_value, from_table = torch.empty_like(x), torch.empty_like(x)
    backend.immediate(words, seed, x, y, by_value)
    contract.Backend.immediate(backend, words, seed, x, y, from_table)
    torch.testing.assert_close(
        by_value, from_table, **({"rtol": 0, "atol": 1e-14} if dtype == torch.float64 else {})
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("rows", "width"), [(3, 1), (700, 3), (9, 511), (5, 512), (5, 513), (61, 1237)]
)
def test_a_shared_target_repeats_in_every_row(kernel, dtype, rows, width):
    backend, device = kernel
    target = torch.randn(1, width, device=device).to(dtype)
    dest = target.new_empty(rows, width)
    backend.immediate([record.TARGET, 0, 0, 0, 0, 1, 0, 0], 0, None, target, dest)
    assert torch.equal(dest, target.expand_as(dest))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_every_half_value_is_read_exactly(kernel, half):
    backend, device = kernel
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(half)[None]
    if half == torch.bfloat16:  # Subnormal in float32 too, where hardware may flush.
        values = values.where(~(values.abs() < 2.0**-126), 0)
    widened = torch.empty_like(values, dtype=torch.float32)
    backend.immediate(head(record.SOURCE, 1.0), 0, values, None, widened)
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_halves_round_to_nearest_even_as_torch_does(kernel, half):
    backend, device = kernel
    high = torch.arange(-(2**18), 2**18, 7, dtype=torch.int32, device=device) << 13
    low = torch.tensor([0, 0xFFF, 0x1000, 0x1001], dtype=torch.int32, device=device)
    values = (high[:, None] | low).view(torch.float32).view(1, -1)
    values[0, :5] = torch.tensor([65519.9, 65520, math.inf, -math.inf, 2.0**-25])
    narrowed = torch.empty_like(values, dtype=half)
    backend.immediate(head(record.SOURCE, 1.0), 0, values, None, narrowed)
    torch.testing.assert_close(narrowed, values.to(half), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "largest_good", "bad"),
    [
        (torch.float32, 3.4e38, math.nan),
        (torch.float32, 3.4e38, -math.inf),
        (torch.bfloat16, 3.39e38, 3.4e38),
        (torch.float16, 65519.0, -65520.0),
        (torch.float64, 1e308, math.nan),
    ],
)
@pytest.mark.parametrize("width", [3, 4000])
def test_the_flag_keeps_the_first_stage_and_element_that_is_not_finite(
    kernel, dtype, largest_good, bad, width
):
    backend, device = kernel
    state = torch.promote_types(dtype, torch.float32)
    table = torch.tensor([head(record.SOURCE, 1.0)] * 4, dtype=state, device=device)
    flag = torch.tensor([contract.NO_FAILURE], device=device)
    step = backend.bind(Operands(21, width, table, failure=flag))
    source = torch.full((21 * width,), largest_good, dtype=state, device=device)
    dest = torch.empty_like(source, dtype=dtype)

    step(1, record.SOURCE, source, dest)
    assert flag.item() == contract.NO_FAILURE
    source[[13 * width + 2, 21 * width - 1]] = bad
    step(2, record.SOURCE, source, dest)
    source[0] = bad
    step(3, record.SOURCE, source, dest)
    assert divmod(flag.item(), 2**contract.ELEMENT_BITS) == (2, 13 * width + 2)


def test_with_a_row_table_only_the_failed_slot_is_flagged(kernel):
    backend, device = kernel
    table = torch.tensor([head(record.SOURCE, 1.0)] * 4, device=device)
    places = torch.tensor([[0, 2, 0, 0, 1, 0, 0], [2, 1, 1, 0, 0, 0, 0]], device=device)
    flags = torch.full((3,), contract.NO_FAILURE, device=device)
    source = torch.ones(2, 8, device=device)
    source[1, 5] = math.nan
    step = backend.bind(Operands(2, 8, table, failure=flags, row_table=places))
    step(1, record.SOURCE, source, torch.empty_like(source))
    assert flags.tolist() == [contract.NO_FAILURE, 3 << 40 | 8 + 5, contract.NO_FAILURE]


@pytest.mark.parametrize("records", [1, 3])
def test_neighbouring_short_rows_each_report_their_own_failure(kernel, records):
    backend, device = kernel
    table = torch.tensor([head(record.SOURCE, 1.0)] * 4, device=device)
    places = contract.plain_rows(40, 3, False, device)
    places[:, contract.FIRST] = torch.arange(40) % records
    flags = torch.full((40,), contract.NO_FAILURE, device=device)
    source = torch.ones(40, 3, device=device)
    source[7, 1:] = source[38, 2] = math.inf
    step = backend.bind(Operands(40, 3, table, failure=flags, row_table=places))
    step(1, record.SOURCE, source, torch.empty_like(source))
    failed = {row: flag for row, flag in enumerate(flags.tolist()) if flag != contract.NO_FAILURE}
    assert failed == {row: row % records + 1 << 40 | 3 * row + j for row, j in [(7, 1), (38, 2)]}


@pytest.mark.parametrize("coarse", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("size", [5, 70_001])
def test_a_merge_takes_the_edits_and_keeps_the_precision_of_the_rest(kernel, coarse, widened, size):
    backend, device = kernel
    held = 1 + torch.rand(size, device=device)
    given_in = torch.float32 if widened else coarse
    given, edited = held.to(coarse).to(given_in), torch.arange(size, device=device) % 3 == 1
    given[edited] *= -1
    given[1] = math.nan
    expected = given.float().where(edited, held)
    backend.merge(held, given, coarse)
    torch.testing.assert_close(held, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [*range(1, 10), 15, 17, 73])
def test_thousands_of_short_rows_each_get_their_own_weights_and_scale(kernel, dtype, width):
    backend, device = kernel
    rows, flags = 3000, record.SOURCE | record.TARGET | record.GUIDED
    on_source, on_target, scales = torch.randint(9, (3, rows, 1), device=device).to(dtype)
    source, null, aim = values = torch.randint(9, (3, rows, width), device=device).to(dtype)
    table, plane = aim.new_zeros(rows, record.WORDS), aim.new_empty(1, rows * width)
    table[:, record.USES] = uses = record.uses(flags, writes=1)
    weights, write = torch.cat([on_source, on_target], dim=1), record.OUTPUTS + record.OUTPUT_WORDS
    table[:, record.OUTPUTS : record.OUTPUTS + 2], table[:, write : write + 2] = weights, -weights
    operands = Operands(rows, width, table, plane, scales=scales, target=aim, record_per_row=True)
    backend.bind(operands)(0, uses, values[:2], dest := torch.empty_like(aim))
    assert torch.equal(dest, on_source * (null + scales * (source - null)) + on_target * aim)
    assert torch.equal(plane.view_as(dest), -dest)


def test_operands_that_a_kernel_would_overrun_are_refused():
    table = torch.zeros(1, record.WORDS)
    with pytest.raises(ValueError, match="times must be 4 or more"):
        Operands(4, 2, table, times=torch.zeros(3))
    with pytest.raises(ValueError, match="seeds must be"):
        Operands(4, 2, table, seeds=torch.zeros(4, dtype=torch.int32))
    with pytest.raises(ValueError, match="A plane must hold"):
        Operands(4, 2, table, planes=torch.zeros(1, 7))
