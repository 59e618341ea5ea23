"""How decode attention divides a batch's cached tokens among its programs."""

from functools import cache
from itertools import product
from typing import NamedTuple

from vllm_plugin.devices.cuda.kernels.launch import DeviceProperties

# One program merges a request's splits, so more of them would cost more than they save.
MAX_SPLITS = 32
# The keys and values of one loop iteration. Each program has two such tiles in flight.
TILE_BYTES = 32 * 1024
# With more positions, Triton would exchange their addresses through shared memory.
MAX_TILE = 64
# A context up to this length takes one program, which has it in registers when its wait ends.
WIDE_TILE = 256
MAX_RESIDENT_PROGRAMS = 3
# A program's shared memory beside its two tiles, including the 1 KiB that CUDA reserves.
SHARED_OVERHEAD_BYTES = 11 * 1024


class DecodeTiling(NamedTuple):
    """The parameters of decode attention that change only its speed and its rounding.

    Attributes:
        tile: The cached tokens that a program loads before its wait. A split has whole tiles.
        programs_per_sm: The splits per SM to divide among the requests and KV heads.
        min_split_tiles: The fewest tiles that are worth a split of their own.
        num_stages: Half of them go to the block table, on which the cache's addresses depend.
            With one stage, each iteration prefetches the next tile into L2 instead.
        prefetch_tiles: The tiles that a program requests before its wait, a power of two.
        loop_tile: The cached tokens of one loop iteration, or 0 for `tile`.
    """

    tile: int
    programs_per_sm: int
    min_split_tiles: int = 1
    num_warps: int = 4
    num_stages: int = 5
    prefetch_tiles: int = 1
    loop_tile: int = 0


@cache
def get_default_tiling(head_bytes: int, device: DeviceProperties) -> DecodeTiling:
    """Return a tiling whose splits fill the GPU once. `head_bytes` is a key's padded size."""
    tile = min(max(TILE_BYTES // (2 * head_bytes), 16), MAX_TILE)
    resident_count = device.shared_bytes // (4 * tile * head_bytes + SHARED_OVERHEAD_BYTES)
    if head_bytes > 512:  # Four warps would spill registers, and eight take all of an SM's.
        return DecodeTiling(tile, programs_per_sm=1, num_warps=8)
    return DecodeTiling(tile, min(max(resident_count, 1), MAX_RESIDENT_PROGRAMS))


@cache
def get_decode_tiling(
    is_small_batch: bool, head_bytes: int, device: DeviceProperties
) -> DecodeTiling:
    """Return the tiling for one token per request and a 16-bit cache."""
    if is_small_batch or head_bytes > 256:
        return get_default_tiling(head_bytes, device)
    # Small tiles let an SM hold more programs, which hide each other's start and end. Two waves of
    # splits even out contexts of different lengths.
    resident_count = min(device.shared_bytes // (4 * 32 * head_bytes + 1024), 4)
    return DecodeTiling(32, 2 * resident_count, min_split_tiles=8, prefetch_tiles=2)


def list_start_tilings(
    is_small_batch: bool, head_bytes: int, device: DeviceProperties
) -> list[DecodeTiling]:
    """Return the alternatives to `get_decode_tiling` that the first start times.

    At a long context the time varies by 15% with how evenly the splits fill the GPU, and no tiling
    is the fastest for all shapes. Only the wide tile is not a variant that a default compiles too.
    """
    default = get_decode_tiling(is_small_batch, head_bytes, device)
    other = get_decode_tiling(not is_small_batch, head_bytes, device)
    tilings = [default._replace(tile=other.tile, prefetch_tiles=other.prefetch_tiles)]
    if not is_small_batch:
        # Never fewer splits: the timed contexts are of equal length, which hides their imbalance.
        programs_per_sm = 3 * default.programs_per_sm // 2
        tilings += [each._replace(programs_per_sm=programs_per_sm) for each in (default, *tilings)]
    elif device.capability == 90 and head_bytes <= 256:
        wide = DecodeTiling(WIDE_TILE, programs_per_sm=1, num_warps=8)
        tilings += [wide._replace(num_stages=1), wide._replace(loop_tile=MAX_TILE)]
    return [tiling for tiling in dict.fromkeys(tilings) if tiling != default]


def list_tilings(default: DecodeTiling) -> list[DecodeTiling]:
    """Return the alternatives to `default`. Those that need no compilation come first."""
    tiles = dict.fromkeys([default.tile, max(default.tile // 2, 16)])
    prefetches = dict.fromkeys([default.prefetch_tiles, 1, 2])
    tilings = (
        default._replace(
            tile=tile,
            prefetch_tiles=prefetched,
            programs_per_sm=factor * default.programs_per_sm,
            min_split_tiles=min_tiles,
        )
        for tile, prefetched, factor, min_tiles in product(tiles, prefetches, (1, 2), (1, 2, 8))
    )
    return [tiling for tiling in tilings if tiling != default]
