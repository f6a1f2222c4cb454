"""A tensor copy accesses its box, as far as that lies in the tensor."""

import functools

import numpy as np
import pytest
from checking import Case, assert_clean
from scenarios import HEADER, OPTIONS

import warpstore as ws
from warpstore.backends.tensor_map import Im2col, TensorMap
from warpstore.runtime.buffer import address
from warpstore.runtime.queue import runtime_of

pytestmark = pytest.mark.slow

WORDS, S32 = 4096, 3
STORE, LOAD, IM2COL = range(3)
MAP = "struct alignas(64) Map { char bytes[128]; };"
PARAMETERS = """const __grid_constant__ Map map, int* data, int* written, int* loaded, int form,
  int x, int y, int z, int step"""
# Each block copies a box, `step` columns on from the last. The `written` words race with it.
BODY = f"""
  __shared__ __align__(1024) int tile[1024]; __shared__ long full;
  #define TENSOR_LOAD(mode, offsets) PTX("cp.async.bulk.tensor.3d.shared::cluster.global" mode \\
    SIGNALS " [%4], [%0, {{%1, %2, %3}}], [%5]" offsets ";" \\
    :: "l"(&map), "r"(x), "r"(y), "r"(z), AT(tile), AT(&full), "h"(short(1)))
  for (int i = T; i < 1024; i += 32) tile[i] = form == {STORE};
  if (!T) {{ INIT(&full, 1); EXPECT(&full, form == {STORE} ? 0 : 1024); }}
  PROXY_FENCE(); __syncthreads();
  x += B * step;
  if (!T && form == {STORE})
    PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {{%1, %2, %3}}], [%4];" // RACE
        "cp.async.bulk.commit_group;" :: "l"(&map), "r"(x), "r"(y), "r"(z), AT(tile));
  if (!T && form == {LOAD}) TENSOR_LOAD("", "");
  if (!T && form == {IM2COL}) TENSOR_LOAD(".im2col", ", {{%6}}");
  __syncthreads();
  for (int i = T; i < {WORDS}; i += 32) if (written[i]) data[i] = -1;
  WAIT_BULK(0); AWAIT(&full, 0);
  for (int i = T; i < 1024 && !B; i += 32) loaded[i] = tile[i];
"""
# Its rows are padded. Each box has 1,024 bytes.
TENSOR = TensorMap(S32, 0, [40, 12, 5], [192, 192 * 14], [16, 8, 2], [1, 1, 1])
PIXELS = TENSOR._replace(box=Im2col([-1], [-1], 16, 16))
COPIES = {
    "a store": (STORE, TENSOR, (8, 2, 1)),
    "a store past the far edges": (STORE, TENSOR, (32, 9, 4)),
    "a load before the near edges": (LOAD, TENSOR, (-4, -3, -1)),
    "a swizzled load": (LOAD, TENSOR._replace(swizzle=2), (28, 7, 0)),
    "a load of every other row": (
        LOAD,
        TENSOR._replace(box=[16, 16, 2], element_strides=[1, 2, 1]),
        (4, 1, 2),
    ),
    "an im2col load that wraps to the next image": (IM2COL, PIXELS, (8, 5, 1)),
    "an im2col load past the last image": (IM2COL, PIXELS, (32, -1, 4)),
}

pytestmark = pytest.mark.slow


@functools.cache
def case_on(dev):
    return Case(dev, BODY, before=MAP, headers=[HEADER], parameters=PARAMETERS, options=OPTIONS)


def launch(dev, copy, blocks, written, step=0):
    """Return a mask of the words that the copies stored or loaded."""
    form, tensor, coordinates = copy
    data, loaded = dev.asarray(np.arange(2, WORDS + 2, dtype=np.int32)), dev.zeros(1024, "int32")
    encoded = runtime_of(dev).backend.encode_tensor_map(tensor._replace(address=address(data)))
    buffers = data, dev.asarray(written.astype(np.int32)), loaded
    case_on(dev).kernel.launch(blocks, 32, encoded, *buffers, form, *coordinates, step)
    return data.numpy() == 1 if form == STORE else np.isin(data.numpy(), loaded.numpy())


def check(*arguments):
    with ws.check(raises=False) as report:
        launch(*arguments)
    return report


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_races_with_exactly_the_words_that_it_moves(hopper, name):
    moved = launch(hopper, COPIES[name], 1, np.zeros(WORDS))
    assert moved.any()
    assert_clean(check(hopper, COPIES[name], 1, ~moved))
    findings = check(hopper, COPIES[name], 1, moved).findings
    assert [(each.kind, each.count) for each in findings] == [("missing-async-wait", moved.sum())]


def test_the_boxes_that_blocks_store_must_not_overlap(hopper):
    copy, nothing = (STORE, TENSOR, (0, 0, 0)), np.zeros(WORDS)
    # The last boxes would reach the next row, if the tensor's edge did not clip them.
    assert_clean(check(hopper, copy, 4, nothing, 16))
    finding = case_on(hopper).only(check(hopper, copy, 2, nothing, 12), "unsynchronized")
    assert {each.block for each in finding.accesses} == {(0, 0, 0), (1, 0, 0)}
