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

/* The whole warp calls this. An address in shared memory depends on a special register, which the
 * compiler would otherwise read again in every round of a loop. */
template <class T>
SD_DEVICE T *kept(T *shared) {
    return static_cast<T *>(
        __cvta_shared_to_generic(__shfl_sync(all_lanes, shared_address(shared), 0)));
}

/* Each warp has its own place in the ring, which goes on from one tile to the next. */
struct ring_place {
    phase_barrier *barriers = kept(all_barriers());
    int slot = 0, parity = 0;

    SD_DEVICE phase_barrier &full(int of_slot) const { return barriers[of_slot]; }
    SD_DEVICE phase_barrier &used(int of_slot) const { return barriers[SD_MOST_STAGES + of_slot]; }

    /* So many arrivals fill a stage, and free it. The warps of a warpgroup call this, since one
     * warp would take its lanes in turn. A barrier must follow. */
    SD_DEVICE void open(int stages, int fillers, int users, int warp) const {
        if (is_elected()) {
#pragma unroll 1
            for (int own = warp; own < stages; own += warpgroup_threads / SD_WARP)
                full(own).init(fillers), used(own).init(users);
            show_to_tensor_cores();
        }
        __syncwarp();
    }

    SD_DEVICE void move_on(int stages) {
        if (++slot == stages)
            slot = 0, parity ^= 1;
    }

  private:
    static SD_DEVICE phase_barrier *all_barriers() {
        __shared__ phase_barrier all[2 * SD_MOST_STAGES];
        return all;
    }
};

} // namespace sd

#endif
