// The bytes that tensor copies and wgmma operands cover. It needs none of the checker's state.
#pragma once

#include <warpstore/atomics.cuh>

namespace ws {
namespace detail {
namespace checking {

// The operands of a tensor copy.
struct TensorCopy {
  const u32* map;
  int coordinates[5];
  u64 offsets;  // of an im2col copy, 16 bits each
};

// Rows that lie a stride apart. The address of their bytes in the tensor is zero if they have none.
struct Rows {
  u64 address, stride;
  u32 count;
};

// A box of a tensor, as rows of consecutive bytes. See backends/cpu/tensor_map.py for the map's
// bits.
class Box {
 public:
  u32 rows, row_bytes;
  u32 pitch;       // between the rows of its tile in shared memory
  u32 inside = 0;  // how many bytes of a row are in the tensor

  __device__ __forceinline__ explicit Box(const TensorCopy& copy) {
    const u32* map = copy.map;
    u32 traits = map[2], rank = (traits >> 4 & 7) + 1, interleave = traits >> 11 & 3;
    u32 element_bytes = 0x28442884421ull >> 4 * (traits >> 7 & 15) & 15;
    bool is_im2col = traits & 1;
    u64 box = (u64(map[14]) << 8 | map[13] >> 24), steps = map[13];
    origin_ = u64(map[1]) << 32 | map[0];
    if (interleave) {
      inside = pitch = row_bytes = 8 << interleave;
    } else {
      long long start = (long long)copy.coordinates[0] * element_bytes, first = max(start, 0ll);
      row_bytes = ((box & 255) + 1) * element_bytes;
      pitch = max(row_bytes, 16u << (traits >> 13 & 3));
      long long end = min((map[8] + 1ll) * element_bytes, start + row_bytes);
      origin_ += first, inside = max(end - first, 0ll);
    }
    rows = is_im2col ? (map[15] & 1023) + 1 : 1;
    count_ = min(rank - !interleave, 5u);
#pragma unroll 1
    for (u32 index = 0; index < count_; ++index) {
      u32 dimension = index + !interleave;
      Axis& axis = axes_[index];
      axis.last_inside = map[8 + dimension];
      axis.stride = row_bytes;
      if (dimension) {
        axis.stride = (u64(map[7] >> 4 * (dimension - 1) & 15) << 32 | map[2 + dimension]) << 4;
      }
      axis.step = (steps >> 3 * dimension & 7) + 1, axis.offset = 0;
      axis.position = axis.restart = axis.last = copy.coordinates[dimension];
      // A copy takes one slice of an interleaved tensor's channels.
      bool is_slice = interleave && dimension == rank - 2;
      if (!is_im2col && !is_slice) {
        u32 extent = box >> 8 * dimension & 255;
        axis.last += extent, rows *= extent / axis.step + 1;
      } else if (index < rank - 2) {
        u32 width = 16 / (rank - 2), spare = 32 - width;
        axis.restart = int(map[14] >> index * width << spare) >> spare;
        axis.last = axis.last_inside + (int(map[14] >> 16 >> index * width << spare) >> spare);
        axis.offset = copy.offsets >> 16 * index & 0xffff;
      } else if (!is_slice) {
        axis.last = 0x7ffffff0;
      }
    }
  }

  // Advances by a row. Returns the address of its bytes in the tensor, or zero if it has none.
  __device__ __forceinline__ u64 next_row() {
    u64 address = origin_;
    bool is_inside = inside, carries = true;
#pragma unroll 1
    for (u32 index = 0; index < count_; ++index) {
      Axis& axis = axes_[index];
      int coordinate = axis.position + axis.offset;
      is_inside &= coordinate >= 0 && u32(coordinate) <= axis.last_inside;
      address += coordinate * axis.stride;
      if (carries && (carries = (axis.position += axis.step) > axis.last)) {
        axis.position = axis.restart;
      }
    }
    return is_inside ? address : 0;
  }

  // Advances by at most `limit` rows, along the first axis alone.
  __device__ __forceinline__ Rows next_rows(u32 limit) {
    Axis& axis = axes_[0];
    long long coordinate = (long long)axis.position + axis.offset;
    u32 more = 0;
    if (count_ && coordinate >= 0 && coordinate <= axis.last_inside && axis.position <= axis.last) {
      more = min(u32(axis.last - axis.position), u32(axis.last_inside - coordinate)) / axis.step;
      more = min(more, limit - 1);
      axis.position += more * axis.step;
    }
    u64 last = next_row(), stride = more ? axis.stride * axis.step : 0;
    return {last ? last - more * stride : 0, stride, more + 1};
  }

 private:
  // `position` goes up by `step`, and past `last` back to `restart`.
  struct Axis {
    long long stride;
    u32 last_inside;
    int position, step, last, restart, offset;
  };

  u64 origin_;
  u32 count_;
  Axis axes_[5];
};

// Returns the offset in shared memory of a 16-byte chunk of a wgmma operand. An operand has two
// chunks for each of its rows or columns, and those of 16 rows are numbered together.
__device__ __forceinline__ u32 operand_chunk(u64 descriptor, bool is_transposed, u32 chunk) {
  u32 leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  u32 mode = -u32(descriptor >> 62) & 3, width = 16 << mode, line, across, along;
  if (is_transposed) {
    line = chunk % 16;
    across = (chunk / 16 >> mode) * (mode ? leading : stride) + (chunk & ~15u & width - 1);
    along = line / 8 * (mode ? stride : leading);
  } else {
    line = chunk / 2;
    across = line / 8 * stride;
    along = chunk % 2 * (mode ? 16 : leading);
  }
  u32 offset = (descriptor & 0x3fff) * 16 + line % 8 * width + across + along & 0x3ffff;
  return offset ^ (offset / 128 - u32(descriptor >> 49) & (1 << mode) - 1) * 16;
}

}  // namespace checking
}  // namespace detail
}  // namespace ws
