// The device interface of warpstore. Names in ws::detail are private.
#pragma once

#include "warpstore/array.cuh"
#include "warpstore/log.cuh"
#include "warpstore/skiplist.cuh"
#include "warpstore/store.cuh"
#include "warpstore/tlb.cuh"
