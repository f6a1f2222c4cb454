__device__ int portable() { return 7; }
