"""A stage's record, as the kernels read it. csrc/common/contract.h has the same layout.

A record is `WORDS` numbers in the state's precision. Its outputs are the destination and then the
planes that it writes. Each has coefficients on the source, target, noise and planes read.
"""

MAX_READS = 8
MAX_WRITES = 3

# The words of the head.
USES, NOISE_TIME, DRAW, NEXT_TIME = range(4)

# The words of an output, counted from `OUTPUTS + OUTPUT_WORDS * output`.
OUTPUTS = 4
ON_SOURCE, ON_TARGET, ON_NOISE, PLANE, ON_PLANES = range(5)
OUTPUT_WORDS = ON_PLANES + MAX_READS

READS = OUTPUTS + OUTPUT_WORDS * (1 + MAX_WRITES)
WORDS = READS + MAX_READS

# A stage that touches no plane needs only the start of its record.
SHORT_WORDS = OUTPUTS + ON_PLANES

# The bits of `USES`. GUIDED: the source has two branches. DOUBLED: so has the destination.
SOURCE, TARGET, NOISE, GUIDED, DOUBLED, TIME = (1 << bit for bit in range(6))
READS_SHIFT, WRITES_SHIFT = 8, 12

# `DRAW` is a stream plus the number of earlier draws at the same time.
START_STREAM, STEP_STREAM = 0, 1 << 16


def uses(flags: int, reads: int = 0, writes: int = 0) -> int:
    return flags | reads << READS_SHIFT | writes << WRITES_SHIFT


def reads_of(used: int) -> int:
    return used >> READS_SHIFT & 15


def writes_of(used: int) -> int:
    return used >> WRITES_SHIFT


def covering(stages: list[int]) -> int:
    """The least `uses` that covers those of all the stages."""
    flags = 0
    for used in stages:
        flags |= used & 255
    return uses(flags, max(map(reads_of, stages)), max(map(writes_of, stages)))
