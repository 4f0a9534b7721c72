/* A ring of stages in shared memory, which the copy engine fills for the wgmma kernels. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_STAGES_CUH
#define SOFTDOT_CUDA_SCALED_DOT_STAGES_CUH

#include "cuda/hopper.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {

SD_DEVICE char *swizzled_memory() {
    extern __shared__ __align__(SD_SWIZZLE_BYTES) char swizzled_shared_memory[];
    return swizzled_shared_memory;
}

/* Each warp has its own place in the ring, which goes on from one tile to the next. */
struct ring_place {
    int slot = 0, parity = 0;

    static SD_DEVICE phase_barrier &full(int of_slot) { return barriers()[of_slot]; }
    static SD_DEVICE phase_barrier &used(int of_slot) {
        return barriers()[SD_MOST_STAGES + of_slot];
    }

    /* So many arrivals fill a stage, and free it. A barrier of the block must follow. */
    static SD_DEVICE void open(int stages, int fillers, int users) {
        if (static_cast<int>(threadIdx.x) >= stages)
            return;
        full(static_cast<int>(threadIdx.x)).init(fillers);
        used(static_cast<int>(threadIdx.x)).init(users);
        show_to_tensor_cores();
    }

    SD_DEVICE void move_on(int stages) {
        if (++slot == stages)
            slot = 0, parity ^= 1;
    }

  private:
    static SD_DEVICE phase_barrier *barriers() {
        __shared__ phase_barrier all[2 * SD_MOST_STAGES];
        return all;
    }
};

} // namespace sd

#endif
