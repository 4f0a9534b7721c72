/* Barriers between warps that run different code. */
#ifndef SOFTDOT_CUDA_BARRIER_CUH
#define SOFTDOT_CUDA_BARRIER_CUH

#include "cuda/ptx.cuh"

namespace sd {

/* Barrier 0 is that of __syncthreads. */
SD_DEVICE void arrive_at(int barrier, int threads) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

SD_DEVICE void wait_at(int barrier, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

struct phase_barrier {
    uint64_t state;

    /* For the copy engine to see it, the thread then calls show_to_tensor_cores. */
    SD_DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    SD_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Arrives once all of the thread's asynchronous copies so far have landed. */
    SD_DEVICE void arrive_after_copies() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

#if SD_HOPPER
    /* Arrives, and holds the phase open until copies of this many bytes have landed. */
    SD_DEVICE void expect(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* What lies outside the tensor arrives as zeros. */
    SD_DEVICE void copy_box(void *shared, const void *map, int x, int y, int z, int w,
                            uint64_t policy) {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".L2::cache_hint [%1], [%2, {%3, %4, %5, %6}], [%0], %7;" ::"r"(shared_address(this)),
            "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy)
            : "memory");
    }

    /* The same into both blocks of a cluster of two, each with its own barrier. */
    SD_DEVICE void copy_box_to_pair(void *shared, const void *map, int x, int y, int z, int w) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%1], [%2, {%3, %4, %5, %6}], [%0], %7;" ::"r"(
                         shared_address(this)),
                     "r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(w),
                     "h"(uint16_t{3})
                     : "memory");
    }

    /* Arrives at this barrier's twin in a block of the cluster. */
    SD_DEVICE void arrive_in(int rank) {
        asm volatile("{ .reg .u32 twin;\n"
                     "mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
                     "r"(rank)
                     : "memory");
    }

    SD_DEVICE void wait(int parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
#else
    SD_DEVICE void wait(int parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done nanosleep.u32 64;\n"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
#endif
};

} // namespace sd

#endif
