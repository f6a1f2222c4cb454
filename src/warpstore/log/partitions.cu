// Moves pieces of partitions to frames in host memory and back, a warp to a piece.
#include <warpstore.cuh>

using namespace ws::detail;

struct Piece {
  u32 partition, bytes;
  u64 kept, place;
};

template <bool kIntoPartitions>
__global__ void move(PartitionLayout layout, const Piece* pieces, u64 count, u32* frames) {
  u64 index = thread_in_grid() / 32;
  if (index >= count) return;
  Piece piece = pieces[index];
  PartitionData data = layout[piece.partition];
  u32* words = frames + piece.place / 4;
  u64 end = piece.kept + piece.bytes;
#pragma unroll 4
  for (u32 word = lane_id(); 4 * word < piece.bytes; word += 32) {
    if constexpr (kIntoPartitions) {
      data.set_word_at(piece.kept + 4 * word, end, words[word]);
    } else {
      words[word] = data.word_at(piece.kept + 4 * word, end);
    }
  }
}
