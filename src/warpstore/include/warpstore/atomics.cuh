// Ordered accesses to global memory, in inline PTX: <cuda/atomic> adds a second to each compile.
// The scope is the GPU, except in the functions that name the host or the block.
#pragma once

namespace ws {
namespace detail {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(16) u128 {
  u64 low, high;
};

#define WS_LOAD(name, qualifiers, Word, constraint)                                                \
  __device__ __forceinline__ Word name(const Word* address) {                                      \
    Word value;                                                                                    \
    asm volatile("ld." qualifiers " %0, [%1];" : "=" constraint(value) : "l"(address) : "memory"); \
    return value;                                                                                  \
  }
WS_LOAD(load_relaxed, "relaxed.gpu.global.u16", u16, "h")
WS_LOAD(load_relaxed, "relaxed.gpu.global.u32", u32, "r")
WS_LOAD(load_relaxed, "relaxed.gpu.global.u64", u64, "l")
WS_LOAD(load_acquire, "acquire.gpu.global.u16", u16, "h")
WS_LOAD(load_acquire, "acquire.gpu.global.u32", u32, "r")
WS_LOAD(load_acquire, "acquire.gpu.global.u64", u64, "l")
WS_LOAD(load_from_host, "relaxed.sys.global.u32", u32, "r")
WS_LOAD(acquire_from_host, "acquire.sys.global.u64", u64, "l")
#undef WS_LOAD

#define WS_WRITE(name, instruction, Word, constraint)                                    \
  __device__ __forceinline__ void name(Word* address, Word value) {                      \
    asm volatile(instruction " [%0], %1;" ::"l"(address), constraint(value) : "memory"); \
  }
WS_WRITE(store_relaxed, "st.relaxed.gpu.global.u16", u16, "h")
WS_WRITE(store_relaxed, "st.relaxed.gpu.global.u32", u32, "r")
WS_WRITE(store_relaxed, "st.relaxed.gpu.global.u64", u64, "l")
WS_WRITE(or_relaxed, "red.relaxed.gpu.global.or.b32", u32, "r")
WS_WRITE(max_relaxed, "red.relaxed.gpu.global.max.u32", u32, "r")
WS_WRITE(store_release, "st.release.gpu.global.u32", u32, "r")
WS_WRITE(store_release, "st.release.gpu.global.u64", u64, "l")
WS_WRITE(store_to_host, "st.relaxed.sys.global.u32", u32, "r")
WS_WRITE(release_to_host, "st.release.sys.global.u32", u32, "r")
WS_WRITE(release_to_host, "st.release.sys.global.u64", u64, "l")
WS_WRITE(add_relaxed, "red.relaxed.gpu.global.add.u32", u32, "r")
WS_WRITE(add_relaxed, "red.relaxed.gpu.global.add.u64", u64, "l")
WS_WRITE(add_release, "red.release.gpu.global.add.u32", u32, "r")
WS_WRITE(add_release, "red.release.gpu.global.add.u64", u64, "l")
#undef WS_WRITE

#define WS_LOAD_8(name, qualifiers)                                                         \
  __device__ __forceinline__ u8 name(const u8* address) {                                   \
    u32 value;                                                                              \
    asm volatile("ld." qualifiers ".u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory"); \
    return value;                                                                           \
  }
WS_LOAD_8(load_relaxed, "relaxed.gpu.global")
WS_LOAD_8(load_acquire, "acquire.gpu.global")
WS_LOAD_8(load_from_host, "relaxed.sys.global")
#undef WS_LOAD_8

__device__ __forceinline__ void store_relaxed(u8* address, u8 value) {
  asm volatile("st.relaxed.gpu.global.u8 [%0], %1;" ::"l"(address), "r"(u32(value)) : "memory");
}

#define WS_LOAD_128(name, qualifiers)                           \
  __device__ __forceinline__ u128 name(const u128* address) {   \
    u128 value;                                                 \
    asm volatile("{ .reg .b128 both; ld." qualifiers            \
                 ".b128 both, [%2]; mov.b128 {%0, %1}, both; }" \
                 : "=l"(value.low), "=l"(value.high)            \
                 : "l"(address)                                 \
                 : "memory");                                   \
    return value;                                               \
  }
WS_LOAD_128(load_relaxed, "relaxed.gpu.global")
WS_LOAD_128(load_in_passing, "relaxed.gpu.global.L1::evict_first")
WS_LOAD_128(load_acquire, "acquire.gpu.global")
WS_LOAD_128(load_from_host, "relaxed.sys.global")
WS_LOAD_128(acquire_in_block, "acquire.cta")
#undef WS_LOAD_128

#define WS_STORE_128(name, qualifiers)                                        \
  __device__ __forceinline__ void name(u128* address, u128 value) {           \
    asm volatile("{ .reg .b128 both; mov.b128 both, {%1, %2}; st." qualifiers \
                 ".b128 [%0], both; }" ::"l"(address),                        \
                 "l"(value.low), "l"(value.high)                              \
                 : "memory");                                                 \
  }
WS_STORE_128(store_relaxed, "relaxed.gpu.global")
WS_STORE_128(release_in_block, "release.cta")
#undef WS_STORE_128

#define WS_FETCH(name, operation, Word, constraint)                   \
  __device__ __forceinline__ Word name(Word* address, Word operand) { \
    Word old;                                                         \
    asm volatile("atom." operation " %0, [%1], %2;"                   \
                 : "=" constraint(old)                                \
                 : "l"(address), constraint(operand)                  \
                 : "memory");                                         \
    return old;                                                       \
  }
WS_FETCH(fetch_add_acquire, "acquire.gpu.global.add.u32", u32, "r")
WS_FETCH(fetch_add_acquire, "acquire.gpu.global.add.u64", u64, "l")
WS_FETCH(fetch_or_acquire, "acquire.gpu.global.or.b32", u32, "r")
WS_FETCH(fetch_or, "acq_rel.gpu.global.or.b32", u32, "r")
// Not atomicAdd. The assembler has one lane add for all, and for 64 bits at a generic address it
// does so in a branch. On a shared H100 the other lanes then at times get tickets that start at 0.
WS_FETCH(take_tickets, "relaxed.gpu.global.add.u64", u64, "l")
WS_FETCH(exchange_relaxed, "relaxed.gpu.global.exch.b64", u64, "l")
#undef WS_FETCH

__device__ __forceinline__ u64 take_ticket(u64* counter) { return take_tickets(counter, 1); }

__device__ __forceinline__ bool replace_acquire(u32* address, u32 expected, u32 desired) {
  u32 old;
  asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(address), "r"(expected), "r"(desired)
               : "memory");
  return old == expected;
}

// Both acquires and releases, and gives the old word.
#define WS_SWAP(type, Word, constraint)                                                      \
  __device__ __forceinline__ Word compare_swap(Word* address, Word expected, Word desired) { \
    Word old;                                                                                \
    asm volatile("atom.acq_rel.gpu.global.cas." type " %0, [%1], %2, %3;"                    \
                 : "=" constraint(old)                                                       \
                 : "l"(address), constraint(expected), constraint(desired)                   \
                 : "memory");                                                                \
    return old;                                                                              \
  }
WS_SWAP("b32", u32, "r")
WS_SWAP("b64", u64, "l")
#undef WS_SWAP

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ __forceinline__ void fence_in_one_order() { asm volatile("fence.sc.gpu;" ::: "memory"); }

}  // namespace detail
}  // namespace ws
